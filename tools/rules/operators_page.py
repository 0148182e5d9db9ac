"""Prints docs/operators.md, with the operators that the registry holds."""

from __future__ import annotations

import json
import textwrap
from collections import defaultdict

from tools.rules.ops import call

INTRODUCTION = """\
# Operators

<!-- Written by `make operators`, from tools/rules/operators_page.py and the registry. -->

A rule gives an operator's shapes, dtypes and `requires_grad` from its arguments. An operator with
no rule, or a call that its rule does not cover, takes the type that the tracer recorded. Failing
that it is unknown, which is an error only if it reaches a boundary. With `--rules-only`, either
is an error that names the operator.

- A rule covers an operator's overloads and its in-place variant, but not `out=`.
- `no_grad`, `enable_grad` and `autocast` regions are followed, and so is `torch.cond`.
- Where a result depends on how two symbolic sizes compare, the plan keeps to what held in the
  trace, and lists that as a condition.
- Sizes that depend on data, as after `nonzero`, may not cross a boundary.

## Limits

- Rules reject shapes, dimensions and mixed dtypes that PyTorch rejects. They do not check tensor
  values, or whether a device has a kernel for a dtype.
- Strides are not tracked: `reshape` and `flatten` count as views, and `contiguous` as a copy.
  That shows only in `requires_grad`, under `no_grad` or after a write in place.
- Rules take the default dtype to be float32. Autocast around a whole trace, or another default
  dtype, shows only in the recorded types, so `--rules-only` misses it.
- Autocast is modelled for the CPU and for CUDA. Other devices take CUDA's lists. A region applies
  to the device that was traced, so one for CUDA does nothing in a trace on the meta device.

## TorchScript

`preshape-torchscript`, which the CMake package installs, is the `preshape` command with a reader
for `torch.jit.trace` archives. In C++, link `preshape::torchscript` and call `read_torchscript`
(`shape_infer/torchscript/reader.h`) on a path or a loaded module.

- Every size of every input becomes a symbol. What Python computed or decided during the trace is
  fixed in it, so the plan describes the traced module, as it would run.
- A trace records no types, so each operator that a boundary depends on needs a rule.
- Scripted loops and branches are not read.
- LibTorch loads the weights and can run code in the archive. Read only files that you trust.
"""


def page() -> str:
    families: dict[str, list[str]] = defaultdict(list)
    for name, family in json.loads(call("operators")).items():
        families[family].append(f"`{name}`")
    total = sum(map(len, families.values()))
    sections = [
        f"### {family}\n\n{textwrap.fill(', '.join(sorted(names)), 100)}\n"
        for family, names in sorted(families.items())
    ]
    heading = f"## The {total} operators with a rule\n\nA name with no dot is ATen's.\n"
    return "\n".join([INTRODUCTION, heading, *sections])


if __name__ == "__main__":
    print(page(), end="")
