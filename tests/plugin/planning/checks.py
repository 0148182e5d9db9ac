"""Runs a plan's stages in one process, as a pipeline would, and compares them with the model."""

import copy

import preshape
import torch
from torch.export import Dim
from torch.utils import _pytree as pytree


def export(model, *inputs, dims=(0, 1), **options):
    shapes = [{dim: Dim.AUTO for dim in dims if dim < tensor.dim()} for tensor in inputs]
    return torch.export.export(model, inputs, dynamic_shapes=shapes, **options)


def described(tensor):
    return list(tensor.shape), str(tensor.dtype).removeprefix("torch."), tensor.requires_grad


def listed(entry):
    return entry["shape"], entry["dtype"], entry["requires_grad"]


def total(outputs):
    return sum(leaf.float().square().mean() for leaf in pytree.tree_leaves(outputs))


def check_training(model, program, plan, *inputs):
    """Outputs, gradients and buffers equal the model's; a stage sees only detached dense copies."""
    reference = copy.deepcopy(model)
    reference.zero_grad()
    model.zero_grad()
    torch.manual_seed(0)
    expected = reference(*inputs)
    total(expected).backward()

    stages = [preshape.stage_module(program, plan, i) for i in range(plan.num_stages)]
    boundaries = plan.boundaries(*(tensor.shape for tensor in inputs))
    torch.manual_seed(0)
    links, received = [], inputs
    for stage, boundary in zip(stages[:-1], boundaries, strict=True):
        sent = stage(*received)
        assert [described(tensor) for tensor in sent] == [listed(entry) for entry in boundary]
        received = [tensor.detach().clone().requires_grad_(tensor.requires_grad) for tensor in sent]
        links.append((sent, received))
    outputs = stages[-1](*received)
    total(outputs).backward()
    for sent, received in reversed(links):
        pairs = [(a, b.grad) for a, b in zip(sent, received, strict=True) if b.grad is not None]
        torch.autograd.backward([a for a, _ in pairs], [grad for _, grad in pairs])

    torch.testing.assert_close(outputs, expected)
    gradients = {name: p.grad for name, p in model.named_parameters()}
    torch.testing.assert_close(gradients, {n: p.grad for n, p in reference.named_parameters()})
    torch.testing.assert_close(dict(model.named_buffers()), dict(reference.named_buffers()))
    return stages
