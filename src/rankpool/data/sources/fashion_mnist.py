"""Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017), in torchvision's layout."""

import gzip
import math
import struct
from pathlib import Path

import numpy as np
from torchvision import datasets

from rankpool.data.cache import Arrays, cached
from rankpool.data.classification import ClassificationData
from rankpool.data.download import download, reading
from rankpool.data.images import TensorImages
from rankpool.data.splits import Splits
from rankpool.errors import InputError

SIDE = 28
CLASSES = tuple(datasets.FashionMNIST.classes)


class FashionMNIST(ClassificationData):
    """60,000 training and 10,000 test images of clothing, 28x28 and grey."""

    def load(self) -> Splits:
        folder = self.root.resolve() / "FashionMNIST" / "raw"
        files = [_obtain(folder / name, md5) for name, md5 in datasets.FashionMNIST.resources]
        arrays = cached(f"fashion-mnist {folder}", files, lambda: _decode(files))
        train, test = (
            TensorImages(arrays[f"{part}_pixels"], arrays[f"{part}_labels"])
            for part in ("train", "test")
        )
        return self.with_validation(train, test, CLASSES)


def _obtain(archive: Path, md5: str) -> Path:
    unpacked = archive.with_suffix("")
    if unpacked.exists():
        return unpacked
    download(datasets.FashionMNIST.mirrors[0] + archive.name, archive, md5)
    return archive


def _decode(files: list[Path]) -> Arrays:
    arrays: Arrays = {}
    for part, (image_file, label_file) in {"train": files[:2], "test": files[2:]}.items():
        pixels, labels = _read_idx(image_file, (SIDE, SIDE)), _read_idx(label_file, ())
        if len(pixels) != len(labels) or labels.max() >= len(CLASSES):
            raise InputError(
                f"{label_file} does not fit {image_file.name}: it has {len(labels)} labels up to "
                f"{labels.max()} for {len(pixels)} images of {len(CLASSES)} classes"
            )
        arrays |= {f"{part}_pixels": pixels[..., None], f"{part}_labels": labels}
    return arrays


def _read_idx(path: Path, item_shape: tuple[int, ...]) -> np.ndarray:
    with reading(path):
        content = path.read_bytes()
        if path.suffix == ".gz":
            content = gzip.decompress(content)
        header = struct.Struct(f">{2 + len(item_shape)}I")
        magic, count, *shape = header.unpack_from(content)
        if magic != 0x801 + len(item_shape) or tuple(shape) != item_shape or not count:
            raise ValueError("its header is not Fashion-MNIST's")
        expected = header.size + count * math.prod(item_shape)
        if len(content) != expected:
            raise ValueError(f"it holds {len(content)} bytes where its header promises {expected}")
        return np.frombuffer(content, np.uint8, offset=header.size).reshape(count, *shape).copy()
