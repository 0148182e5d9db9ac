"""Runs the C++ example, and the same training in one Python process."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import torch

ROOT = Path(__file__).parents[2]
BUILD = ROOT / "build" / "dev"
TRAIN = BUILD / "bin" / "train"
TOOLS = Path(sys.executable).parent
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
STEPS, MICROBATCHES, LENGTHS = 3, 4, (8, 13, 5)
WORK = ["--steps", STEPS, "--microbatches", MICROBATCHES, "--lengths", ",".join(map(str, LENGTHS))]


def planned(archive, *cut):
    plan = archive.with_suffix(".json")
    command = [
        shutil.which("preshape", path=TOOLS) or "preshape",
        "plan",
        archive,
        *cut,
        "-o",
        plan,
    ]
    private = {"PRESHAPE_CACHE_DIR": str(archive.with_name("cache"))}
    subprocess.run(command, env=os.environ | private, check=True)
    return ["--model", archive, "--plan", plan]


def launch(folder, *options, ranks=4, program=TRAIN, absent=(), env=None):
    """Starts the ranks with no launcher, which would end the others when one fails."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    job = {
        **os.environ,
        **LOOPBACK,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "WORLD_SIZE": str(ranks),
        "PRESHAPE_REPORT": str(folder / "report"),
        "PRESHAPE_CACHE_DIR": str(folder / "cache"),
        **(env or {}),
    }
    command = [str(word) for word in (program, "--timeout", 100, *options)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    # A host id for each rank lets NCCL's ranks share a GPU.
    own = ("RANK", "LOCAL_RANK", "NCCL_HOSTID")
    processes = [
        subprocess.Popen(command, env=job | dict.fromkeys(own, str(rank)), **pipes)
        for rank in range(ranks)
        if rank not in absent
    ]
    try:
        return [(process.communicate(timeout=400)[0], process.returncode) for process in processes]
    finally:
        for process in processes:
            process.kill()


def records(folder):
    files = sorted((folder / "report").iterdir())
    return [json.loads(line) for file in files for line in file.read_text().splitlines()]


def losses_in(output):
    return [float(loss) for loss in re.findall(r"step \d+: loss (\S+)", output)]


def train_in_python(model):
    """Returns each step's loss, and leaves the last step's gradients on the model."""
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    losses = []
    for step in range(STEPS):
        optimizer.zero_grad()
        losses.append(0.0)
        for index in range(step * MICROBATCHES, (step + 1) * MICROBATCHES):
            tokens = torch.arange(2 * LENGTHS[index % len(LENGTHS)]).view(2, -1) * 7 + index
            logits = model(tokens % 97).flatten(0, 1)
            loss = torch.nn.functional.cross_entropy(logits, (tokens.flatten() + 7) % 97)
            (loss / MICROBATCHES).backward()
            losses[-1] += loss.item() / MICROBATCHES
        optimizer.step()
    return losses


def check_training(folder, model, losses, *options, name="{name}", tolerance=1e-4, **launching):
    """Trains in C++ and compares with train_in_python, which gave `losses` for `model`."""
    endings = launch(folder, *options, *WORK, "--gradients", folder / "gradients", **launching)
    assert not any(status for _, status in endings), endings
    torch.testing.assert_close(losses_in(endings[-1][0]), losses, rtol=tolerance, atol=0)
    parameters = dict(model.named_parameters(remove_duplicate=False))
    seen = set()
    for file in folder.glob("gradients/*/*"):
        parameter = parameters[name.format(rank=file.parent.name, name=file.name)]
        found = torch.frombuffer(bytearray(file.read_bytes()), dtype=parameter.dtype)
        error = (found.view_as(parameter) - parameter.grad).norm()
        assert error <= tolerance * parameter.grad.norm() + 1e-8, file.name
        seen.add(parameter)
        file.unlink()
    assert seen == {parameter for parameter in model.parameters() if parameter.grad is not None}
    return endings[-1][0]
