"""Models from timm, torchvision or the user's own code, with their pooling swapped."""

import pkgutil
from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor, nn

from rankpool.checks import check_choice, check_flag, did_you_mean
from rankpool.errors import InputError, blaming_settings
from rankpool.network_names import own_module
from rankpool.networks.blueprint import Blueprint, PoolFactory
from rankpool.plugins import load_plugins
from rankpool.pooling import swap_pooling
from rankpool.pooling.awp import awp_layers
from rankpool.pooling.swap.probe import input_shapes
from rankpool.pooling.swap.sites import is_global_pool, is_strided_conv, is_window_pool
from rankpool.signatures import check_options, keywords

# What a class of the user's is built with when it serves as an encoder. The layer with this many
# outputs is then removed.
_MARKER_CLASSES = 97


def external_network(
    name: str,
    blueprint: Blueprint,
    /,
    swap_only: str | list[str] | None = None,
    swap_strided_convs: bool = False,
    **options: Any,
) -> nn.Module:
    """Build `timm/NAME`, `torchvision/NAME` or `module.Class` for the blueprint's data.

    Args:
        swap_only: `swap_pooling`'s `only`, for the pools before the final one.
        swap_strided_convs: Its `strided_convs`.
        **options: `pretrained`, or the model's own keywords.
    """
    check_flag("swap_strided_convs", swap_strided_convs)
    library, _, model_name = name.partition("/")
    channels = blueprint.channels
    ours = ["pretrained", "swap_only", "swap_strided_convs"]
    slips = "".join(did_you_mean(key, ours) for key in options.keys() - ours)
    with blaming_settings(f"Cannot build {name}.{slips} The cause", "rankpool"):
        if library == "timm":
            model = _timm_model(model_name, blueprint, **options)
        elif library == "torchvision":
            model, channels = _torchvision_model(model_name, blueprint, **options), 3
        else:
            model = _own_model(name, blueprint, options)

    example = torch.zeros(2, channels, *blueprint.size)
    output = _trial_output(name, model, example, blueprint.outputs)
    swap_pools(model, blueprint.pools, example, swap_only, swap_strided_convs)
    layers: OrderedDict[str, nn.Module] = OrderedDict(model=model)
    if channels != blueprint.channels:
        layers = OrderedDict(rgb=GreyToRGB(), model=model)
    if output.ndim > 2:
        layers["flatten"] = nn.Flatten()
    return model if len(layers) == 1 else nn.Sequential(layers)


