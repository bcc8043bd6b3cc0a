"""Replaying a task's forward and backward passes as CUDA graphs.

Small networks spend their time on a GPU launching kernels. Only the network is replayed. The
loss, the optimizer and every hook run as usual, so schedules, clipping, accumulation and users'
callbacks need no special handling.
"""

import gc
import warnings
from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_only
from torch import Tensor, nn

_KNOWN_MODULES = ("torch.nn.modules.", "rankpool.", "torchmetrics.")


def obstacle(trainer: Trainer, model: nn.Module) -> str | None:
    """Say what rules out replay, if anything does."""
    if trainer.world_size > 1 or trainer.model is not trainer.lightning_module:
        return "the run is distributed"
    if trainer.precision not in ("32-true", "bf16-mixed"):
        return f"precision is {trainer.precision}"
    if torch.is_anomaly_enabled():
        return "anomaly detection is on"
    for name, module in model.named_modules():
        # Python that runs in `forward` is not replayed, so other people's modules must opt in.
        known = type(module).__module__.startswith(_KNOWN_MODULES)
        if not getattr(module, "capturable", known):
            return f"{type(module).__name__} is not marked capturable"
        if module._forward_hooks or module._forward_pre_hooks or module._backward_hooks:
            return f"{name or 'the model'} has hooks"
    return None


class _OwnGradients(torch.autograd.Function):
    """The identity, whose backward pass copies the gradients out of the graph's memory.

    Autograd would adopt that memory as `.grad`, and the next replay would overwrite a gradient
    that is still being accumulated.
    """

    @staticmethod
    def forward(ctx: Any, *parameters: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        return tuple(parameter.detach() for parameter in parameters)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        copies = iter(torch._foreach_mul([item for item in gradients if item is not None], 1.0))
        return tuple(None if item is None else next(copies) for item in gradients)


class Replay:
    """Calls a model by replay where that is safe, and otherwise as usual.

    A replayed result lives in the graph's memory until the next call.
    """

    devices = ("cuda",)

    def __init__(self, wanted: bool) -> None:
        self.wanted = wanted
        self.release()

    def release(self) -> None:
        self._graphed: Callable[..., Tensor] | None = None
        self._state: list[Any] = []

    def refresh(self, task: LightningModule) -> None:
        """Capture anew if something that a graph fixes has changed: a phase, a mode, a freeze."""
        if not self.wanted or task.device.type not in self.devices:
            return
        if reason := obstacle(task.trainer, task):
            return self._give_up(reason)
        modes = [(m.training, getattr(m, "pretraining", None)) for m in task.modules()]
        tensors = (*task.parameters(), *task.buffers())
        state = [modes, [(tensor.data_ptr(), tensor.requires_grad) for tensor in tensors]]
        if state != self._state:
            self._state, self._graphed = state, None

    def __call__(self, model: nn.Module, *inputs: Tensor) -> Tensor:
        if self._state and self._graphed is None:
            try:
                self._graphed = self._capture(model, inputs)
            except RuntimeError as error:  # a fault of the model's own comes up again below
                self._give_up("capture failed: " + str(error).partition("\n")[0].rstrip("."))
        if self._graphed is None or [tensor.shape for tensor in inputs] != self._shapes:
            return model(*inputs)
        return self._graphed(*inputs, *_OwnGradients.apply(*self._trained.values()))

    def _give_up(self, reason: str) -> None:
        self.wanted = False
        self.release()
        rank_zero_only(print)(f"CUDA graph replay is off, because {reason}.")

    def _capture(self, model: nn.Module, inputs: tuple[Tensor, ...]) -> Any:
        gc.collect()  # an old graph that was collected in mid-capture would break the capture
        count, device = len(inputs), inputs[0].device
        self._shapes = [tensor.shape for tensor in inputs]
        self._trained = {n: p for n, p in model.named_parameters() if p.requires_grad}

        def run(*tensors: Tensor) -> Tensor:
            parameters = dict(zip(self._trained, tensors[count:], strict=True))
            return torch.func.functional_call(model, parameters, tensors[:count])

        def samples() -> tuple[Tensor, ...]:
            # New leaves on the parameters' memory: the real ones' autograd nodes belong to the
            # default stream, which a capture must not touch.
            leaves = (parameter.detach().requires_grad_() for parameter in self._trained.values())
            return (*(tensor.clone() for tensor in inputs), *leaves)

        buffers = [buffer.clone() for buffer in model.buffers()]
        autocast = torch.autocast(
            device.type,
            torch.get_autocast_dtype(device.type),
            enabled=torch.is_autocast_enabled(device.type),
            cache_enabled=False,  # a cached copy of a weight would miss its updates
        )
        try:
            with torch.random.fork_rng([device] if device.type == "cuda" else []), autocast:
                if device.type == "cuda":
                    _require_no_waits(lambda: run(*samples()).sum().backward())
                return torch.cuda.make_graphed_callables(run, samples(), allow_unused_input=True)
        finally:
            for buffer, saved in zip(model.buffers(), buffers, strict=True):
                buffer.copy_(saved)  # the trial passes must not count in batch norm's statistics


def _require_no_waits(step: Callable[[], None]) -> None:
    """Raise if a step waits for the GPU. Inside a capture, that can leave CUDA unusable."""
    step()  # the first may compile kernels and send constants
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        torch.cuda.set_sync_debug_mode("error")
        try:
            step()
        finally:
            torch.cuda.set_sync_debug_mode(before)
