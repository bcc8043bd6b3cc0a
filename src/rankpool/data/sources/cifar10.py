"""CIFAR-10 (Krizhevsky, 2009), in torchvision's layout."""

import pickle
from pathlib import Path
from typing import Any

import numpy as np
from torchvision import datasets

from rankpool.data.cache import Arrays, cached
from rankpool.data.classification import ClassificationData
from rankpool.data.download import download, extract, reading
from rankpool.data.images import TensorImages
from rankpool.data.splits import Splits

SIDE = 32
CLASSES = (
    *("airplane", "automobile", "bird", "cat", "deer"),
    *("dog", "frog", "horse", "ship", "truck"),
)


class CIFAR10(ClassificationData):
    """50,000 training and 10,000 test photographs, 32x32 and in colour."""

    def load(self) -> Splits:
        source = datasets.CIFAR10
        folder = self.root.resolve() / source.base_folder
        if not folder.is_dir():
            archive = folder.parent / source.filename
            download(source.url, archive, source.tgz_md5)
            extract(archive, folder)
        files = [folder / name for name, _ in source.train_list + source.test_list]
        for path in files:
            with reading(path):
                path.stat()
        arrays = cached(f"cifar10 {folder}", files, lambda: _decode(files))
        train = TensorImages(arrays["train_pixels"], arrays["train_labels"])
        test = TensorImages(arrays["test_pixels"], arrays["test_labels"])
        return self.with_validation(train, test, CLASSES)


class _ArrayUnpickler(pickle.Unpickler):
    """Admits NumPy arrays alone, because a pickle can otherwise run any code."""

    def find_class(self, module: str, name: str) -> Any:
        if module == "numpy" and name in ("ndarray", "dtype"):
            return getattr(np, name)
        if module.replace("._core", ".core") == "numpy.core.multiarray" and name == "_reconstruct":
            return np.empty(0).__reduce__()[0]
        raise pickle.UnpicklingError(f"it refers to {module}.{name}, which is not an array")


def _decode(files: list[Path]) -> Arrays:
    arrays: Arrays = {}
    for part, paths in {"train": files[:-1], "test": files[-1:]}.items():
        pixels, labels = map(np.concatenate, zip(*map(_read_batch, paths), strict=True))
        arrays |= {f"{part}_pixels": pixels, f"{part}_labels": labels}
    return arrays


def _read_batch(path: Path) -> tuple[np.ndarray, np.ndarray]:
    with reading(path), path.open("rb") as file:
        batch = _ArrayUnpickler(file, encoding="latin1").load()
        pixels, labels = batch["data"], np.array(batch["labels"])
        if pixels.shape != (len(labels), 3 * SIDE * SIDE) or pixels.dtype != np.uint8:
            raise ValueError(f"it has {pixels.dtype} data {pixels.shape} for {len(labels)} labels")
        if labels.min() < 0 or labels.max() >= len(CLASSES):
            raise ValueError(f"its labels run from {labels.min()} to {labels.max()}")
        return pixels.reshape(-1, 3, SIDE, SIDE).transpose(0, 2, 3, 1).copy(), labels
