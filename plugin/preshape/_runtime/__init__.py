"""The part that runs inside the schedules of torch.distributed.pipelining."""
