"""What classification and few-shot training on a folder share."""

import functools
import multiprocessing
from collections import Counter
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from lightning.pytorch.utilities import rank_zero_only
from rich.cells import cell_len, set_cell_size

from rankpool.checks import check_at_least, check_fraction
from rankpool.data.base import ImageData
from rankpool.data.decode import with_channels
from rankpool.data.folders.listing import Findings, as_text, find_examples, printable
from rankpool.data.folders.reading import FileImages
from rankpool.data.folders.survey import default_size, survey
from rankpool.data.images import ImageSet, TensorImages
from rankpool.data.spec import DataSpec
from rankpool.data.splits import SPLITS, Splits
from rankpool.errors import InputError

UNUSED = ""
MOST_CLASSES_SHOWN = 100
# At this size, one image's first 64 feature maps take 4 GB.
LARGEST_SIDE = 4096


@dataclass
class Files:
    """A folder's images, as arrays (N,) that the checks and the splitting revise.

    Attributes:
        names: The class of each.
        splits: "train", "val", "test" or `UNUSED`.
        digests: Equal for files with the same pixels.
    """

    paths: np.ndarray
    names: np.ndarray
    splits: np.ndarray
    digests: np.ndarray
    findings: Findings

    def classes(self, split: str) -> set[str]:
        return set(self.names[self.splits == split])

    def used(self) -> np.ndarray:
        return self.splits != UNUSED

    def copies(self) -> list[np.ndarray]:
        """The places of each group of identical files that are in use."""
        places = np.flatnonzero(self.used())
        _, group, sizes = np.unique(self.digests[places], return_inverse=True, return_counts=True)
        repeated = sizes[group] > 1
        ordered = places[repeated][group[repeated].argsort(kind="stable")]
        return sorted(np.split(ordered, sizes[sizes > 1].cumsum())[:-1], key=min)

    def reject(self, heading: str, chosen: np.ndarray) -> None:
        """Report files one by one, and leave them out."""
        for path in self.paths[chosen]:
            self.findings.problem(heading, path)
        self.splits[chosen] = UNUSED


