"""`swap_pooling`: choosing the modules, and building what replaces them."""

import math
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn

from rankpool.errors import InputError
from rankpool.pooling.awp import AWPool, AWPool1d, AWPool3d, build_awp, share_weights
from rankpool.pooling.learned import named_pools
from rankpool.pooling.registry import Method, create_pool, find_method
from rankpool.pooling.swap.probe import input_shapes
from rankpool.pooling.swap.sites import (
    Site,
    describe_site,
    is_global_pool,
    is_strided_conv,
    is_window_pool,
)

Selection = str | Iterable[str] | Callable[[str, nn.Module], bool]

# Stretched over a larger map, the top weight covers several ranks and is no longer a maximum.
_GLOBAL_MAX_SIZE = (56, 56)


def swap_pooling(
    model: nn.Module,
    name: str = "awp",
    *,
    only: Selection | None = None,
    strided_convs: bool = False,
    example_input: Tensor | tuple[Any, ...] | None = None,
    **options: Any,
) -> list[str]:
    """Replace a model's max and average pooling modules, in place, with a registered method.

    Each replacement keeps the geometry, device, dtype and training mode. AWP starts at what it
    replaces: at an average exactly, and near a maximum. "awp" replaces global pools too, a global
    method replaces only those, and other methods leave them. On an error, nothing changes.

    Args:
        only: Which modules to replace: names (a container's covers its contents, and `*` is a
            wildcard), or a predicate of the name and the module.
        strided_convs: Also turn each strided 2d convolution into a dense one and a pool.
        example_input: An input, or a tuple of arguments, to run the model on once. Methods with
            parameters per channel need it if the model does not run on a blank image. It also
            gives global AWP one weight per cell of the real map.
        **options: The method's options, as for `create_pool`.

    Returns:
        The names of the replaced modules.
    """
    method = find_method(name)
    # With "awp", `size` is for the global pools.
    method.check_options({key: options[key] for key in options if (name, key) != ("awp", "size")})
    places = _choose(model, method, only, strided_convs)

    sites: dict[nn.Module, Site] = {}
    for path, module in places.items():
        try:
            sites[module] = describe_site(module)
        except InputError as reason:
            raise _refusal(path, reason) from None

    unknown = [module for module, site in sites.items() if site.channels is None]
    shapes: dict[nn.Module, list[torch.Size]] = {}
    if example_input is not None or (unknown and method.needs_channels(options)):
        shapes = input_shapes(model, unknown, example_input)

    neighbours = _neighbouring_parameters(model)
    replacements: dict[nn.Module, nn.Module] = {}
    for path, module in places.items():
        if module not in replacements:  # a module that sits in two places stays one module
            try:
                pool = _build(method, sites[module], shapes.get(module, []), options)
            except InputError as reason:
                raise _refusal(path, reason) from None
            if (like := neighbours[module]) is not None:
                pool.to(like.device, like.dtype)
            replacements[module] = sites[module].wrap(pool).train(module.training)

    for path, module in places.items():
        parent, _, child = path.rpartition(".")
        setattr(model.get_submodule(parent), child, replacements[module])
    share_weights(model)
    return list(places)


def _choose(
    model: nn.Module, method: Method, only: Selection | None, strided_convs: bool
) -> dict[str, nn.Module]:
    """The modules to replace, by name."""
    if isinstance(model, torch.jit.ScriptModule):
        raise InputError("A TorchScript model cannot be changed. Swap before scripting it.")
    tests = [is_global_pool] if method.is_global else [is_window_pool]
    if method.name == "awp":
        tests.append(is_global_pool)
    if strided_convs and not method.is_global:
        tests.append(is_strided_conv)
    inside_pools = tuple(f"{path}." for path in named_pools(model) if path)
    found = {
        path: module
        for path, module in model.named_modules(remove_duplicate=False)
        if path and not path.startswith(inside_pools) and any(test(module) for test in tests)
    }
    if not found:
        raise InputError(f"There is nothing to swap for {method.name!r}: {_why_nothing(model)}")
    if only is None:
        return found
    if callable(only):
        chosen = {path for path, module in found.items() if only(path, module)}
    else:
        chosen = set()
        for pattern in [only] if isinstance(only, str) else only:
            matches = [
                p for p in found if fnmatchcase(p, pattern) or fnmatchcase(p, f"{pattern}.*")
            ]
            if not matches:
                raise InputError(f"only={pattern!r} names none of: {', '.join(found)}.")
            chosen.update(matches)
    if not chosen:
        raise InputError(f"There is nothing to swap: only= chooses none of: {', '.join(found)}.")
    return {path: module for path, module in found.items() if path in chosen}


