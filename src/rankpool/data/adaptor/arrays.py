"""Images and labels in a NumPy .npz file."""

import zipfile
import zlib
from typing import Any

import numpy as np
from torch.utils.data import StackDataset

from rankpool.data.adaptor.base import AdaptedData
from rankpool.data.splits import Split
from rankpool.errors import InputError

# MedMNIST's keys and Keras's, for the images and the labels.
KEYS = (("{}_images", "x_{}"), ("{}_labels", "y_{}"))
SPELLINGS: dict[Split, tuple[str, ...]] = {
    "train": ("train",),
    "val": ("val", "valid", "validation"),
    "test": ("test",),
}


class ArrayFile(AdaptedData):
    """The .npz file at `root`, with `train_images` and `train_labels`, or `x_train` and `y_train`.

    The same keys with `val` and `test` give those splits.
    """

    def datasets(self) -> dict[Split, Any]:
        if not zipfile.is_zipfile(self.root):
            raise InputError(f"--data.root must be a whole .npz file, and {self.root} is not one.")
        with np.load(self.root, allow_pickle=False) as file:
            pairs = {split: self._keys(file.files, split) for split in SPELLINGS}
            if not (pairs["train"] or (self.trained and any(pairs.values()))):
                raise InputError(
                    f"{self.root} needs the keys train_images and train_labels, or x_train and "
                    f"y_train. It has: {', '.join(file.files[:20]) or 'none'}."
                )
            return {split: self._dataset(file, *keys) for split, keys in pairs.items() if keys}

    def _keys(self, keys: list[str], split: Split) -> list[str]:
        """Those of a split's images and labels, or none."""
        wanted = ({form.format(s) for form in forms for s in SPELLINGS[split]} for forms in KEYS)
        images, labels = ([key for key in keys if key.lower() in names] for names in wanted)
        if (len(images), len(labels)) not in ((0, 0), (1, 1)):
            raise InputError(
                f"The {split} split needs one array of images and one of labels, and {self.root} "
                f"has {', '.join(images + labels)}."
            )
        return images + labels

    def _dataset(self, file: Any, *keys: str) -> Any:
        try:
            images, labels = (np.atleast_1d(file[key]) for key in keys)
        except (ValueError, OSError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            raise InputError(
                f"Cannot read {' and '.join(keys)} of {self.root}: {error}. They must be whole "
                "arrays of numbers or text, since pickles are never loaded."
            ) from error
        if len(images) != len(labels):
            raise InputError(
                f"{keys[0]} is {images.shape} and {keys[1]} is {labels.shape} in {self.root}. The "
                "first axis of both must count the images."
            )
        return StackDataset(images, labels)  # type: ignore[arg-type]
