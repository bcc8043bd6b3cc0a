"""`check_pool`: the contract that a pooling method is held to, for any test runner or none."""

import copy
import io
import pickle
import random
import re
import statistics
import textwrap
import traceback
import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call
from torch.testing import assert_close

from rankpool.checks import check_choice
from rankpool.errors import owner
from rankpool.pooling import create_pool, is_global, learned_values, parameter_groups, swap_pooling
from rankpool.pooling.registry import WINDOW_ARGUMENTS, find_method

__all__ = ["check_pool"]

HALVING = {"kernel_size": 2}
STEM = {"kernel_size": 3, "stride": 2, "padding": 1}
CEIL = {"kernel_size": 2, "ceil_mode": True}


def check_pool(
    name: str,
    *,
    channels: int = 16,
    strict: bool = False,
    skip: Collection[str] = (),
    **options: Any,
) -> list[str]:
    """Test a registered pooling method on the CPU, and raise an AssertionError if it breaks a rule.

    A method may refuse a window or a size of map, with a ValueError, NotImplementedError or
    AssertionError that names the method or one of the window's arguments.

    Args:
        channels: The width of the maps to test on.
        strict: Besides what training and fair comparisons rest on, test all that the shipped
            methods promise, such as tracing and quantization.
        skip: The names of rules that the method breaks on purpose.
        **options: The method's options, as for `create_pool`.

    Returns:
        The messages of its refusals.
    """
    find_method(name).check_options(options)
    for key in (skipped := [skip] if isinstance(skip, str) else skip):
        check_choice("rule", key, _RULES)
    subject, broken, errors = Subject(name, channels, options), [], []
    for key, rule in _RULES.items():
        if key not in skipped and (strict or not rule.is_strict):
            try:
                with _seeded(0), torch.enable_grad(), warnings.catch_warnings(action="ignore"):
                    rule.check(subject)
            except Exception as error:
                broken.append(f"{key}: {rule.reason}\n{textwrap.indent(_describe(error), '    ')}")
                errors.append(error)
    if broken:
        heading = f"The pooling method {name!r} breaks {len(broken)} rule(s)."
        raise AssertionError("\n\n".join([heading, *broken])) from errors[0]
    return list(dict.fromkeys(subject.refusals))


@dataclass
class Subject:
    """The method under test."""

    name: str
    channels: int
    options: dict[str, Any]
    refusals: list[str] = field(default_factory=list)

    def attempt(self, window: dict[str, Any]) -> nn.Module | None:
        with self.may_refuse():
            return create_pool(self.name, self.channels, **window, **self.options)
        return None

    def create(self, window: dict[str, Any] = HALVING) -> nn.Module:
        """A layer with this window or, if that is refused, with another usual one."""
        for usual in (window, HALVING, STEM):
            if (pool := self.attempt(usual)) is not None:
                return pool
        raise AssertionError(f"It refuses both {HALVING} and {STEM}: {self.refusals[-1]}")

    def build(self, window: dict[str, Any] = HALVING) -> nn.Module:
        return _off_the_start(self.create(window))

    def maps(self, height: int = 8, width: int = 8, batch: int = 2) -> Tensor:
        return torch.randn(batch, self.channels, height, width)

    def network(self) -> nn.Sequential:
        """A small network with torch's pools, for `swap`."""
        conv, pools = nn.Conv2d(1, self.channels, 3), (nn.MaxPool2d(2), nn.AdaptiveAvgPool2d(1))
        return nn.Sequential(conv, nn.Tanh(), *pools, nn.Flatten())

    def swap(self, model: nn.Module) -> list[str]:
        example = torch.zeros(1, 1, 10, 10)
        return swap_pooling(model, self.name, example_input=example, **self.options)

    @contextmanager
    def may_refuse(self) -> Iterator[None]:
        try:
            yield
        except (ValueError, NotImplementedError, AssertionError) as error:
            names = "|".join([re.escape(self.name), *WINDOW_ARGUMENTS])
            if not re.search(rf"\b({names})\b", str(error), re.IGNORECASE):
                raise
            self.refusals.append(str(error))


def gradients(pool: nn.Module, x: Tensor) -> tuple[Tensor, ...]:
    """The output, and the gradients of its sum for the input and each parameter that trains."""
    x = x.clone().requires_grad_()
    y, inputs = pool(x.clone()), [x, *_trained(pool).values()]
    return y, *torch.autograd.grad(y, inputs, torch.ones_like(y), materialize_grads=True)


