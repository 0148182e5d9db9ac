"""What preshape's entry point adds to `import torch` when PRESHAPE is unset."""

import os
import subprocess
import sys

from ranks import ratios, spread

# PyTorch lists the entry points whether or not preshape is installed, so that is not counted.
PROGRAM = """
from time import perf_counter
began = perf_counter()
import torch
imported = perf_counter()
from importlib.metadata import entry_points
(entry,) = entry_points(group="torch.backends", name="preshape")
listed = perf_counter()
entry.load()()
print(1e3 * (perf_counter() - listed), 1e3 * (imported - began))
"""


def main() -> None:
    environment = os.environ | {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
    environment.pop("PRESHAPE", None)
    runs = [
        subprocess.check_output([sys.executable, "-c", PROGRAM], env=environment).split()
        for _ in range(7)
    ]
    ours, whole = ([float(run[column]) for run in runs] for column in (0, 1))
    print(f"entry point {spread(ours)} ms; import torch {spread(whole)} ms")
    print(f"import torch / entry point {ratios(whole, ours)}")


if __name__ == "__main__":
    main()