class GreyToRGB(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.expand(-1, 3, -1, -1).contiguous(memory_format=torch.channels_last)


def _unknown(library: str, name: str, known: list[str]) -> InputError:
    hint = did_you_mean(name, known, f"{library}/")
    return InputError(f"{library} has no classification model {name!r}.{hint}")


def import_timm(name: str) -> Any:
    """timm, once it is known to have this model."""
    try:
        import timm
    except ImportError:
        raise InputError(f"timm/{name} needs timm: pip install 'rankpool[timm]'") from None

    # Only names that timm itself lists: its hub and folder names read a config from elsewhere.
    known = timm.list_models(include_tags=True) + timm.list_models()
    if name not in known:
        raise _unknown("timm", name, known)
    return timm


def torchvision_weights(name: str) -> Any:
    """The weights that `MODEL` or `MODEL.TAG` means."""
    from torchvision import models

    name, _, tag = name.partition(".")
    if name not in (known := models.list_models(models)):
        raise _unknown("torchvision", name, known)
    choices = models.get_model_weights(name).__members__
    check_choice(f"weights of torchvision/{name}", tag or "DEFAULT", choices)
    return choices[tag or "DEFAULT"]


def _timm_model(
    name: str, blueprint: Blueprint, /, pretrained: bool = False, **options: Any
) -> nn.Module:
    timm = import_timm(name)
    check_flag("pretrained", pretrained)
    if blueprint.restoring:  # nothing is downloaded, and no file that a run names is opened
        sources = ("pretrained", "checkpoint", "cache_dir")
        options = {key: value for key, value in options.items() if not key.startswith(sources)}
    if getattr(timm.get_pretrained_cfg(name), "fixed_input_size", False):
        options.setdefault("img_size", blueprint.size)
    return timm.create_model(
        name,
        pretrained=pretrained and not blueprint.restoring,
        num_classes=blueprint.outputs or 0,
        in_chans=blueprint.channels,
        **options,
    )


def _torchvision_model(
    name: str, blueprint: Blueprint, /, pretrained: bool = False, **options: Any
) -> nn.Module:
    from torchvision import models

    published, name = torchvision_weights(name), name.partition(".")[0]
    weights = published if check_flag("pretrained", pretrained) else None
    if name in ("googlenet", "inception_v3"):
        # What their weights imply is spelt out, so that a restored network is the same one.
        options |= {"transform_input": pretrained, "aux_logits": True}
        options["init_weights"] = not pretrained and not blueprint.restoring
    elif name.startswith("vit_"):
        options.setdefault(
            "image_size", (weights.meta["min_size"] if weights else blueprint.size)[0]
        )
    model = models.get_model(name, weights=None if blueprint.restoring else weights, **options)
    if options.get("aux_logits"):  # the loss has no use for their side outputs
        model.aux_logits = False
        for side in {"aux1", "aux2", "AuxLogits"} & dict(model.named_children()).keys():
            setattr(model, side, None)
    _replace_classifier(model, 1000, blueprint.outputs)
    return model


def _own_model(name: str, blueprint: Blueprint, options: dict[str, Any]) -> nn.Module:
    module = own_module(name) or ""
    load_plugins([module])
    members = vars(pkgutil.resolve_name(module))
    local = [key for key, value in members.items() if getattr(value, "__module__", "") == module]
    if not callable(members.get(attribute := name.rpartition(".")[2])):
        check_choice(f"class in {module}", attribute, local)
    parameters = keywords(members[attribute])
    from_data: dict[str, Any] = {
        "num_classes": blueprint.outputs or _MARKER_CLASSES,
        **dict.fromkeys(("in_channels", "in_chans"), blueprint.channels),
        "image_size": blueprint.size,
    }
    options = {key: from_data[key] for key in from_data if key in parameters} | options
    others = dict.fromkeys(options if parameters.is_open else ())
    check_options(f"the network {name!r}", options, others | parameters.defaults)
    model = members[attribute](**options)
    if not isinstance(model, nn.Module):
        raise InputError(f"{name} gives a {type(model).__name__}, not a torch.nn.Module")
    if blueprint.outputs is None and "num_classes" in parameters:
        _replace_classifier(model, options["num_classes"], None)
    return model


def _replace_classifier(model: nn.Module, classes: int, outputs: int | None) -> None:
    """Give the last layer that has `classes` outputs this many, or remove it."""
    for path, layer in reversed(list(model.named_modules())):
        if isinstance(layer, nn.Linear | nn.Conv2d) and len(layer.weight) == classes:
            inputs = layer.weight.shape[1]
            new: nn.Module = nn.Identity()
            if outputs is not None:
                linear = isinstance(layer, nn.Linear)
                new = nn.Linear(inputs, outputs) if linear else nn.Conv2d(inputs, outputs, 1)
            model.set_submodule(path, new)
            return
    raise InputError(f"{type(model).__name__} has no final layer with {classes} outputs to replace")


def _trial_output(name: str, model: nn.Module, example: Tensor, outputs: int | None) -> Tensor:
    """Run the model once, so that one that does not suit the data is refused before training."""
    results: list[Any] = []
    _, channels, height, width = example.shape
    failure = f"{name} does not run on {height}x{width} images with {channels} channel(s)"
    recording = model.register_forward_hook(lambda _, __, output: results.append(output))
    with recording, blaming_settings(failure, "rankpool"):
        input_shapes(model, [], example)
    if not isinstance(output := results[0], Tensor):
        raise InputError(f"{name} must return one tensor, not a {type(output).__name__}")
    if outputs is not None and output.flatten(1).shape[1] != outputs:
        raise InputError(
            f"{name} gives {output.flatten(1).shape[1]} outputs for {outputs} classes. "
            "Give its constructor a num_classes argument."
        )
    return output


def swap_pools(
    model: nn.Module,
    pools: PoolFactory,
    example: Tensor | None = None,
    only: str | list[str] | None = None,
    strided_convs: bool = False,
) -> None:
    """Swap the pools that downsample, then the one that ends the model."""
    name = type(model).__name__

    def downsamples(path: str, module: nn.Module) -> bool:
        return is_window_pool(module) or (strided_convs and is_strided_conv(module))

    # Earlier global pools belong to blocks such as squeeze-and-excitation.
    final = [path for path, module in model.named_modules() if is_global_pool(module)][-1:]
    has_windows = any(downsamples(*entry) for entry in model.named_modules())
    if not pools.keeps_windows:
        if has_windows:
            with pools.own_stream():
                swap_pooling(
                    model,
                    pools.name,
                    only=only or downsamples,
                    strided_convs=strided_convs,
                    example_input=example,
                    **pools.options,
                )
        elif not (pools.name == "awp" and (final or awp_layers(model))):
            raise InputError(
                f"{name} has no pooling module for {pools.name!r} to replace. Keep it as it is "
                "with pool=original, or pool in place of its strided convolutions with "
                "network_options.swap_strided_convs=true."
            )
    method, options = pools.final_method()
    if pools.global_name and not final:
        raise InputError(f"{name} has no global pooling module for {method!r} to replace")
    if method and final and is_global_pool(model.get_submodule(final[0])):
        with pools.own_stream():
            swap_pooling(model, method, only=final, example_input=example, **options)
