"""Classification of the user's own images."""

import numpy as np

from rankpool.data.classification import ClassificationData
from rankpool.data.folders.base import UNUSED, Files, FolderData
from rankpool.data.folders.groups import group_choice
from rankpool.data.images import choice_with_copies
from rankpool.data.spec import DataSpec
from rankpool.data.splits import SPLITS
from rankpool.errors import InputError


class ImageFolder(FolderData, ClassificationData):
    """Images in ROOT/CLASS/, in ROOT/train/CLASS/ beside `val` and `test`, or named by a table."""

    def divide(self, files: Files) -> tuple[str, ...]:
        _separate_copies(files)
        files.separate_groups()
        classes = sorted(files.classes("train"))
        _reject_unknown(files, classes)
        if len(classes) < 2:
            raise InputError(
                f"Training needs two or more classes, and {self.labels or self.root} has "
                f"{f'only {classes[0]!r}' if classes else 'none with a usable image'}"
            )
        for split, fraction in {"test": self.test_fraction, "val": self.val_fraction}.items():
            if split not in files.splits:
                self._hold_out(files, split, fraction)
        return tuple(classes)

    def _hold_out(self, files: Files, split: str, fraction: float) -> None:
        """Move a share of every training class to `split`. Groups and copies move together."""
        train, units = np.flatnonzero(files.splits == "train"), files.units()
        choose = choice_with_copies if files.groups is None else group_choice
        numbers = np.unique(files.names[train], return_inverse=True)[1]
        held = train[choose(numbers, units[train], fraction, self.split_seed)]
        if not len(held):
            raise InputError(
                f"{self.labels or self.root} has too few "
                f"{'images' if files.groups is None else 'groups'} to make a {split} split: "
                "a class needs three different ones to be in every split"
            )
        files.splits[train[np.isin(units[train], units[held])]] = split

    def divide_for_scoring(self, files: Files, trained: DataSpec) -> tuple[str, ...]:
        units = files.units()  # a new image of a known group counts as seen
        trained_on, validated_on = (
            np.isin(units, units[np.isin(files.digests, self.seen[split])]) for split in SPLITS[:2]
        )
        in_train, in_val, in_test = (files.splits == split for split in SPLITS)
        files.reject(
            "Test images that the run has learnt from", in_test & (trained_on | validated_on)
        )
        files.reject("Validation images that the run was trained on", in_val & trained_on)
        # The rest is divided by what the run has seen, which repeats the splits that it made.
        files.splits[in_train & ~trained_on] = UNUSED
        if not in_val.any():
            files.splits[in_train & validated_on & ~trained_on] = "val"
        if not in_test.any():
            rest = in_train if in_train.any() else in_val
            files.splits[rest & ~trained_on & ~validated_on] = "test"
        _separate_copies(files)
        _reject_unknown(files, list(trained.classes))
        return trained.classes


def _separate_copies(files: Files) -> None:
    """Report identical files. Of those in several splits, only the latest split's stay."""
    for places in files.copies():
        splits, line = files.splits[places], " = ".join(files.paths[places])
        if len(set(splits)) == 1:
            files.findings.note("Identical files, kept in one split", line)
        else:
            files.findings.problem("Identical files in different splits", line)
            files.splits[places[splits != max(splits, key=SPLITS.index)]] = UNUSED


def _reject_unknown(files: Files, classes: list[str]) -> None:
    for split in ("val", "test"):
        for name in sorted(files.classes(split) - set(classes)):
            chosen = (files.names == name) & (files.splits == split)
            files.reject(f"Images of the {split} class {name!r}, which training lacks", chosen)
