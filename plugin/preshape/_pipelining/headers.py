"""Finds out whether a schedule may wait for a header before it posts a receive."""

from __future__ import annotations

from collections import deque

from .topology import Schedule
from .versions import Version

# What an action waits for on a neighbouring stage, and that stage's offset. The first line is the
# header: with PyTorch's fixed shapes, posting a receive waits for nothing.
_WAITS_FOR = {
    "RECV_F": ("FORWARD", -1),
    "FORWARD": ("SEND_F", -1),
    "FULL_BACKWARD": ("SEND_B", 1),
    "BACKWARD_INPUT": ("SEND_B", 1),
    "WAIT_SEND_F": ("RECV_F", 1),
    "WAIT_SEND_B": ("RECV_B", -1),
}


def allows_headers(schedule: Schedule, version: Version) -> bool:
    """PyTorch's own code does. A table of actions may come from a file, so it is simulated."""
    if not type(schedule)._step_microbatches.__module__.startswith("torch."):
        return False
    orders = [deque(order) for order in version.action_table(schedule).values()]
    pending = {action for order in orders for action in order}
    while pending:
        count = len(pending)
        for order in orders:
            while order:
                name, stage, microbatch = order[0]
                awaited, offset = _WAITS_FOR.get(name, ("", 0))
                if (awaited, stage + offset, microbatch) in pending:
                    break
                pending.discard(order.popleft())
        if len(pending) == count:
            return False
    return True
