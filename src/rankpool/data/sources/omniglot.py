"""Omniglot (Lake, Salakhutdinov and Tenenbaum, 2015), in torchvision's layout."""

from collections import Counter
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torchvision import datasets

from rankpool.checks import check_at_least
from rankpool.data.cache import Arrays, cached
from rankpool.data.decode import decode_image
from rankpool.data.download import download, extract, reading
from rankpool.data.few_shot import FewShotData
from rankpool.data.images import TensorImages
from rankpool.data.splits import Splits
from rankpool.errors import InputError

SIDE = 28
CHARACTERS = 1623
PAPER_SPLIT = (1200, 211, 211)

# The split of Vinyals et al. (2016), as published with Snell et al.'s Prototypical Networks.
VINYALS_VAL = {"Armenian", "Bengali", "Early_Aramaic", "Hebrew", "Mkhedruli_(Georgian)"}
VINYALS_TEST = {
    *("Kannada", "Keble", "Malayalam", "Manipuri", "Mongolian", "Oriya", "Sylheti", "Tengwar"),
    *("Old_Church_Slavonic_(Cyrillic)", "Syriac_(Serto)", "Tibetan", "ULOG"),
}
VINYALS_FIRST_GURMUKHI_TEST = "character42"


class Omniglot(FewShotData):
    """1,623 handwritten characters with 20 drawings each, scaled to 28x28.

    Args:
        class_split: `shuffled` and `sorted` cut the characters, in that order, into 1200, 211 and
            211; sorted characters test on unseen alphabets, which is harder. `vinyals` is the
            1028/172/423 split of Vinyals et al.
        split_sizes: Other numbers of training, validation and test characters.
    """

    def __init__(
        self,
        class_split: Literal["shuffled", "sorted", "vinyals"] = "shuffled",
        split_sizes: tuple[int, int, int] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if split_sizes and class_split == "vinyals":
            raise InputError("data.split_sizes does not apply to the vinyals split")
        check_at_least(1, split_sizes=min(split_sizes or PAPER_SPLIT))
        self.class_split = class_split
        self.split_sizes = split_sizes

    def load(self) -> Splits:
        folder = self.root.resolve() / datasets.Omniglot.folder
        files = sorted(_obtain(folder), key=lambda path: path.parts[-3:])
        owners = ["/".join(path.parts[-3:-1]) for path in files]
        self._check_counts(folder, Counter(owners))
        names, labels = np.unique(owners, return_inverse=True)
        arrays = cached(f"omniglot {folder}", files, lambda: _decode(files))
        images = TensorImages(arrays["pixels"], labels)
        train, val, test = (
            images.subset(torch.from_numpy(np.flatnonzero(np.isin(labels, classes))))
            for classes in self.split_classes(names.tolist())
        )
        return Splits(train, val, test, tuple(names.tolist()))

    def split_classes(self, names: list[str]) -> list[np.ndarray]:
        """Return the places in `names` of the training, validation and test characters."""
        if self.class_split == "vinyals":
            parts = np.array([_vinyals_part(name) for name in names])
            return [np.flatnonzero(parts == part) for part in ("train", "val", "test")]
        order = np.arange(len(names))
        if self.class_split == "shuffled":
            order = np.random.default_rng(self.split_seed).permutation(order)
        return np.split(order, np.cumsum(self.split_sizes or PAPER_SPLIT))[:3]

    def _check_counts(self, folder: Path, drawings: Counter[str]) -> None:
        needed = sum(self.split_sizes) if self.split_sizes else CHARACTERS
        if len(drawings) < needed:
            raise InputError(f"{folder} has {len(drawings)} characters where {needed} are needed")
        (_, most), *_, (name, fewest) = drawings.most_common()
        if fewest != most:
            raise InputError(
                f"{folder} is incomplete: {name} has {fewest} drawings and others have {most}"
            )


def _vinyals_part(name: str) -> str:
    alphabet, character = name.split("/")
    if alphabet == "Gurmukhi":
        return "test" if character >= VINYALS_FIRST_GURMUKHI_TEST else "train"
    return "val" if alphabet in VINYALS_VAL else "test" if alphabet in VINYALS_TEST else "train"


def _obtain(folder: Path) -> list[Path]:
    files: list[Path] = []
    for name, md5 in datasets.Omniglot.zips_md5.items():
        if not (folder / name).is_dir():
            archive = folder / f"{name}.zip"
            download(f"{datasets.Omniglot.download_url_prefix}/{archive.name}", archive, md5)
            extract(archive, folder / name)
        files += (folder / name).glob("[!.]*/character*/[!.]*.png")
    return files


def _decode(files: list[Path]) -> Arrays:
    pixels = np.empty((len(files), SIDE, SIDE, 1), dtype=np.uint8)
    for index, path in enumerate(files):
        with reading(path):
            pixels[index] = decode_image(path, SIDE, SIDE, channels=1)
    return {"pixels": pixels}
