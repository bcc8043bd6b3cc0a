"""One pass over a folder's files, kept until they change."""

import statistics
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from rankpool.data.cache import Arrays, cached, key_name
from rankpool.data.decode import upright_size
from rankpool.data.folders.progress import progress
from rankpool.data.folders.reading import PIECE, decode_files
from rankpool.data.folders.store import PixelFile, capacity, store_folder, write_pixels
from rankpool.data.framing import Framing, Resize, Size, before_crop, scale_between, scaled

# Raise this when decoding changes, so that old cache entries are not used.
DECODING = 3
# The default size: small enough to train on a CPU, large enough for four halvings.
LONGEST_SIDE, SHORTEST_SIDE = 64, 16
SIZE_SAMPLE = 128


def choose_sizes(framing: Framing, paths: Sequence[str]) -> tuple[Size, Size]:
    """The size of the network's input, and the size to hold the images at."""
    if framing.size and framing.stored:
        return framing.size, framing.stored
    sizes = []
    for path in paths[:: max(1, len(paths) // SIZE_SAMPLE)]:
        with suppress(ValueError):  # `survey` reports it
            sizes.append(upright_size(path))
    sizes = sizes or [(1, 1)]
    size = framing.size or _median_size(sizes)
    whole = before_crop(size, framing.crop_fraction)
    if framing.resize == "stretch":
        return size, whole
    # If even the largest image must grow, that is left until its batch is due.
    growth = min(scale_between(own, whole, framing.resize) for own in sizes)
    return size, scaled(whole, 1 / max(1.0, growth))


def _median_size(sizes: list[Size]) -> Size:
    """Scaled down in proportion if it is large."""
    height, width = (statistics.median_low(side) for side in zip(*sizes, strict=True))
    height, width = scaled((height, width), min(1.0, LONGEST_SIDE / max(height, width)))
    return max(SHORTEST_SIDE, height), max(SHORTEST_SIDE, width)


@dataclass
class Survey:
    """What decoding every file has shown.

    Attributes:
        digests: (N, 2), of each file's pixels and of its bytes.
        unreadable: The reason, by the file's place.
        channels: 1 if no image has any colour.
        deep: Some image has kept more than 8 bits.
        pixels: None if the cache has no room for them.
    """

    digests: np.ndarray
    unreadable: dict[int, str]
    channels: int
    deep: bool
    pixels: PixelFile | None


def survey(
    source: str,
    paths: Sequence[str],
    size: Size,
    resize: Resize,
    deep: bool,
    workers: int | None,
    disk_bytes: float,
) -> Survey:
    """Decode every file once.

    Args:
        source: What lists the files. Each source has one entry for each way of decoding.
    """
    key = f"folder {DECODING} {source} {size} {resize} {deep}"

    def pixel_file(arrays: Arrays) -> PixelFile | None:
        file = PixelFile(store_folder() / str(arrays["name"]), size, PIECE, arrays["pieces"])
        return file if disk_bytes and str(arrays["name"]) and file.is_whole() else None

    def is_complete(arrays: Arrays) -> bool:
        return bool(pixel_file(arrays) or arrays["most_bytes"] > capacity(disk_bytes))

    def decode() -> Arrays:
        arrays: Arrays = {}
        pieces = _pieces(paths, size, resize, deep, workers, arrays)
        name = write_pixels(key_name(key), pieces, len(paths), disk_bytes) if disk_bytes else ""
        deque(pieces, 0)  # the files are checked even if their pixels are not kept
        return arrays | {"name": np.array(name)}

    files = progress(map(Path, paths), f"Checking {len(paths):,} files", len(paths))
    arrays = cached(key, files, decode, is_complete)
    unreadable = dict(zip(arrays["unreadable"].tolist(), arrays["reasons"].tolist(), strict=True))
    _, channels, depth = arrays["pieces"].max(0).tolist()
    return Survey(arrays["digests"], unreadable, channels, depth > 1, pixel_file(arrays))


def _pieces(
    paths: Sequence[str], size: Size, resize: Resize, deep: bool, workers: int | None, found: Arrays
) -> Iterator[np.ndarray]:
    """Yield the pixels of each piece, and at the end put the rest into `found`."""
    chunks = torch.arange(len(paths)).split(PIECE)
    digests, pieces = np.empty((len(paths), 2), np.int64), np.empty((len(chunks), 3), np.int64)
    errors: dict[int, str] = {}
    end = widest = 0
    decoded = decode_files(paths, chunks, (*size, 3), workers, True, deep, resize)
    for index, part in enumerate(progress(decoded, f"Reading {len(paths):,} images", len(chunks))):
        digests[index * PIECE :][:PIECE] = part.digests
        errors |= {index * PIECE + place: text for place, text in enumerate(part.errors) if text}
        red, green, blue = np.moveaxis(part.pixels, 3, 0)
        is_grey = np.array_equal(red, green) and np.array_equal(red, blue)
        pixels = part.pixels[..., :1] if is_grey else part.pixels
        end, widest = end + pixels.nbytes, max(widest, pixels[0].nbytes)
        pieces[index] = end, pixels.shape[3], pixels.itemsize
        yield pixels
    found |= {
        "digests": digests,
        "pieces": pieces,
        "most_bytes": np.array(widest * len(paths)),
        "unreadable": np.array(list(errors), np.int64),
        "reasons": np.array(list(errors.values()), np.str_),
    }
