"""Measuring what reaches a model's modules, by running it once."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from rankpool.errors import InputError


def input_shapes(
    model: nn.Module, modules: Iterable[nn.Module], example_input: Tensor | tuple[Any, ...] | None
) -> dict[nn.Module, list[torch.Size]]:
    """The shape of each input that each of `modules` gets. The model is left as it was.

    Without an example, images of a few usual sizes are tried.
    """
    shapes: dict[nn.Module, list[torch.Size]] = {module: [] for module in modules}

    def record(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        shapes[module].append((*args, *kwargs.values())[0].shape)

    hooks = [module.register_forward_pre_hook(record, with_kwargs=True) for module in shapes]
    modes = {module: module.training for module in model.modules()}
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            model.eval()
            if example_input is None:
                _run_on_blank_images(model, shapes)
            else:
                model(*(example_input if isinstance(example_input, tuple) else [example_input]))
    finally:
        for hook in hooks:
            hook.remove()
        for module, training in modes.items():
            module.training = training
    return shapes


def _run_on_blank_images(model: nn.Module, shapes: dict[nn.Module, list[torch.Size]]) -> None:
    first = next((module for module in model.modules() if isinstance(module, nn.Conv2d)), None)
    failure = None
    if first is not None:
        for side in (224, 32, 28):
            failure = None
            try:
                model(first.weight.new_zeros(1, first.in_channels, side, side))
            except Exception as error:
                failure = error
            # A wrong size usually fails only at the classifier, after the pools have been seen.
            if failure is None or all(shapes.values()):
                return
    raise InputError(
        "This pooling method has parameters per channel, and the model's widths could not be "
        "found by running it on a blank image. Pass example_input= to swap_pooling."
    ) from failure