class FolderData(ImageData):
    """Base class of the data sets that have a folder for each class.

    Args:
        image_size: The side, or the height and width, that images are scaled to. By default their
            median size, with the longer side at most 64.
        channels: By default 1 if no image has any colour, and otherwise 3.
        test_fraction: Share that is held out for testing, unless there is a test folder.
        skip_bad_files: List the files that would stop the run, and go on without them.
        memory_gb: A set that is larger than this once decoded streams from its files.
        workers: Processes that decode. By default one for each core, up to 8.
    """

    def __init__(
        self,
        image_size: int | tuple[int, int] | None = None,
        channels: Literal[1, 3] | None = None,
        test_fraction: float = 0.2,
        skip_bad_files: bool = False,
        memory_gb: float = 4.0,
        workers: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.size = (image_size, image_size) if isinstance(image_size, int) else image_size
        check_at_least(1, image_size=min(self.size) if self.size else None)
        if self.size and self.size[0] * self.size[1] > LARGEST_SIDE**2:
            raise InputError(
                f"data.image_size is {self.size[0]}x{self.size[1]}, and images can be scaled to "
                f"at most as many pixels as {LARGEST_SIDE}x{LARGEST_SIDE}."
            )
        check_at_least(0, memory_gb=memory_gb, workers=workers)
        self.test_fraction = check_fraction("data.test_fraction", test_fraction)
        self.channels: int | None = channels
        self.skip_bad_files = skip_bad_files
        self.memory_gb = memory_gb
        self.workers = workers
        self.keeps_depth = True
        # Checkpoints of format 1 know a run's files by their bytes.
        self._seen_files: dict[str, Any] = {}

    # What a kind of folder defines. Each returns the class names.

    def divide(self, files: Files) -> tuple[str, ...]:
        """Check the files, and make the splits that the folder lacks."""
        raise NotImplementedError

    def divide_for_scoring(self, files: Files, trained: DataSpec) -> tuple[str, ...]:
        """Make the splits for a trained network: what it has not seen is its test."""
        raise NotImplementedError

    def load(self) -> Splits:
        findings, root = Findings(), self.root.absolute()
        paths, names, splits = np.array(find_examples(root, findings), dtype=object).T
        if self.trained is None and "train" not in splits:
            raise InputError(f"{root} has no train folder with class folders in it")
        size = self.size or default_size(paths[splits == "train"].tolist())
        read = functools.partial(
            survey, root, paths.tolist(), size, self.memory_gb * 1e9, self.workers
        )
        found = read(deep=True)  # the one pass that 8-bit files need, whoever reads them
        if found["deep"] and not self.keeps_depth:
            found = read(deep=False)
        keep, deep = "pixels" in found, bool(found["deep"])
        self._pixel_digests, self._file_digests = found["digests"].T
        self._recognise_seen_files()
        for index, reason in zip(found["unreadable"], found["reasons"], strict=True):
            findings.unreadable(paths[index], reason)
            splits[index] = UNUSED

        files = Files(paths, names, splits, self._pixel_digests, findings)
        try:
            classes = (
                self.divide_for_scoring(files, self.trained) if self.trained else self.divide(files)
            )
        finally:  # bad files may be why the folder cannot be divided, so they come first
            self._refuse_problems(findings)
        self._digests = {split: files.digests[splits == split] for split in SPLITS}

        numbers = {name: number for number, name in enumerate(classes)}
        labels = torch.tensor([numbers.get(name, -1) for name in names])
        shape = (*size, self.channels or int(found["channels"]))
        images: ImageSet = FileImages(paths.tolist(), labels, shape, self.workers, deep)
        if keep:
            images = TensorImages(with_channels(found["pixels"], shape[2]), labels, deep)
        _print_once(_describe(files, classes, str(root), shape, keep))
        train, val, test = (
            images.subset(torch.from_numpy(np.flatnonzero(splits == split))) for split in SPLITS
        )
        return Splits(train, val, test, classes)

    def _recognise_seen_files(self) -> None:
        for split in self.seen.keys() & self._seen_files:
            chosen = np.isin(self._file_digests, self._seen_files[split].numpy())
            self.seen[split] = self._pixel_digests[chosen]

    def _refuse_problems(self, findings: Findings) -> None:
        if findings.problems and not self.skip_bad_files:
            raise InputError(
                f"Some files in {self.root} cannot be used.\n{as_text(findings.problems)}\n"
                "Remove or mend them, or leave them out with --data.skip_bad_files=true."
            )

    def adopt(self, spec: DataSpec) -> None:
        self.keeps_depth = spec.deep
        self.size, self.channels = (spec.height, spec.width), spec.channels
        super().adopt(spec)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"keeps_depth": self.keeps_depth}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._seen_files = {split: state_dict[split] for split in SPLITS if split in state_dict}
        if hasattr(self, "splits"):
            self._recognise_seen_files()
        else:  # a run goes on with the pixels that it began with
            self.keeps_depth = state_dict.get("keeps_depth", not self._seen_files)
        super().load_state_dict(state_dict)


@rank_zero_only
@functools.lru_cache(maxsize=1)  # a study's runs would each repeat it
def _print_once(text: str) -> None:
    if multiprocessing.parent_process() is None:  # or the parent has printed it
        print(text, flush=True)


def _describe(
    files: Files, classes: tuple[str, ...], root: str, shape: tuple[int, int, int], keep: bool
) -> str:
    counts = Counter(zip(files.names, files.splits, strict=True))
    rows: list[tuple[str, list[Any]]] = [("class", list(SPLITS))]
    rows += [(name, [counts[name, s] for s in SPLITS]) for name in classes[:MOST_CLASSES_SHOWN]]
    if more := classes[MOST_CLASSES_SHOWN:]:
        rows.append((f"{len(more):,} more", [sum(counts[n, s] for n in more) for s in SPLITS]))
    rows.append(("all", [(files.splits == split).sum() for split in SPLITS]))
    width = max(cell_len(name) for name, _ in rows)
    skipped = {f"{heading}, skipped": lines for heading, lines in files.findings.problems.items()}
    lines = [
        as_text(files.findings.notes | skipped),
        f"{printable(root)}: {len(classes):,} classes, {'grey' if shape[2] == 1 else 'RGB'} at "
        f"{shape[0]}x{shape[1]}, {'held in memory' if keep else 'streamed from the files'}",
        *(set_cell_size(name, width) + "".join(f"{n:>8}" for n in row) for name, row in rows),
    ]
    return "\n".join(filter(None, lines))
