"""A finished run: its scores, and labelling images with it."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from PIL import Image
from torch import Tensor

from rankpool.config.saved import read_config
from rankpool.config.settings import Config, as_list
from rankpool.data import DataSpec
from rankpool.data.folders.listing import Findings, as_text, find_examples, find_images
from rankpool.data.folders.reading import Item, decode_files
from rankpool.data.images import send
from rankpool.devices import usable_device
from rankpool.errors import InputError
from rankpool.plugins import load_plugins
from rankpool.run_folder import RunFolder
from rankpool.runs.building import restore_task
from rankpool.runs.trainer import default_precision
from rankpool.runs.trust import require_code
from rankpool.tasks import FewShotTask
from rankpool.tasks.checkpoints import read_checkpoint

PathLike = str | os.PathLike[str]
Picture = PathLike | Image.Image | np.ndarray | Tensor

# Pixels in a batch: 128 images of 64x64.
BATCH_PIXELS = 2**19
_HALF_TYPES = {"16": torch.float16, "bf16": torch.bfloat16}

_log = logging.getLogger("rankpool")


class Prediction(NamedTuple):
    """An image's most probable class, and its probability. A skipped file has neither.

    For an image that is not a file, `path` is its place among the images, as in "image 0".
    """

    path: str
    label: str | None
    confidence: float | None


def load_run(
    folder: PathLike,
    plugins: Sequence[str] = (),
    checkpoint: PathLike | None = None,
    device: torch.device | str | None = None,
) -> "Run":
    """Open a run folder. This needs no data, and runs no code that the folder names.

    Args:
        plugins: The modules or .py files of the run's own network, pooling or task, if it has any.
        checkpoint: By default the run's best.
        device: By default a CUDA device, if there is one.
    """
    own = RunFolder.existing(Path(folder))
    try:
        saved: Any = read_config(own.config)
        config = Config(**saved | {"plugins": list(map(str, as_list(plugins)))})
    except TypeError:
        raise InputError(f"{own.path} has a config that `fit` did not write") from None
    load_plugins(config.plugins)
    require_code(config.model, given=config.plugins, used=saved.get("plugins") or [])
    return Run(own, config, checkpoint, device)


class Run:
    """What `fit` and `load_run` return. The checkpoint is read when it is first needed."""

    def __init__(
        self,
        folder: RunFolder,
        config: Config,
        checkpoint: PathLike | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        self.folder, self.path, self.config = RunFolder(folder.path.absolute()), folder.path, config
        self.checkpoint = Path(checkpoint or folder.path).expanduser().absolute()
        self.device = usable_device(device)
        self._dtype, self._autocast = _number_types(config.trainer.get("precision"), self.device)

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    @cached_property
    def result(self) -> dict[str, Any]:
        return self.folder.read_result()

    @cached_property
    def metrics(self) -> pd.DataFrame:
        return self.folder.read_metrics()

    @cached_property
    def rank_weights(self) -> pd.DataFrame:
        return self.folder.read_rank_weights()

    @cached_property
    def model(self) -> Any:
        """The task, in evaluation mode. It takes images that are normalised by `spec`."""
        task = restore_task(self.config, read_checkpoint(self.checkpoint))
        return task.eval().requires_grad_(False).to(self.device, self._dtype)

    @property
    def spec(self) -> DataSpec:
        """The image shape, normalisation and class names."""
        if not (self.model.spec and self.model.spec.normalizes):
            raise InputError(
                "This run's own data class prepared its images, in a way that rankpool cannot "
                "repeat. Prepare yours alike, and call load_run(...).model on them."
            )
        return self.model.spec

    @property
    def few_shot(self) -> bool:
        """Whether the classes come from support images."""
        return isinstance(self.model, FewShotTask)

    @property
    def classes(self) -> tuple[str, ...]:
        return () if self.few_shot else self.model.spec.classes

    def predict(
        self, paths: Picture | Iterable[Picture], support: PathLike | None = None
    ) -> list[str]:
        """Return one class name for each image.

        Args:
            paths: Files, or folders, which are searched recursively in the order of the names.
                Also PIL images, and arrays or tensors of one image or many, with their channels
                last or first: uint8, uint16, or floats with full white as 1.
            support: For a few-shot run, a folder with examples in a folder for each class.
        """
        return [str(prediction.label) for prediction in self.predictions(paths, support)]

    def predictions(
        self,
        paths: Picture | Iterable[Picture],
        support: PathLike | None = None,
        skip_bad_files: bool = False,
    ) -> list[Prediction]:
        """Like `predict`, with each image's path and the confidence in its label."""
        if self.few_shot and support is None:
            raise InputError("A few-shot run needs --support: a folder of examples for each class.")
        if support is not None and not self.few_shot:
            raise InputError("--support is for few-shot runs, and this run has fixed classes.")
        findings, results = Findings(), []
        files = _items(paths, self.spec.channels, findings)
        autocast = torch.autocast(self.device.type, self._autocast, self._autocast is not None)
        with torch.inference_mode(), autocast:
            classes, score = self.spec.classes, self.model
            if support is not None:
                classes, score = self._matcher(Path(support).expanduser(), findings)
            for batch, images, readable in self.batches(files, findings):
                if findings.problems and not skip_bad_files:
                    continue  # only to find the other bad files
                scores = score(images)
                labels = scores.argmax(-1).tolist()
                confidences = scores.float().softmax(-1).amax(-1).tolist()
                results += [
                    Prediction(path, classes[label], share)
                    if good
                    else Prediction(path, None, None)
                    for path, label, share, good in zip(
                        batch, labels, confidences, readable, strict=True
                    )
                ]
        if findings.problems and not skip_bad_files:
            raise InputError(
                f"{as_text(findings.problems)}\n"
                "Remove or mend them, or label the others with --skip_bad_files."
            )
        if findings.notes or findings.problems:
            _log.warning(as_text(findings.notes | findings.problems))
        return results

    def batches(
        self, items: Sequence[Item], findings: Findings
    ) -> Iterator[tuple[Sequence[str], Tensor, list[bool]]]:
        """Yield paths, their normalised images, and which of them could be read."""
        spec = self.spec
        paths = [x if isinstance(x, str) else f"image {place}" for place, x in enumerate(items)]
        size = max(1, BATCH_PIXELS // (spec.height * spec.width))
        chunks = torch.arange(len(paths)).split(size) if paths else ()
        # Workers would have to copy images that are in memory, or share their open files.
        workers = None if all(isinstance(item, str) for item in items) else 0
        decoded = decode_files(
            items, chunks, spec.stored_shape, workers, deep=spec.deep, resize=spec.resize
        )
        for index, (pixels, _, errors) in enumerate(decoded):
            batch = paths[index * size : (index + 1) * size]
            for path, error in zip(batch, errors, strict=True):
                if error:
                    findings.unreadable(path, error)
            images = spec.normalize(send(torch.from_numpy(pixels), self.device))
            yield batch, images.to(self._dtype), [not error for error in errors]

    def _matcher(
        self, folder: Path, findings: Findings
    ) -> tuple[tuple[str, ...], Callable[[Tensor], Tensor]]:
        """The support's classes, and a function from images to their scores."""
        examples = sorted(find_examples(folder, findings), key=lambda example: example.label)
        parts, readable = [], []
        for _, images, good in self.batches([example.path for example in examples], findings):
            parts.append(self.model.embed(images))
            readable += good
        support = torch.cat(parts)[None, readable]
        names = [example.label for example, good in zip(examples, readable, strict=True) if good]
        numbers = {name: number for number, name in enumerate(dict.fromkeys(names))}
        if len(numbers) < 2:
            raise InputError(
                f"{folder} needs readable images in two or more class folders.\n"
                f"{as_text(findings.problems)}".strip()
            )
        labels = torch.tensor([numbers[name] for name in names], device=self.device)
        # Attention adds up over a class's examples, which would favour the class with most.
        log_sizes = labels.bincount().log()

        def score(images: Tensor) -> Tensor:
            query = self.model.embed(images)[None]
            return self.model.head(support, labels, query, len(numbers))[0] - log_sizes

        return tuple(numbers), score


def _items(given: Any, channels: int, findings: Findings) -> list[Item]:
    is_array = getattr(given, "ndim", 0) > 1  # one of paths has a single axis
    is_one = is_array or isinstance(given, str | os.PathLike | Image.Image)
    items: list[Item] = []
    for item in [given] if is_one else given:
        if isinstance(item, str | os.PathLike):
            items += image_files(Path(item).expanduser(), findings)
        elif isinstance(item, np.ndarray | Tensor):
            items += _array_images(item, channels)
        elif isinstance(item, Image.Image):
            items.append(item)
        else:
            raise InputError(f"An image is a path, a PIL image or an array, not {item!r:.60}")
    return items


def image_files(path: Path, findings: Findings) -> list[str]:
    if path.is_dir():
        if not (found := find_images(path, findings)):
            raise InputError(f"There are no images in {path}")
        return [image.path for image in found]
    if not path.is_file():
        findings.unreadable(str(path), "there is no such file")
        return []
    return [str(path)]


def _array_images(array: np.ndarray | Tensor, channels: int) -> list[np.ndarray]:
    """The images (H, W, C) of an array that holds one or many."""
    array = array.numpy(force=True) if isinstance(array, Tensor) else array
    shape, counts = array.shape, (channels, 1, 3, 4)
    many_grey = array.ndim == 3 and channels == 1 and shape[2] not in counts
    if many_grey and shape[0] == 3:
        raise InputError(
            f"An array of {shape} may be one colour image or three grey ones. "
            "Give (images, height, width, channels)."
        )
    array = array[..., None] if array.ndim == 2 or many_grey else array
    array = array[None] if array.ndim == 3 else array
    for count in counts if array.ndim == 4 else ():
        if array.shape[3] == count:
            return list(array)
        if array.shape[1] == count:
            return list(np.moveaxis(array, 1, 3))
    raise InputError(
        f"An array of {shape} is neither an image nor a batch for a run with {channels} "
        "channel(s). Give (height, width, channels), or (images, height, width, channels)."
    )


def _number_types(
    precision: str | int | None, device: torch.device
) -> tuple[torch.dtype, torch.dtype | None]:
    """The type of the weights, and of autocast, that the run's test has on this device."""
    bits, _, kind = str(precision or default_precision(device.type == "cuda")).partition("-")
    if bits not in _HALF_TYPES:
        return torch.float64 if bits == "64" else torch.float32, None
    if kind == "true":
        return _HALF_TYPES[bits], None
    return torch.float32, torch.bfloat16 if device.type == "cpu" else _HALF_TYPES[bits]
