"""Few-shot episodes from the user's own images."""

from typing import Any

import numpy as np

from rankpool.checks import check_fraction
from rankpool.data.base import ImageData
from rankpool.data.few_shot import FewShotData
from rankpool.data.folders.base import UNUSED, Files, FolderData
from rankpool.data.spec import DataSpec
from rankpool.data.splits import SPLITS
from rankpool.errors import InputError


class FewShotFolder(FolderData, FewShotData):
    """The folders of `ImageFolder`, split by class.

    Split folders that have classes of their own are used as they are. If they only repeat the
    training classes, their images are pooled.

    Args:
        val_fraction: Share of the classes that validate, unless there is a validation folder.
    """

    def __init__(self, val_fraction: float = 0.16, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.val_fraction = check_fraction("data.val_fraction", val_fraction)

    def divide(self, files: Files) -> tuple[str, ...]:
        _make_disjoint(files)
        train, n_way = sorted(files.classes("train")), self.shape.n_way
        fractions = {"test": self.test_fraction, "val": self.val_fraction}
        missing = [split for split in fractions if split not in files.splits]
        if (most := len(train) // (1 + len(missing))) < n_way:
            raise InputError(
                f"{n_way}-way episodes need {n_way} classes in each of "
                f"{', '.join(['train', *reversed(missing)])}, and {self.root} has {len(train)} "
                f"for them. Add classes{f', or set --data.n_way={most}' if most > 1 else ''}."
            )
        rest = np.random.default_rng(self.split_seed).permutation(np.array(train, dtype=object))
        for done, split in enumerate(missing):
            room = len(rest) - n_way * (len(missing) - done)
            count = min(max(n_way, round(fractions[split] * len(train))), room)
            files.splits[_of_classes(files, set(rest[:count]))] = split
            rest = rest[count:]
        files.separate_groups()
        return tuple(sorted(set(files.names[files.used()])))

    def divide_for_scoring(self, files: Files, trained: DataSpec) -> tuple[str, ...]:
        _make_disjoint(files)
        in_train, in_val, in_test = (files.splits == split for split in SPLITS)
        trained_on, validated_on = (
            _of_classes(files, set(files.names[np.isin(files.digests, self.seen[split])]))
            for split in SPLITS[:2]
        )
        seen = trained_on | validated_on
        files.reject("Images of test classes that the run has learnt from", in_test & seen)
        files.splits[in_train & validated_on & ~trained_on] = UNUSED if in_val.any() else "val"
        files.splits[in_train & ~seen] = UNUSED if in_test.any() else "test"
        files.separate_groups()
        if "test" not in files.splits:
            raise InputError(f"{self.root} has no class that the run has not learnt from")
        return tuple(sorted(set(files.names[files.used()])))

    def setup(self, stage: str = "fit") -> None:
        if self.trained is None:
            super().setup(stage)
        else:  # new data has no training classes, so only the split that is scored is checked
            ImageData.setup(self, stage)


def _of_classes(files: Files, names: set[str]) -> np.ndarray:
    return np.array([name in names for name in files.names]) & files.used()


def _make_disjoint(files: Files) -> None:
    """Leave each class in one split, and each image in one class, once."""
    for split in ("val", "test"):
        if (classes := files.classes(split)) and classes <= files.classes("train"):
            files.findings.note(
                "Split folders that repeat the training classes, pooled with them", split
            )
            files.splits[files.splits == split] = "train"
    for earlier, later in (("train", "val"), ("train", "test"), ("val", "test")):
        shared = _of_classes(files, files.classes(earlier) & files.classes(later))
        heading = f"Images of {later} classes that are in {earlier} too"
        files.reject(heading, shared & (files.splits == later))
    for places in files.copies():
        line = " = ".join(files.paths[places])
        if len(set(files.names[places])) == 1:  # or a query could be its own support
            files.findings.note("Identical files, used once", line)
            files.splits[places[1:]] = UNUSED
        else:
            files.findings.problem("Identical files in different classes", line)
            files.splits[places] = UNUSED
