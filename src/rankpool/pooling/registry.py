"""Pooling methods by name."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

from torch import nn

from rankpool.checks import check_choice, check_count
from rankpool.errors import InputError
from rankpool.ops.geometry import Size, Window, make_window
from rankpool.plugins import check_free, load_installed_plugins
from rankpool.signatures import check_options, keywords

Factory = TypeVar("Factory", bound=Callable[..., nn.Module])

WINDOW_ARGUMENTS = ("kernel_size", "stride", "padding", "dilation", "ceil_mode")


@dataclass(frozen=True)
class Method:
    """A registered pooling method."""

    name: str
    factory: Callable[..., nn.Module]
    source: str
    description: str
    is_global: bool

    @cached_property
    def arguments(self) -> dict[str, Any]:
        """Each keyword that the factory takes, with its default."""
        found = keywords(self.factory)
        # Keywords that are left over at the end can only be the window's.
        return dict.fromkeys(WINDOW_ARGUMENTS if found.is_open else ()) | found.defaults

    @property
    def options(self) -> dict[str, Any]:
        """The arguments that are the method's own, with their defaults."""
        common = ("channels", *WINDOW_ARGUMENTS)
        return {name: value for name, value in self.arguments.items() if name not in common}

    def check_options(self, options: dict[str, Any]) -> None:
        check_options(f"the pooling method {self.name!r}", options, self.options)

    def needs_channels(self, options: dict[str, Any]) -> bool:
        """Whether the layer's parameters depend on the input's width."""
        sharing = (self.options | options).get("sharing", "channel")
        return "channels" in self.arguments and sharing == "channel"


_methods: dict[str, Method] = {}


def register_pool(
    name: str, *, source: str = "", description: str | None = None, is_global: bool = False
) -> Callable[[Factory], Factory]:
    """Register a module class, or a function that builds a module, under `name`.

    `create_pool` passes it those of `channels`, `kernel_size`, `stride`, `padding`, `dilation`
    and `ceil_mode` that it declares, and refuses a window that needs one of the others. Its
    remaining keyword arguments are the method's options.

    Args:
        name: What users pass to `create_pool` and `--model.pool`.
        source: The publication, for `rankpool pools`.
        description: One line for `rankpool pools`; by default the docstring's first.
        is_global: Whether the method reduces the whole map to 1x1.
    """
    if not isinstance(name, str) or not name:
        raise InputError('register_pool needs a name, as in @register_pool("my_pool").')

    def register(factory: Factory) -> Factory:
        check_free(name, factory, _methods[name].factory if name in _methods else None)
        summary = description or (factory.__doc__ or "").strip().partition("\n")[0]
        _methods[name] = Method(name, factory, source, summary, is_global)
        return factory

    return register


def find_method(name: str) -> Method:
    """Look a method up, or refuse the name and list the choices."""
    if not isinstance(name, str) or name not in _methods:
        check_choice("pooling method", name, list_pools())
    return _methods[name]


def list_pools() -> list[str]:
    """The registered names, in alphabetical order."""
    load_installed_plugins()
    return sorted(_methods)


def is_global(name: str) -> bool:
    """Whether the method reduces the whole map to 1x1."""
    return find_method(name).is_global


def accepts_option(name: str, option: str) -> bool:
    """Whether `create_pool(name, ...)` takes this option."""
    return option in find_method(name).options


def create_pool(
    name: str,
    channels: int | None = None,
    kernel_size: Size = 2,
    stride: Size | None = None,
    padding: Size = 0,
    dilation: Size = 1,
    ceil_mode: bool = False,
    **options: Any,
) -> nn.Module:
    """Build the 2d pooling layer registered as `name`.

    The window is that of `torch.nn.MaxPool2d`, and so is the output's shape. Global methods
    ignore the window. `channels` tells the input's width to the methods that depend on it.
    """
    method = find_method(name)
    method.check_options(options)
    if channels is not None or method.needs_channels(options):
        check_count(f"channels, for the pooling method {name!r},", channels)

    given: dict[str, Any] = {"channels": channels}
    checked = None
    if not method.is_global:
        stride = kernel_size if stride is None else stride
        window = (kernel_size, stride, padding, dilation, ceil_mode)
        given.update(zip(WINDOW_ARGUMENTS, window, strict=True))
        checked = _checked_window(method, given)
    taken = {key: given[key] for key in given if key in method.arguments}
    pool: Any = method.factory(**taken | options)
    # How `named_pools` knows what a function has built, and `inspect` what to compare it with.
    pool.pool_name, pool.pool_window = name, checked
    return pool


def _checked_window(method: Method, given: dict[str, Any]) -> Window:
    window = make_window(2, *(given[argument] for argument in WINDOW_ARGUMENTS))
    implied = make_window(2, window.kernel_size if "kernel_size" in method.arguments else 2)
    for argument in WINDOW_ARGUMENTS:
        differs = getattr(window, argument) != getattr(implied, argument)
        if differs and argument not in method.arguments:
            raise InputError(
                f"The pooling method {method.name!r} cannot do {argument}={given[argument]!r}."
            )
    return window


def is_registered_class(module: nn.Module) -> bool:
    """Whether `module` is an instance of a class that was given to `register_pool`."""
    factories = (method.factory for method in _methods.values())
    return isinstance(module, tuple(item for item in factories if isinstance(item, type)))
