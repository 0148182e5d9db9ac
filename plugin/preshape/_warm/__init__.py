"""The trainer's side of `preshape warm`. tools/cli/warm/launcher.cpp is the other side."""
