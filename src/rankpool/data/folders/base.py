"""What classification and few-shot training on a folder share."""

import functools
import math
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from rich.cells import cell_len, set_cell_size

from rankpool.checks import check_at_least, check_fraction
from rankpool.data.base import ImageData
from rankpool.data.folders.groups import linked
from rankpool.data.folders.listing import Findings, as_text, find_examples, printable
from rankpool.data.folders.reading import FileImages
from rankpool.data.folders.survey import choose_sizes, survey
from rankpool.data.folders.table import read_examples
from rankpool.data.framing import Framing, Size
from rankpool.data.spec import DataSpec
from rankpool.data.splits import SPLITS, Splits, print_once
from rankpool.errors import InputError

UNUSED = ""
MOST_CLASSES_SHOWN = 100
_NO_ROOM = "decoded in every epoch, for want of room within data.disk_gb or on the cache's disk"


@dataclass
class Files:
    """A folder's images, as arrays (N,) that the checks and the splitting revise.

    Attributes:
        names: The class of each.
        splits: "train", "val", "test" or `UNUSED`.
        digests: Equal for files with the same pixels.
        groups: The group of each, where a table gives them.
    """

    paths: np.ndarray
    names: np.ndarray
    splits: np.ndarray
    digests: np.ndarray
    groups: np.ndarray | None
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

    def units(self) -> np.ndarray:
        """A number for each file, equal for those that must be in one split."""
        if self.groups is None:
            return self.digests
        groups = np.unique(self.groups, return_inverse=True)[1]
        # A file that is not in use links nothing.
        return linked(groups, np.where(self.used(), self.digests, groups))

    def separate_groups(self) -> None:
        """Report each group that is in several splits. Only the latest split's part stays."""
        for later in reversed(SPLITS[1:]) if self.groups is not None else ():
            groups: Any = self.groups
            held = set(groups[self.splits == later])
            for place in np.flatnonzero(self.used() & (self.splits != later)):
                if groups[place] in held:
                    heading = f"Images in {self.splits[place]} whose group is in {later} too"
                    self.findings.problem(heading, f"{groups[place]}: {self.paths[place]}")
                    self.splits[place] = UNUSED

    def reject(self, heading: str, chosen: np.ndarray) -> None:
        """Report files one by one, and leave them out."""
        for path in self.paths[chosen]:
            self.findings.problem(heading, path)
        self.splits[chosen] = UNUSED


class FolderData(ImageData):
    """Base class of the data sets that are image files.

    Args:
        labels: A CSV table with the columns `path` and `label`, and optionally `split` and
            `group`. Without it, each class has a folder.
        channels: By default 1 if no image has any colour, and otherwise 3.
        test_fraction: Share that is held out for testing, unless there is a test folder.
        skip_bad_files: List the files that would stop the run, and go on without them.
        memory_gb: A set that is larger than this once decoded is read from the disk in each epoch.
        disk_gb: The most that the cache's decoded pixels may take, for all folders together.
        workers: Processes that decode. By default one for each core, up to 8.
    """

    def __init__(
        self,
        labels: str | None = None,
        channels: Literal[1, 3] | None = None,
        test_fraction: float = 0.2,
        skip_bad_files: bool = False,
        memory_gb: float = 4.0,
        disk_gb: float = 50.0,
        workers: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        check_at_least(0, memory_gb=memory_gb, disk_gb=disk_gb, workers=workers)
        self.labels = Path(labels).expanduser().absolute() if labels else None
        self.test_fraction = check_fraction("data.test_fraction", test_fraction)
        self.channels: int | None = channels
        self.skip_bad_files = skip_bad_files
        self.memory_gb, self.disk_gb = memory_gb, disk_gb
        self.workers = workers
        self.keeps_depth = True
        self._size: Size | None = None
        # Checkpoints of format 1 know a run's files by their bytes.
        self._seen_files: dict[str, Any] = {}

    # What a kind of folder defines. Each returns the class names.

    def divide(self, files: Files) -> tuple[str, ...]:
        """Check the files, and make the splits that the folder lacks."""
        raise NotImplementedError

    def divide_for_scoring(self, files: Files, trained: DataSpec) -> tuple[str, ...]:
        """Make the splits for a trained network: what it has not seen is its test."""
        raise NotImplementedError

    def framing(self) -> Framing:
        return replace(framing := super().framing(), size=framing.size or self._size)

    def _examples(self, root: Path, findings: Findings) -> np.ndarray:
        """The paths, classes, splits and groups (4, N)."""
        if self.labels:
            examples = read_examples(self.labels, root, findings)
        else:
            examples = find_examples(root, findings)
        if self.trained is None and all(example.split != "train" for example in examples):
            if not self.labels:
                raise InputError(f"{root} has no train folder with class folders in it")
            why = as_text(findings.problems)
            raise InputError(f"{self.labels} has no usable row for training.\n{why}".strip())
        return np.array([[example[column] for example in examples] for column in range(4)], object)

    def load(self) -> Splits:
        findings, root = Findings(), self.root.absolute()
        paths, names, splits, groups = self._examples(root, findings)
        resize = self.framing().resize
        self._size, stored = choose_sizes(self.framing(), paths[splits == "train"])
        read = functools.partial(
            survey,
            *(f"{root} {self.labels}", paths, stored, resize),
            workers=self.workers,
            disk_bytes=self.disk_gb * 1e9,
        )
        found = read(deep=True)  # the one pass that 8-bit files need, whoever reads them
        if found.deep and not self.keeps_depth:
            found = read(deep=False)
        self._pixel_digests, self._file_digests = found.digests.T
        self._recognise_seen_files()
        for index, reason in found.unreadable.items():
            findings.unreadable(paths[index], reason)
            splits[index] = UNUSED

        groups = groups if groups.any() else None
        files = Files(paths, names, splits, self._pixel_digests, groups, findings)
        try:
            classes = (
                self.divide_for_scoring(files, self.trained) if self.trained else self.divide(files)
            )
        finally:  # bad files may be why the folder cannot be divided, so they come first
            self._refuse_problems(findings)
        self._digests = {split: files.digests[splits == split] for split in SPLITS}

        numbers = {name: number for number, name in enumerate(classes)}
        labels = torch.tensor([numbers.get(name, -1) for name in names])
        shape, places = (*stored, self.channels or found.channels), np.arange(len(paths))
        images = FileImages(
            paths, labels, places, shape, resize, self.workers, found.pixels, found.deep
        )
        parts: list[Any] = [images.subset(torch.from_numpy(places[splits == s])) for s in SPLITS]
        held = "read from the cache" if found.pixels else _NO_ROOM
        if len(paths) * math.prod(shape) * images.dtype.itemsize <= self.memory_gb * 1e9:
            parts, held = [part.in_memory() for part in parts], "held in memory"
        print_once(_describe(files, classes, str(root), shape, held))
        return Splits(parts[0], parts[1], parts[2], classes)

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
        self.channels = spec.channels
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


def _describe(
    files: Files, classes: tuple[str, ...], root: str, shape: tuple[int, int, int], held: str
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
        f"{shape[0]}x{shape[1]}, {held}",
        *(set_cell_size(name, width) + "".join(f"{n:>8}" for n in row) for name, row in rows),
    ]
    return "\n".join(filter(None, lines))