def _trained(pool: nn.Module) -> dict[str, Tensor]:
    return {name: value for name, value in pool.named_parameters() if value.requires_grad}


def _off_the_start(module: nn.Module) -> nn.Module:
    """A parameter's start is often a special case."""
    with torch.no_grad():
        for parameter in _trained(module).values():
            parameter.mul_(0.8).add_(0.02 + 0.1 * torch.rand_like(parameter))
    return module


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Seed the generators that a run seeds, and afterwards put them back."""
    states = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            for seeder in (torch.default_generator.manual_seed, random.seed, np.random.seed):
                seeder(seed)
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])


@contextmanager
def _on(circumstance: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        error.add_note(circumstance)
        raise


def _require(condition: Any, otherwise: str) -> None:
    if not condition:
        raise AssertionError(otherwise)


def _describe(error: Exception) -> str:
    kind = "" if type(error) is AssertionError else f"{type(error).__name__}: "
    lines = [*reversed(getattr(error, "__notes__", [])), kind + " ".join(str(error).split())]
    frames = [f for f in traceback.extract_tb(error.__traceback__) if owner(f.filename) == "user"]
    return "\n".join(lines + [f"At {f.filename}:{f.lineno}: {f.line}" for f in frames[-1:]])


class _Rule(NamedTuple):
    check: Callable[[Subject], None]
    reason: str
    is_strict: bool


_RULES: dict[str, _Rule] = {}


def _rule(reason: str, strict: bool = False) -> Callable[[Callable[[Subject], None]], None]:
    def register(check: Callable[[Subject], None]) -> None:
        _RULES[check.__name__.lstrip("_")] = _Rule(check, reason, strict)

    return register


# What training, and a fair comparison, rest on.


@_rule("Networks size their later layers for max pooling's output, or for 1x1 from a global pool.")
def _shape(method: Subject) -> None:
    for window in (HALVING, CEIL, STEM, {"kernel_size": 2, "dilation": 2}):
        _check_shapes(method, window, [(8, 8), (7, 9)])


def _check_shapes(method: Subject, window: dict[str, Any], sizes: list[tuple[int, int]]) -> None:
    with _on(f"With the window {window}:"):
        if (pool := method.attempt(window)) is None:
            return
    _off_the_start(pool)
    for x in (method.maps(*size) for size in sizes):
        wanted = x[..., :1, :1] if is_global(method.name) else F.max_pool2d(x, **window)
        for training in (True, False):
            with _on(f"With the window {window}, on input {tuple(x.shape)}:"):
                y = wanted
                with method.may_refuse():
                    y = pool.train(training)(x)
                shapes = f"The output is {tuple(y.shape)}, not {tuple(wanted.shape)}."
                _require(y.shape == wanted.shape, shapes)
                _require(y.isfinite().all(), "The output is not finite.")


@_rule("The layer before, or a shortcut, may still need the input.")
def _input(method: Subject) -> None:
    x = method.maps()
    method.build()(given := x.clone())
    _require(torch.equal(given, x), "The layer changed its input in place.")


@_rule("Runs train on channels-last maps, where `view` may fail and `reshape` does not.")
def _layout(method: Subject) -> None:
    pool, x = method.build().eval(), method.maps()
    expected = gradients(pool, x)
    with _on("The output and the gradients, for channels-last input against contiguous input:"):
        actual = gradients(pool, x.contiguous(memory_format=torch.channels_last))
        assert_close(actual, expected, rtol=1e-3, atol=1e-3)


@_rule("A test score must not depend on the batch size, or on the order of the images.")
def _batch(method: Subject) -> None:
    pool, x = method.build().eval(), method.maps()
    with _on("In evaluation, an image alone against the same image in a batch:"):
        assert_close(pool(x[1:].clone()), pool(x)[1:], rtol=1e-4, atol=1e-4)


@_rule("Zeros and ties abound after a ReLU, a GPU uses half precision, and one NaN ends a run.")
def _finite(method: Subject) -> None:
    x = method.maps()
    inputs = {"zeros": 0 * x, "negative values": -x.abs(), "ties": x.round().relu()}
    _check_finite(method.build(), inputs | {"values that cancel": x.sign()}, None, torch.bfloat16)


def _check_finite(pool: nn.Module, inputs: dict[str, Tensor], *types: torch.dtype | None) -> None:
    names = ["The output", *(f"The gradient of {name}" for name in ("the input", *_trained(pool)))]
    for half in types:
        for label, x in inputs.items():
            for training in (True, False):
                mode = "training" if training else "evaluation"
                with _on(f"On {label}, in {mode}{f', under {half} autocast' if half else ''}:"):
                    with torch.autocast("cpu", half, enabled=half is not None):
                        fits = half and x.abs().max() <= torch.finfo(half).max
                        results = gradients(pool.train(training), x.to(half) if fits else x)
                    for name, result in zip(names, results, strict=True):
                        _require(result.isfinite().all(), f"{name} is not finite.")


@_rule("A wrong gradient, as from a stray `detach`, trains something other than the formula.")
def _gradients(method: Subject) -> None:
    pool = method.build(STEM)
    for name in ("the input", *_trained(pool)):
        inputs = [method.maps(batch=4) for _ in range(3)]
        error = statistics.median(_gradient_error(pool, name, x) for x in inputs)
        _require(error < 0.05, f"The gradient of {name} is {error:.0%} off its finite difference.")


def _gradient_error(pool: nn.Module, name: str, x: Tensor, step: float = 3e-4) -> float:
    """In float32, as not every layer takes float64, and along one random direction."""
    values = {"the input": x} | {key: value.detach() for key, value in _trained(pool).items()}

    def output(value: Tensor) -> Tensor:
        changed = values | {name: value}
        with _seeded(1):
            return functional_call(pool, changed, changed.pop("the input").clone()).flatten()

    start, direction = values[name].clone().requires_grad_(), torch.randn_like(values[name])
    y = output(start)
    with torch.no_grad():
        ahead, behind = output(start + step * direction) - y, y - output(start - step * direction)
    # An output counts with the sign of its change, so that errors do not cancel, and not at all
    # if the step has crossed a kink or a jump.
    upstream = (ahead + behind).sign() * ((ahead - behind).abs() < 0.1 * (ahead + behind).abs())
    numeric = (upstream * (ahead + behind)).sum() / (2 * step)
    exact = torch.zeros(())
    if y.requires_grad:
        (gradient,) = torch.autograd.grad(y, start, upstream, materialize_grads=True)
        exact = (gradient * direction).sum()
    rounding = 1e-5 * (upstream * y.detach()).abs().sum() / step
    return float((exact - numeric).abs() / (numeric + rounding + 1e-12))


@_rule("A parameter that the loss does not reach never trains, and DDP refuses it.")
def _parameters(method: Subject) -> None:
    pool: Any = method.build()
    loss = pool(method.maps().requires_grad_().clone()).sum()
    if callable(getattr(pool, "penalty", None)) and (penalty := pool.penalty()) is not None:
        is_scalar = isinstance(penalty, Tensor) and penalty.numel() == 1 and penalty.isfinite()
        _require(is_scalar, f"`penalty` must return a finite scalar tensor or None: {penalty!r}")
        loss = loss + penalty
    loss.backward()
    unused = [name for name, value in _trained(pool).items() if value.grad is None]
    _require(not unused, f"No gradient reaches {', '.join(unused)}.")


@_rule("A run logs `learned_values` after each epoch, and writes them to result.json.")
def _values(method: Subject) -> None:
    for name, value in learned_values(method.build()).items():
        _require(isinstance(name, str), f"The key {name!r} is not text.")
        _require(value.numel() and value.isfinite().all(), f"{name} is empty or not finite.")


@_rule("Paired comparisons and exact resuming need the seed to decide every draw.")
def _randomness(method: Subject) -> None:
    x = method.maps(10, 10)

    def outputs(training: bool, seed: int) -> Tensor:
        with _seeded(0):
            pool = method.build().train(training)
        with _seeded(seed):
            return torch.stack([pool(x.clone()) for _ in range(3)])

    _require(torch.equal(outputs(True, 1), outputs(True, 1)), "One seed gave two outputs.")
    is_fixed = torch.equal(outputs(False, 1), outputs(False, 2))
    _require(is_fixed, "The output is random in evaluation. Draw only if `self.training`.")


@_rule("A run scores the network that it loads from a checkpoint.")
def _state(method: Subject) -> None:
    pool, x = method.build(), method.maps()
    for _ in range(3):
        pool(x.clone())
    torch.save(pool.state_dict(), file := io.BytesIO())
    file.seek(0)
    (loaded := method.create()).load_state_dict(torch.load(file, weights_only=True))
    with _seeded(1):
        actual = loaded.eval()(x.clone())
    with _seeded(1):
        is_same = torch.equal(actual, pool.eval()(x))
    _require(is_same, "A loaded layer differs. Keep all its state in parameters or buffers.")


@_rule("A class that sets `capturable` is replayed as a CUDA graph, which repeats no Python.")
def _capture(method: Subject) -> None:
    if getattr(method.create(), "capturable", False):
        _RULES["host"].check(method)


# What else the shipped methods promise, so that they fit wherever max pooling does.


@_rule("Other people's models have oblong windows, and maps as small as one cell.", strict=True)
def _geometry(method: Subject) -> None:
    _check_shapes(method, {"kernel_size": (2, 3), "stride": (2, 1), "dilation": 2}, [(8, 9)])
    _check_shapes(method, HALVING, [(2, 3)])
    for window in (CEIL, STEM):
        _check_shapes(method, window, [(2, 3), (1, 1)])


@_rule("Max pooling keeps the dtype and layout, and takes a lone image or none.", strict=True)
def _formats(method: Subject) -> None:
    pool, x = method.build().eval(), method.maps(7, 8).relu()
    expected = gradients(pool, x)
    actual = gradients(pool, x.contiguous(memory_format=torch.channels_last))
    assert_close(actual, expected, rtol=1e-4, atol=1e-4)  # among ties too
    _require(actual[0].is_contiguous(memory_format=torch.channels_last), "It loses channels-last.")
    assert_close(pool(x[1]), expected[0][1])
    _require(pool(x[:0]).shape == (0, *expected[0].shape[1:]), "An empty batch has another shape.")
    for training in (True, False):
        with torch.autocast("cpu"):
            dtype = pool.train(training)(x.bfloat16()).dtype
        _require(dtype == torch.bfloat16, f"Under autocast, bfloat16 input gives {dtype}.")


@_rule("Networks without normalisation reach extreme values.", strict=True)
def _range(method: Subject) -> None:
    pool, x = method.build(), method.maps(6, 6)
    inputs = {"values near 1e-25": 1e-25 * x, "values near 1e4": 1e4 * x}
    _check_finite(pool, inputs | {"values near 1e12": 1e12 * x.relu()}, None, torch.bfloat16)
    # A layer of the network proper, as a convolution is, runs in float16 and has its range.
    scale = 100 if getattr(pool, "trains_with_network", False) else 1e6
    _check_finite(pool, {f"values near {scale:g}": scale * x}, torch.float16)
    with _on("At the parameters' start:"):
        inputs = {"values up to 1000": 1000 * torch.rand_like(x)}
        _check_finite(method.create(STEM), inputs, torch.float16)


@_rule("The next layer may be an in-place ReLU.", strict=True)
def _in_place(method: Subject) -> None:
    pool, x = method.build().eval(), method.maps()
    assert_close(
        *(gradients(nn.Sequential(pool, nn.ReLU(inplace)), x) for inplace in (True, False))
    )


@_rule("Gradient penalties and meta-learning differentiate twice.", strict=True)
def _second_order(method: Subject) -> None:
    pool, x = method.build(STEM).double(), method.maps(5, 4, batch=1).double().requires_grad_()
    parameters = _trained(pool)

    def apply(x: Tensor, *values: Tensor) -> Tensor:
        with _seeded(1):
            return functional_call(pool, dict(zip(parameters, values, strict=True)), x)

    for training in (True, False):
        pool.train(training)
        torch.autograd.gradcheck(apply, (x, *parameters.values()), fast_mode=True)
        torch.autograd.gradgradcheck(apply, (x, *parameters.values()), fast_mode=True)


@_rule("Weight averaging copies a model, and a spawned process unpickles it.", strict=True)
def _copies(method: Subject) -> None:
    pool, x = method.build(), method.maps()
    pool(x)
    for twin in (copy.deepcopy(pool), pickle.loads(pickle.dumps(pool))):
        _require(torch.equal(twin.eval()(x), pool.eval()(x)), "A copy gives another output.")


@_rule("A CUDA graph cannot hold a step that reads a tensor's values in Python.", strict=True)
def _host(method: Subject) -> None:
    with _on("On the meta device, whose tensors have no values:"):
        gradients(method.build(STEM).to("meta"), method.maps().to("meta"))


@_rule("`swap_pooling` and `parameter_groups` are how it enters a model.", strict=True)
def _training(method: Subject) -> None:
    method.swap(model := method.network())
    optimizer = torch.optim.Adam(parameter_groups(model, pool_lr=0.02), lr=0.01)
    x, labels = torch.randn(8, 1, 10, 10), torch.arange(8) % method.channels
    before = F.cross_entropy(model.eval()(x), labels)
    for _ in range(15):
        optimizer.zero_grad()
        F.cross_entropy(model.train()(x), labels).backward()
        optimizer.step()
    _require(F.cross_entropy(model.eval()(x), labels) < before, "15 steps did not lower the loss.")
    for name, value in _trained(model).items():
        _require(value.grad is not None and value.grad.any(), f"The gradient of {name} is zero.")


@_rule("Feature extraction and FX quantization trace a model with torch.fx.", strict=True)
def _fx(method: Subject) -> None:
    from torchvision.models.feature_extraction import create_feature_extractor

    place = method.swap(model := method.network())[0]
    traced, x = torch.fx.symbolic_trace(_off_the_start(model)), torch.randn(2, 1, 11, 10)
    extractor = create_feature_extractor(model, [place])
    with _on("Traced in training mode, and run in evaluation:"):
        assert_close(traced.eval()(x), model.eval()(x))
        assert_close(extractor.eval()(x)[place], model[: int(place) + 1](x))


@_rule("TorchScript and older exporters record a model with torch.jit.trace.", strict=True)
def _jit(method: Subject) -> None:
    pool, x = method.build(STEM).eval(), method.maps(11, 10, batch=3)
    traced = torch.jit.trace(pool, method.maps(), check_trace=False)
    torch.jit.save(traced, io.BytesIO())
    with _on("On another size of input than was traced:"):
        assert_close(traced(x), pool(x))


@_rule("A model may be quantized after the swap, or before it.", strict=True)
def _quantization(method: Subject) -> None:
    from torch.ao import quantization
    from torch.ao.quantization import quantize_fx

    config, x = quantization.default_qconfig, torch.randn(4, 1, 10, 10)

    def with_fx(model: nn.Module) -> nn.Module:
        mapping = quantization.QConfigMapping().set_global(config)
        (prepared := quantize_fx.prepare_fx(model, mapping, (x,)))(x)
        return quantize_fx.convert_fx(prepared)

    def eagerly(model: nn.Module) -> nn.Module:
        (wrapped := quantization.QuantWrapper(model)).qconfig = config  # type: ignore[assignment]
        (prepared := quantization.prepare(wrapped))(x)
        return quantization.convert(prepared)

    model = method.network().eval()
    quantized = {"Swapped once quantized": eagerly(model)}
    for each in (model, *quantized.values()):
        with _seeded(1):
            method.swap(each)
    quantized |= {"With FX": with_fx(copy.deepcopy(model)), "In eager mode": eagerly(model)}
    for way, each in quantized.items():
        with _on(f"{way}:"):
            error = F.l1_loss(each(x), model(x))  # rounding makes ties, which some methods feel
            _require(error < 0.1, f"The output is {error:.2f} off that in floating point.")


@_rule("Loaders of large models build them on the meta device, and then load them.", strict=True)
def _meta(method: Subject) -> None:
    source, x = method.build().eval(), method.maps()
    with torch.device("meta"):
        loaded = method.create().eval()
    for buffer in loaded.to_empty(device="cpu").buffers():
        buffer.fill_(77)  # fresh memory may happen to hold the right values
    loaded.load_state_dict(source.state_dict())
    assert_close(loaded(x), source(x))


@_rule("FSDP2 refuses scalar parameters.", strict=True)
def _sharding(method: Subject) -> None:
    scalars = [name for name, value in method.create().named_parameters() if value.ndim == 0]
    _require(not scalars, f"Give {', '.join(scalars)} the shape (1,).")
