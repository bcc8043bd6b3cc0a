"""torchvision's v2 transforms, with a draw for each image. Called on a batch, they draw once."""

import pkgutil
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torchvision.transforms import v2

from rankpool.checks import check_choice
from rankpool.classes import ClassConfig, build, is_class_config
from rankpool.data.images import ImageSet
from rankpool.data.spec import DataSpec
from rankpool.errors import InputError, blaming_settings
from rankpool.seeding import torch_random
from rankpool.signatures import keywords

# A class's settings stay data until the size of the images is known.
Transforms: TypeAlias = v2.Transform | ClassConfig | list[v2.Transform | ClassConfig]

# A transform that fails on some of its draws, as RandAugment can, meets one among these many.
TRIALS = 32


class EachImage:
    """Applies transforms to pixels (N, H, W, C) on the CPU. What they cannot do is refused here."""

    def __init__(self, transforms: Transforms, images: ImageSet, spec: DataSpec) -> None:
        self.steps = _steps(_create(transforms, images.shape[:2]))
        self.span: tuple[float, float] | None = None
        if images.deep:  # torchvision takes floats for 0..1, and fills with 0
            black, white = 255 * spec.black, max(float(part.max()) for part in images.sample(16))
            self.span = black, white - black or 1.0
        (trial,) = images.read([torch.arange(TRIALS) % len(images)], torch.device("cpu"))
        with blaming_settings("data.transform cannot take these images", "rankpool"):
            result = self(trial, seed=0)
        if result.dtype != trial.dtype:
            raise InputError(
                f"data.transform turns {trial.dtype} pixels into {result.dtype}. Leave out "
                "conversion and normalisation, which follow it."
            )
        same_channels = result.shape[3] == trial.shape[3]
        if not same_channels or spec.normalize(result).shape != spec.normalize(trial).shape:
            raise InputError(
                f"data.transform turns images of {images.shape} into {tuple(result.shape[1:])}. "
                "Validation is not transformed, so their height, width and channels must stay."
            )

    def __call__(self, pixels: Tensor, seed: int) -> Tensor:
        images = pixels.permute(0, 3, 1, 2).contiguous()
        if self.span:
            images = (images - self.span[0]) / self.span[1]
        # torchvision draws from the global generator, which dropout and random pools use too.
        with torch_random(seed), torch.inference_mode():
            each = images.unbind()
            for step in self.steps:
                is_grouped = type(step) is v2.RandAugment and len({x.shape for x in each}) == 1
                each = _rand_augment(step, each) if is_grouped else tuple(map(step, each))
        pixels = torch.stack(each).permute(0, 2, 3, 1).contiguous()
        return pixels * self.span[1] + self.span[0] if self.span else pixels


def _create(given: Any, size: tuple[int, int]) -> Any:
    """Build the transforms that are given as settings. A `size` is by default the images' own."""
    if isinstance(given, list | tuple):
        return v2.Compose([_create(item, size) for item in given])
    if isinstance(given, str):
        check_choice("transform", given, (name for name in vars(v2) if name[0].isupper()))
        given = {"class_path": f"{v2.__name__}.{given}"}
    if not is_class_config(given):
        return given
    settings, supplied = given.get("init_args", {}), dict[str, Any]()
    if "size" in keywords(pkgutil.resolve_name(given["class_path"])).keys() - settings.keys():
        supplied["size"] = size
    if "transforms" in settings:
        supplied["transforms"] = [_create(item, size) for item in settings["transforms"]]
    return build(given, **supplied)


def _steps(transform: Any) -> list[Callable[[Tensor], Tensor]]:
    if type(transform) is v2.Compose:
        return [step for inner in transform.transforms for step in _steps(inner)]
    return [transform]


def _rand_augment(transform: Any, each: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """RandAugment has few operations, so one call serves all the images that drew the same."""
    images, operations = torch.stack(each), list[tuple[str, float]]()
    for name, (levels_for, signed) in transform._AUGMENTATION_SPACE.items():
        levels = levels_for(transform.num_magnitude_bins, *images.shape[2:])
        level = 0.0 if levels is None else float(levels[transform.magnitude])
        operations += [(name, level), (name, -level if signed else level)]
    firsts = torch.tensor(
        [operations.index(twin) for twin in operations]
    )  # equal ones share a call
    for _ in range(transform.num_ops):
        drawn = firsts[torch.randint(len(operations), (len(images),))]
        for index in drawn.unique().tolist():
            members = (drawn == index).nonzero()[:, 0]
            images[members] = transform._apply_image_or_video_transform(
                images.index_select(0, members),
                *operations[index],
                transform.interpolation,
                transform._fill,
            )
    return images.unbind()
