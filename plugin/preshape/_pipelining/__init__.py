"""The host for torch.distributed.pipelining. No other package knows its stages or schedules."""

# Importing it may call back into this package, whose modules must not be half loaded by then.
import torch.distributed.pipelining  # noqa: F401
