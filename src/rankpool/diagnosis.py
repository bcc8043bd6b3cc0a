"""Whether the kernels and replay work on this machine, and how fast the layer is."""

import copy
import math
import timeit
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from lightning.pytorch import Trainer
from torch import Tensor, nn

from rankpool.data import Digits
from rankpool.data.base import Loader
from rankpool.data.episodes import EpisodeShape
from rankpool.ops import make_window, rank_pool
from rankpool.ops.geometry import dense
from rankpool.pooling import AWPool2d
from rankpool.runs.trainer import default_precision
from rankpool.tasks import Classifier, MatchingNetwork, Task
from rankpool.tasks.replay import Replay

SIDE = 28
# Kernel size, stride and padding. Between them they reach every kind of kernel.
WINDOWS = {"2x2": (2, 2, 0), "3x3/2": (3, 2, 1), "5x5/1": (5, 1, 2), "global": (SIDE, SIDE, 0)}
TIMED = ("2x2", "3x3/2")
FORMATS = {"float32 NCHW": (torch.float32, False), "bfloat16 NHWC": (torch.bfloat16, True)}
TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 2e-2}
STEPS = 8


class Finding(NamedTuple):
    subject: str
    text: str
    is_fault: bool = False


def diagnose(device: torch.device) -> Iterator[Finding]:
    """An error in one check is a finding too, and the others go on."""
    checks: dict[str, Any] = {
        f"kernel {name} {kind}": (_check_kernel, WINDOWS[name], *FORMATS[kind])
        for name in WINDOWS
        for kind in FORMATS
    }
    checks["batch norm NHWC"] = (_check_batch_norm,)
    checks |= {f"replay {k.__name__}": (_check_replay, k) for k in (Classifier, MatchingNetwork)}
    checks |= {
        f"speed {name} {kind}": (_time_layer, WINDOWS[name], *FORMATS[kind])
        for name in TIMED
        for kind in FORMATS
    }
    for subject, (check, *arguments) in checks.items():
        torch.manual_seed(0)
        try:
            yield Finding(subject, *check(device, *arguments))
        except Exception as error:
            yield Finding(subject, f"{type(error).__name__}: {error}".partition("\n")[0], True)


def _compared(actual: list[Tensor], expected: list[Tensor], tolerance: float) -> tuple[str, bool]:
    """The largest error, as a share of each tensor's largest finite value."""
    errors = []
    for ours, theirs in zip(actual, expected, strict=True):
        ours, theirs = ours.detach().cpu().double(), theirs.detach().cpu().double()
        gaps = (ours - theirs).abs().masked_fill(ours.isclose(theirs, 0, 0, True), 0)
        scale = theirs.nan_to_num(0, 0, 0).abs().max().clamp(min=1e-30)
        errors.append(float(gaps.nan_to_num(math.inf, math.inf).max() / scale))
    return f"error {max(errors):.1e}, allowed {tolerance:.0e}", max(errors) > tolerance


def _with_gradients(function: Callable[..., Tensor], *inputs: Tensor) -> list[Tensor]:
    inputs = tuple(tensor.detach().requires_grad_() for tensor in inputs)
    output = function(*inputs)
    upstream = torch.randn(output.shape, generator=torch.Generator().manual_seed(1))
    return [output, *torch.autograd.grad(output, inputs, upstream.to(output))]


def _check_kernel(
    device: torch.device, geometry: Any, dtype: torch.dtype, last: bool
) -> tuple[str, bool]:
    """Against the definition on the CPU: with ties, and then with an infinity that is ignored."""
    window = make_window(2, *geometry)
    pool = partial(rank_pool, window=window)
    x, weights = torch.randn(4, 32, SIDE, SIDE).relu().to(dtype), torch.rand(window.cells)
    masked, upper = x.clone(), weights * (torch.arange(window.cells) < window.cells / 2)
    masked[0, 0, 9, 9] = -math.inf
    actual, expected = [], []
    for images, ranks in ((x, weights), (masked, upper)):
        inputs = dense(images, last).to(device), ranks.to(device)
        actual += _with_gradients(pool, *inputs)
        expected += _with_gradients(partial(pool, backend="reference"), images, ranks)
    return _compared(actual, expected, TOLERANCES[dtype])


def _check_batch_norm(device: torch.device) -> tuple[str, bool]:
    def normalised(x: Tensor, weight: Tensor) -> Tensor:
        return F.batch_norm(x, None, None, weight, torch.zeros_like(weight), training=True)

    x, weight = torch.randn(8, 16, 9, 9), torch.rand(16)
    actual = _with_gradients(normalised, dense(x, True).to(device), weight.to(device))
    return _compared(actual, _with_gradients(normalised, x, weight), 1e-3)


def _check_replay(device: torch.device, kind: type[Task]) -> tuple[str, bool]:
    """A few steps with and without it, by deterministic kernels, must give the same weights."""
    if device.type not in Replay.devices:
        return f"not used on {device.type}", False
    data = Digits(batch_size=60, training_seed=0)
    data.setup()
    batches = list(data.loader("train"))[:STEPS]
    if kind is MatchingNetwork:
        shape = EpisodeShape(n_way=5, n_shot=1, n_query=1)
        batches = [shape.batch(images, labels[:10, None] % 5) for images, labels in batches]
    start = kind(network_options={"blocks": 2} if kind is MatchingNetwork else None, seed=0)
    start.build(data.spec)
    tasks = [copy.deepcopy(start) for _ in range(2)]
    tasks[1].replay.wanted, was_deterministic = False, torch.are_deterministic_algorithms_enabled()
    precision: Any = default_precision(device.type == "cuda")
    try:
        for task in tasks:
            torch.manual_seed(0)
            Trainer(
                accelerator=device.type,
                devices=[device.index] if device.index else 1,
                precision=precision,
                max_epochs=1,
                limit_val_batches=0,
                deterministic=True,
                barebones=True,
            ).fit(task, Loader(len(batches), lambda: iter(batches)))
    finally:
        torch.use_deterministic_algorithms(was_deterministic)
    replayed, ordinary = ([*task.state_dict().values()] for task in tasks)
    text, differs = _compared(replayed, ordinary, 0)
    steps = tasks[0].replay.steps
    return f"{steps} of {STEPS} steps replayed in {precision}, {text}", differs or not steps


def _time_layer(
    device: torch.device, geometry: Any, dtype: torch.dtype, last: bool
) -> tuple[str, bool]:
    shape = (16 if device.type == "cpu" else 256, 64, 56, 56)
    x = dense(torch.randn(shape, dtype=dtype).relu(), last).to(device).requires_grad_()
    layers = [nn.MaxPool2d(*geometry), AWPool2d(*geometry).to(device)]
    upstream, wait = torch.ones_like(layers[0](x)), torch.get_device_module(device).synchronize

    def milliseconds(layer: nn.Module) -> float:
        def steps() -> None:
            for _ in range(3):
                torch.autograd.grad(layer(x), (x, *layer.parameters()), upstream)
            wait()

        return timeit.timeit(steps, wait, number=1) * 1e3 / 3

    rounds = [[milliseconds(layer) for layer in layers] for _ in range(8)]
    theirs, ours = map(min, zip(*rounds, strict=True))
    size = "x".join(map(str, shape))
    return f"{ours:.2f} ms on {size}, {theirs / ours:.2f} times max pooling's speed", False
