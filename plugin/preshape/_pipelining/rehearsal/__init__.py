"""Runs one stage of a PyTorch schedule with no other rank, for `preshape warm`."""
