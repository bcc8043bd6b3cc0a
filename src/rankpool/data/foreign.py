"""Finding out what someone else's DataLoader holds, so that a network can be built for it."""

from collections.abc import Callable, Iterator
from typing import Any

from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor

from rankpool.data.spec import DataSpec
from rankpool.errors import InputError


def describe_loader(
    loader: Any, datamodule: Any, unpack: Callable[[Any], tuple[tuple[Tensor, ...], Tensor]]
) -> DataSpec:
    """The classes are the `classes` or `num_classes` of the DataModule or the data set.

    Without either, one pass over the loader finds the largest label.
    """
    if isinstance(loader, Iterator) or not hasattr(loader, "__iter__"):
        raise InputError("A network is built by name only for a DataLoader. Pass an nn.Module.")
    owners = [datamodule, loader]
    while hasattr(owners[-1], "dataset"):  # through subsets
        owners.append(owners[-1].dataset)
    declared = (getattr(o, name, None) for o in owners for name in ("classes", "num_classes"))
    classes = next((value for value in declared if value is not None), None)
    with isolate_rng():
        (images, *_), _ = unpack(next(iter(loader)))
        if classes is None:
            classes = 1 + max(int(unpack(batch)[1].max()) for batch in loader)
    if images.ndim != 4:
        raise InputError(f"The images must be (N, C, H, W), and they are {tuple(images.shape)}.")
    names = range(classes) if isinstance(classes, int) else classes
    return DataSpec.of_prepared(images, tuple(map(str, names)))
