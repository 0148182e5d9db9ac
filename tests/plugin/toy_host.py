"""A whole trainer on preshape's core, with none of torch.distributed.pipelining.

Each rank holds one stage, and runs all forwards and then all backwards.
"""

from contextlib import nullcontext

import torch
import torch.distributed as dist
from preshape._core.executor import Executor
from preshape._core.host import Loss, Step
from preshape._core.machine import Setup
from preshape._core.pipeline import Pipeline
from preshape._live.arguments import Arguments
from preshape._nesting import Flat, flatten, unflatten


class ToyStage:
    def __init__(self, module):
        self.index, self.module, self.device = dist.get_rank(), module, torch.device("cpu")

    def run(self, module, args, kwargs):
        return module(*args, **kwargs)

    def meshes(self, names):
        return []


class ToyHost:
    probes_backward = sends_alone = False
    probing, probe_callbacks = nullcontext, list

    def __init__(self, module, loss):
        self.group, self.stages, self._loss = dist.group.WORLD, [ToyStage(module)], loss
        self._pipeline = Pipeline(self, Setup({"PRESHAPE": "1"}))
        self._pipeline.machine.join()

    def stage_ranks(self):
        return list(range(self.group.size()))

    def make_link_groups(self):
        pass

    def link_group(self, source, destination):
        return self.group

    def splits_backward(self):
        return False

    def step(self, batches, targets):
        (stage,) = self.stages
        is_last = stage.index + 1 == self.group.size()
        given = [Arguments((batch,) if stage.index == 0 else (), {}) for batch in batches]
        step = Step(True, {stage.index: given}, lambda m: Loss(self._loss, targets[m], {}))
        with Executor(self._pipeline, self, step) as executor:
            executor.begin()
            transfers, kept = executor.transfers()[stage.index], []
            for m, own in enumerate(given):
                _post(transfers.input_receives(m))
                inputs = Flat(*transfers.inputs(m)) if stage.index else Flat(())
                result = stage.module(*unflatten(inputs), *own.args)
                outputs = Flat([step.loss(m)(result)]) if is_last else flatten(result)
                if not is_last:
                    transfers.note_outputs(m, outputs)
                    _post(transfers.output_sends(m, outputs.tensors))
                kept.append((inputs.tensors, outputs.tensors))
            for m, (inputs, outputs) in enumerate(kept):
                _post(transfers.gradient_receives(m))
                seeds = [torch.ones(())] if is_last else transfers.output_gradients(m)
                pairs = [pair for pair in zip(outputs, seeds, strict=True) if pair[1] is not None]
                torch.autograd.backward(*zip(*pairs, strict=True))
                if stage.index:
                    gradients = transfers.input_gradients(m, [each.grad for each in inputs])
                    _post(transfers.gradient_sends(m, gradients))
            executor.finish()


def _post(operations):
    for work in dist.batch_isend_irecv(operations) if operations else ():
        work.wait()
