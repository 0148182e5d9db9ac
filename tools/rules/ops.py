"""The operators of ops.cpp, which `make build` compiles and the wheel leaves out."""

from pathlib import Path

import torch
from preshape._native import call

__all__ = ["call"]

torch.ops.load_library(str(Path(__file__).parents[2] / "build/dev/lib/libpreshape_rule_ops.so"))
