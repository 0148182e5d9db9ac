"""The host for torch.distributed.pipelining. No other package knows its stages or schedules."""
