"""The trainer's side of `preshape warm`. tools/cli/warm/director.cpp is the other side."""
