"""The batches that priming reads ahead. The device and its generator are MOCKS."""

from types import SimpleNamespace

import torch
from preshape._core.late.batches import Replay


def test_a_batch_keeps_its_draws_while_the_model_draws_on_the_device(monkeypatch):
    dropout = torch.Generator()
    device = SimpleNamespace(get_rng_state=lambda _: dropout.get_state())
    monkeypatch.setattr(torch, "get_device_module", lambda _: device)
    torch.manual_seed(0)
    expected = [torch.rand(()).item() for _ in range(3)]
    torch.manual_seed(0)
    replay = Replay(iter(lambda: torch.rand(()).item(), None), torch.device("cuda"))
    with torch.random.fork_rng([], device_type="cpu"):
        next(replay.ahead())
    # In an interleaved step, the earlier chunks run before this one reads its first batch.
    torch.rand((), generator=dropout)
    assert [next(replay) for _ in range(3)] == expected