def _why_nothing(model: nn.Module) -> str:
    modules = list(model.modules())
    if len(modules) == 1 and (is_window_pool(model) or is_global_pool(model)):
        return "the model is itself a pool, which cannot be replaced in place. Use create_pool."
    reasons = ["the model has no max or average pooling module that this method replaces."]
    if any(map(is_global_pool, modules)):
        reasons.append("Its global pools are replaced only by 'awp' and the global methods.")
    if any(map(is_window_pool, modules)):
        reasons.append("A global method replaces only pools with a 1x1 output.")
    if swapped := [path for path, pool in named_pools(model).items() if not is_window_pool(pool)]:
        reasons.append(f"These are registered methods already: {', '.join(swapped)}.")
    if any(map(is_strided_conv, modules)):
        reasons.append("strided_convs=True would give its strided convolutions a pool.")
    reasons.append("Calls such as F.max_pool2d in forward() are not modules: make them modules.")
    return " ".join(reasons)


def _build(
    method: Method, site: Site, shapes: list[torch.Size], options: dict[str, Any]
) -> nn.Module:
    """The pool for one site, given the shapes of the inputs that it was seen to get."""
    channels = site.channels
    if channels is None and method.needs_channels(options):
        widths = sorted({shape[site.channel_axis] for shape in shapes})
        if len(widths) != 1:
            seen = f"pools maps of {widths} channels" if widths else "was not called in eval mode"
            raise InputError(f"{method.name!r} has parameters per channel, and the module {seen}")
        channels = widths[0]

    name = method.name
    if name in ("awp", "global_awp"):
        options = {"init": site.kind} | options
        if site.window is not None:
            options.pop("size", None)
        else:
            name = "global_awp"
            if shapes:
                options.setdefault("size", _map_size(shapes[0], site.channel_axis))
            elif site.kind == "max":
                options.setdefault("size", _GLOBAL_MAX_SIZE)

    pool: nn.Module
    if site.window is None:
        pool = create_pool(name, channels, **options)
    elif site.window.dims == 2:
        # Plain numbers where they will do, since a user's method may expect nothing else.
        sizes: Any = (pair[0] if pair[0] == pair[1] else pair for pair in site.window[:4])
        pool = create_pool(name, channels, *(*sizes, site.window.ceil_mode), **options)
    elif name == "awp":
        layer = AWPool1d if site.window.dims == 1 else AWPool3d
        pool = build_awp(layer, channels, **site.window._asdict(), **options)
    else:
        raise InputError(f"it is {site.window.dims}d, and only 'awp' has 1d and 3d layers")
    if isinstance(pool, AWPool):
        pool.replaces = site.kind
    return pool


def _map_size(shape: torch.Size, channel_axis: int) -> tuple[int, int]:
    sides = shape[1:-1] if channel_axis == -1 else shape[channel_axis + 1 :]
    return math.prod(sides[:-1]), sides[-1]


def _neighbouring_parameters(model: nn.Module) -> dict[nn.Module, Tensor | None]:
    """For each module, the parameter whose device and dtype a pool in its place should have.

    That is the latest one up to the module, so that a model may span several devices.
    """
    latest = next((value for value in model.parameters() if value.is_floating_point()), None)
    neighbours: dict[nn.Module, Tensor | None] = {}
    for module in model.modules():
        own = (value for value in module.parameters(recurse=False) if value.is_floating_point())
        neighbours[module] = latest = next(own, latest)
    return neighbours


def _refusal(path: str, reason: InputError) -> InputError:
    text = str(reason).rstrip(".")
    return InputError(f"Cannot swap {path!r}: {text}. To leave a module as it is, use only=.")
