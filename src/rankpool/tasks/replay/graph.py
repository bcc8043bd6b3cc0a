"""One training step as a CUDA graph."""

import gc
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

Step = Callable[..., dict[str, Tensor]]

# How far a replay may lie from an ordinary step, as a share of the latter, since kernels add in
# any order. An optimizer such as Adam magnifies the noise in gradients that should be 0.
GRADIENT_TOLERANCE = 0.02
UPDATE_TOLERANCE = 0.1


class StepGraph:
    """Capturing it leaves the weights, the optimizer and the random numbers as they were."""

    def __init__(self, task: Any, step: Step, tensors: Sequence[Tensor]) -> None:
        self.task, self.optimizer = task, task.trainer.optimizers[0]
        self.groups = self.optimizer.param_groups
        self.parameters = [parameter for group in self.groups for parameter in group["params"]]
        self.inputs = [tensor.clone() for tensor in tensors]
        self.rates = [float(group["lr"]) for group in self.groups]
        self.device_rates = [
            torch.full((), r, dtype=torch.float32, device=task.device) for r in self.rates
        ]
        self.rehearsal: tuple[dict[str, Tensor], dict[str, Tensor]] | None = None
        with self._undone(), self._rates_on_device():
            self._launch = record(lambda: self._whole(step), task.device)
        self.gradients = [parameter.grad for parameter in self.parameters]

    def _whole(self, step: Step) -> None:
        """What Lightning does in a step, through the same plugin."""
        task, precision = self.task, self.task.trainer.precision_plugin
        self.optimizer.zero_grad(set_to_none=True)
        results = step(*self.inputs)
        # Lightning's autocast ends with `training_step`. Left on, it would round the backward
        # pass of what the forward pass keeps in float32.
        with torch.autocast(task.device.type, enabled=False):
            results["loss"].backward()
            precision.optimizer_step(self.optimizer, task, lambda: None)
        # Detached, or their autograd nodes would live on and meet steps on another stream.
        self.results = {name: value.detach() for name, value in results.items()}

    def replay(self, tensors: Sequence[Tensor]) -> dict[str, Tensor]:
        for static, tensor in zip(self.inputs, tensors, strict=True):
            static.copy_(tensor)
        for index, group in enumerate(self.groups):
            if group["lr"] != self.rates[index]:
                self.rates[index] = float(group["lr"])
                self.device_rates[index].fill_(self.rates[index])
        self._launch()
        for parameter, gradient in zip(self.parameters, self.gradients, strict=True):
            if parameter.grad is not gradient:  # for callbacks that look
                parameter.grad = gradient
        return {name: value.clone() for name, value in self.results.items()}

    def rehearse(self, tensors: Sequence[Tensor]) -> None:
        """Replay and undo a step, for `difference` to compare with the ordinary one."""
        start = self._weights()
        with self._undone():
            loss = self.replay(tensors)["loss"]
            self.rehearsal = start, self._outcome(loss)
        self.optimizer.zero_grad(set_to_none=True)

    def difference(self, loss: Tensor, is_exact: bool) -> str | None:
        """Name what the ordinary step that has just ended does not share with its rehearsal."""
        assert self.rehearsal is not None
        (start, replayed), self.rehearsal = self.rehearsal, None
        for name, ordinary in self._outcome(loss).items():
            share = UPDATE_TOLERANCE if name in start else GRADIENT_TOLERANCE
            rounding = torch.finfo(torch.float32).eps * ordinary.norm()
            allowed = 0 if is_exact else share * (ordinary - start.get(name, 0)).norm() + rounding
            if (
                ordinary.shape != replayed[name].shape
                or not (ordinary - replayed[name]).norm() <= allowed
            ):
                return name
        return None

    def _outcome(self, loss: Tensor) -> dict[str, Tensor]:
        gradients = (p.grad for p in self.parameters if p.grad is not None)
        return {
            "the loss": self._flat([loss]),
            "the gradients": self._flat(gradients),
        } | self._weights()

    def _weights(self) -> dict[str, Tensor]:
        parts = {f"the {g.get('name', i)} weights": g["params"] for i, g in enumerate(self.groups)}
        parts["the buffers"] = [
            buffer for buffer in self.task.buffers() if buffer.is_floating_point()
        ]
        return {name: self._flat(tensors) for name, tensors in parts.items()}

    def _flat(self, tensors: Iterable[Tensor]) -> Tensor:
        nothing = torch.empty(0, device=self.task.device)
        return torch.cat([nothing, *(tensor.detach().flatten().float() for tensor in tensors)])

    @contextmanager
    def _undone(self) -> Iterator[None]:
        task, device = self.task, self.task.device
        states = (value for state in self.optimizer.state.values() for value in state.values())
        tensors = [
            t.detach() for t in (*self.parameters, *task.buffers(), *states) if torch.is_tensor(t)
        ]
        saved = [tensor.clone() for tensor in tensors]
        try:
            with torch.random.fork_rng([device] if device.type == "cuda" else []):
                yield
        finally:
            for tensor, copy in zip(tensors, saved, strict=True):
                tensor.copy_(copy)

    @contextmanager
    def _rates_on_device(self) -> Iterator[None]:
        """Only while capturing, so that schedulers, callbacks and checkpoints see plain numbers."""
        usual = [dict(group) for group in self.groups]
        try:
            for group, rate in zip(self.groups, self.device_rates, strict=True):
                group |= {"lr": rate} | ({"capturable": True} if "capturable" in group else {})
            yield
        finally:
            for group, settings in zip(self.groups, usual, strict=True):
                group |= settings


def record(work: Callable[[], None], device: torch.device) -> Callable[[], None]:
    """Try the work, then capture it, and return what launches it again."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream(device)
    gc.collect()  # a graph or an autograd node that is garbage must not meet the capture
    torch.cuda.synchronize(device)
    try:
        with torch.cuda.stream(stream), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Synchronization debug mode|.*with capturable=True")
            work()  # libraries set themselves up for a new stream
            mode = torch.cuda.get_sync_debug_mode()
            torch.cuda.set_sync_debug_mode("error")  # in a capture, a wait can leave CUDA unusable
            try:
                work()
            finally:
                torch.cuda.set_sync_debug_mode(mode)
            torch.cuda.empty_cache()
            reserved = torch.cuda.memory_reserved(device)
            # A DataLoader's thread may go on pinning memory meanwhile.
            with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                work()
    finally:
        torch.cuda.synchronize(device)
    if torch.cuda.mem_get_info(device)[0] < 2 * (torch.cuda.memory_reserved(device) - reserved):
        raise RuntimeError("it would leave too little memory for an ordinary step")
    return graph.replay
