"""Labelling image files with a trained run."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rankpool.data.folders.listing import Findings, as_text, find_examples, find_images
from rankpool.data.folders.reading import decode_files
from rankpool.data.images import send
from rankpool.errors import InputError
from rankpool.pooling import load_plugins
from rankpool.runs.folder import RunFolder
from rankpool.runs.restoring import require_code, restore_model
from rankpool.runs.yaml_files import read_yaml
from rankpool.tasks.checkpoints import read_checkpoint, saved_spec

PathLike = str | os.PathLike[str]

# Pixels in a batch: 128 images of 64x64.
BATCH_PIXELS = 2**19
_HALF_TYPES = {"16": torch.float16, "bf16": torch.bfloat16}

_log = logging.getLogger("rankpool")


class Prediction(NamedTuple):
    """An image's most probable class, and its probability. A skipped file has neither."""

    path: str
    label: str | None
    confidence: float | None


def load_run(
    folder: PathLike,
    plugins: Sequence[str] = (),
    checkpoint: PathLike | None = None,
    device: torch.device | str | None = None,
) -> "TrainedRun":
    """Load a run folder's network. It needs no data, and runs no code that the folder names.

    Args:
        plugins: The modules or .py files of the run's own network, pooling or task, if it has any.
        checkpoint: By default the run's best.
        device: By default a CUDA device, if there is one.
    """
    run = RunFolder.existing(Path(folder))
    config, saved = read_yaml(run.config), read_checkpoint(Path(checkpoint or run.path))
    try:
        precision = config["trainer"]["precision"]
        task, settings = config["model"]["class_path"], saved["hyper_parameters"]
    except (KeyError, TypeError):
        raise InputError(
            f"{run.path} has a config or checkpoint that `fit` did not write"
        ) from None
    names = [plugins] if isinstance(plugins, str) else [str(name) for name in plugins]
    with torch.random.fork_rng(devices=[]):  # building a network draws its first weights
        load_plugins(names)
        require_code(task, settings, given=names, used=config.get("plugins") or [])
        model = restore_model(task, saved)
    return TrainedRun(model, saved, precision, device)


class TrainedRun:
    """A trained network with its preprocessing and class names. `load_run` makes one.

    Attributes:
        model: The network, in evaluation mode. It takes images normalised by `spec`.
        spec: The image shape, normalisation and class names.
        few_shot: Whether the classes come from support images instead.
    """

    def __init__(
        self,
        model: Any,
        checkpoint: dict[str, Any],
        precision: str | int | None,
        device: torch.device | str | None,
    ) -> None:
        self.spec = saved_spec(checkpoint)
        self.few_shot = hasattr(model, "embed")
        self.device = _checked_device(device)
        self._dtype, self._autocast = _number_types(precision, self.device)
        self.model = model.eval().requires_grad_(False).to(self.device, self._dtype)

    @property
    def classes(self) -> tuple[str, ...]:
        return () if self.few_shot else self.spec.classes

    def predict(
        self, paths: PathLike | Iterable[PathLike], support: PathLike | None = None
    ) -> list[str]:
        """Return one class name for each image.

        Args:
            paths: Files, or folders, which are searched recursively in the order of the names.
            support: For a few-shot run, a folder with examples in a folder for each class.
        """
        return [str(prediction.label) for prediction in self.predictions(paths, support)]

    def predictions(
        self,
        paths: PathLike | Iterable[PathLike],
        support: PathLike | None = None,
        skip_bad_files: bool = False,
    ) -> list[Prediction]:
        """Like `predict`, with each image's path and the confidence in its label."""
        if self.few_shot and support is None:
            raise InputError("A few-shot run needs --support: a folder of examples for each class.")
        if support is not None and not self.few_shot:
            raise InputError("--support is for few-shot runs, and this run has fixed classes.")
        findings, results = Findings(), []
        files = _image_files(paths, findings)
        autocast = torch.autocast(self.device.type, self._autocast, self._autocast is not None)
        with torch.inference_mode(), autocast:
            classes, score = self.spec.classes, self.model
            if support is not None:
                classes, score = self._matcher(Path(support).expanduser(), findings)
            for batch, images, readable in self._batches(files, findings):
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

    def _batches(
        self, paths: Sequence[str], findings: Findings
    ) -> Iterator[tuple[Sequence[str], Tensor, list[bool]]]:
        """Yield paths, their normalised images, and which of them could be read."""
        spec = self.spec
        size = max(1, BATCH_PIXELS // (spec.height * spec.width))
        chunks = torch.arange(len(paths)).split(size) if paths else ()
        shape = (spec.height, spec.width, spec.channels)
        for index, (pixels, _, errors) in enumerate(decode_files(paths, chunks, shape, None)):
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
        for _, images, good in self._batches([example.path for example in examples], findings):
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


def _image_files(paths: PathLike | Iterable[PathLike], findings: Findings) -> list[str]:
    files = []
    for name in [paths] if isinstance(paths, str | os.PathLike) else paths:
        path = Path(name).expanduser()
        if path.is_dir():
            if not (found := find_images(path, findings)):
                raise InputError(f"There are no images in {path}")
            files += [image.path for image in found]
        elif path.is_file():
            files.append(str(path))
        else:
            findings.unreadable(str(path), "there is no such file")
    return files


def _checked_device(name: torch.device | str | None) -> torch.device:
    try:
        return torch.empty(
            0, device=name or ("cuda" if torch.cuda.is_available() else "cpu")
        ).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(f"The device {name} cannot be used: {error}") from None


def _number_types(
    precision: str | int | None, device: torch.device
) -> tuple[torch.dtype, torch.dtype | None]:
    """The type of the weights, and of autocast, that the run's test has on this device."""
    if precision is None:
        fast = device.type == "cuda" and torch.cuda.is_bf16_supported(False)
        precision = "bf16-mixed" if fast else "32"
    bits, _, kind = str(precision).partition("-")
    if bits not in _HALF_TYPES:
        return torch.float64 if bits == "64" else torch.float32, None
    if kind == "true":
        return _HALF_TYPES[bits], None
    return torch.float32, torch.bfloat16 if device.type == "cpu" else _HALF_TYPES[bits]
