"""Replaying the whole training step as one CUDA graph, inside Lightning's automatic optimisation.

A small network spends its time on a GPU launching kernels. A graph launches those of the forward
pass, the loss, the backward pass, clipping and the optimizer at once, but runs no Python. So:

1. An ordinary step is watched for what it does in Python.
2. The next is captured.
3. The next, and the first of every later epoch, is done both ways, and the ordinary result stays.
4. All others are replayed, for as long as what the graph has fixed is unchanged.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningModule
from torch import Tensor

from rankpool.tasks.replay.conditions import changed, fixed_facts, obstacle, watched
from rankpool.tasks.replay.graph import Step, StepGraph

MOST_STARTS_AN_EPOCH = 2


class Replay:
    """Calls a task's step, by replay where that is safe.

    Attributes:
        has_stepped: The latest call was replayed, so the weights are already updated.
        steps: How many were.
    """

    devices = ("cuda",)

    def __init__(self, wanted: bool) -> None:
        self.wanted, self.steps = wanted, 0
        self.release()

    def __reduce__(self) -> Any:
        return Replay, (self.wanted,)  # a copy of a task starts without the graph

    def release(self) -> None:
        self.task: Any = None
        self.graph: StepGraph | None = None
        self.is_armed = self.has_stepped = self._is_checked = False
        self._facts: list[Any] = []

    def begin_epoch(self, task: LightningModule) -> None:
        if self.wanted and task.device.type in self.devices:
            self.task, self._starts, self._is_checked = task, 0, False
            self._facts = self._facts if self.graph else []
            if reason := obstacle(task, Replayable):
                self._give_up(reason)

    def __call__(self, step: Step, *tensors: Tensor) -> dict[str, Tensor]:
        """`step(*tensors)`, whose "loss" is the one to minimise."""
        if not self.is_armed:
            return step(*tensors)
        form = [(t.shape, t.dtype, t.device) if isinstance(t, Tensor) else None for t in tensors]
        if (facts := fixed_facts(self.task)) != self._facts:
            return self._start(step, tensors, form, facts)
        if form != self._form:  # such as a short last batch
            return step(*tensors)
        if self.graph is None:
            try:
                self.graph = StepGraph(self.task, step, tensors)
            except RuntimeError as error:  # a fault of the step's own comes up again below
                self._give_up("capture failed: " + str(error).partition("\n")[0].rstrip("."))
        elif self._is_checked:
            self.has_stepped, self.steps = True, self.steps + 1
            return self.graph.replay(tensors)
        else:
            self.graph.rehearse(tensors)
        return step(*tensors)

    def _start(self, step: Step, tensors: Any, form: list[Any], facts: list[Any]) -> Any:
        self._starts += 1
        task, reason = self.task, None
        if self._starts > MOST_STARTS_AN_EPOCH:
            reason = f"{changed(self._facts, facts)} changes from step to step"
        elif not all(entry and entry[2] == task.device for entry in form):
            reason = "a batch holds more than tensors on the GPU"
        self.graph, self._is_checked, self._facts, self._form = None, False, facts, form
        results, in_python = watched(task, lambda: step(*tensors))
        if reason := reason or in_python:
            self._give_up(reason)
        return results

    def check(self, loss: Tensor) -> None:
        """After an ordinary step, compare it with its rehearsal, if it had one."""
        if self.graph is None or self.graph.rehearsal is None:
            return
        is_exact = torch.are_deterministic_algorithms_enabled()
        is_exact |= self.task.mixed_replay_is_exact and self.task.trainer.precision != "32-true"
        difference = self.graph.difference(loss, is_exact)
        self._is_checked = difference is None
        if difference and self._starts:
            self._give_up(f"a replayed step and an ordinary one differ in {difference}")
        elif difference:  # an earlier epoch's graph, which something unseen has outdated
            self._facts = []

    def _give_up(self, reason: str) -> None:
        if self.task.trainer.is_global_zero:
            print(f"CUDA graph replay is off, because {reason}.")
        self.wanted = False
        self.release()


class Replayable(LightningModule):
    """Leaves out what a replayed step has done already.

    Attributes:
        mixed_replay_is_exact: Under mixed precision, replay only if it agrees to the last bit.
    """

    replay: Replay
    mixed_replay_is_exact = False

    def optimizer_step(
        self, epoch: int, batch_idx: int, optimizer: Any, optimizer_closure: Any = None
    ) -> None:
        replay, closure = self.replay, optimizer_closure
        for group in optimizer.param_groups if self.device.type in replay.devices else ():
            if isinstance(group.get("lr"), float):  # a graph has it in float32, so all steps do
                group["lr"] = float(np.float32(group["lr"]))
        if replay.task is None:
            return super().optimizer_step(epoch, batch_idx, optimizer, closure)
        try:
            replay.is_armed = True
            loss = closure()
            if not replay.has_stepped:
                optimizer.step(closure=lambda: loss)
                replay.check(loss)
        finally:
            replay.is_armed = replay.has_stepped = False

    def optimizer_zero_grad(self, epoch: int, batch_idx: int, optimizer: Any) -> None:
        if not self.replay.has_stepped:
            super().optimizer_zero_grad(epoch, batch_idx, optimizer)

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        if not self.replay.has_stepped:
            super().backward(loss, *args, **kwargs)
