"""One pass over a folder's files, kept until they change."""

import statistics
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import rich.progress
import torch
from rich.console import Console

from rankpool.data.cache import Arrays, cached
from rankpool.data.decode import upright_size
from rankpool.data.folders.reading import PIECE, decode_files

# Raise this when decoding changes, so that old cache entries are not used.
DECODING = 2
# The default size: small enough to train on a CPU, large enough for four halvings.
LONGEST_SIDE, SHORTEST_SIDE = 64, 16
SIZE_SAMPLE = 128


def default_size(paths: Sequence[str]) -> tuple[int, int]:
    """The images' median height and width, scaled down in proportion if they are large."""
    sizes = []
    for path in paths[:: max(1, len(paths) // SIZE_SAMPLE)]:
        with suppress(ValueError):  # `survey` reports it
            sizes.append(upright_size(path))
    sides = [statistics.median_low(side) for side in zip(*sizes or [(1, 1)], strict=True)]
    scale = min(1.0, LONGEST_SIDE / max(sides))
    height, width = (max(SHORTEST_SIDE, round(side * scale)) for side in sides)
    return height, width


def survey(
    root: Path,
    paths: Sequence[str],
    size: tuple[int, int],
    room: float,
    workers: int | None,
    deep: bool,
) -> Arrays:
    """Decode every file once.

    Returns:
        `digests` (N, 2); `unreadable` and `reasons`, for the files that failed; `channels`, which
        is 1 if no image has any colour; `deep`, if any kept more than 8 bits; and, if they fit in
        `room` bytes, `pixels` (N, H, W, channels).
    """
    value_bytes = room / (len(paths) * size[0] * size[1] * 3)
    kept = [kind for kind in ("uint8", "float32") if np.dtype(kind).itemsize <= value_bytes]
    key = f"folder {DECODING} {root} {size} {kept} {deep}"
    return cached(key, map(Path, paths), lambda: _survey(paths, size, kept, workers, deep))


def _survey(
    paths: Sequence[str], size: tuple[int, int], kept: list[str], workers: int | None, deep: bool
) -> Arrays:
    pixels = np.zeros((len(paths) if kept else 0, *size, 3), np.uint8)
    digests, errors, colour = np.empty((len(paths), 2), np.int64), [], False
    chunks, console = torch.arange(len(paths)).split(PIECE), Console(stderr=True)
    decoded = rich.progress.track(
        decode_files(paths, chunks, (*size, 3), workers, identify=True, deep=deep),
        f"Reading {len(paths):,} images",
        total=len(chunks),
        console=console,
        transient=True,
        disable=not console.is_terminal,
    )
    for index, part in enumerate(decoded):
        place = slice(index * PIECE, (index + 1) * PIECE)
        digests[place] = part.digests
        errors += part.errors
        colour = colour or bool((part.pixels != part.pixels[..., :1]).any())
        if part.pixels.itemsize > pixels.itemsize:
            kind = part.pixels.dtype
            pixels = (pixels if kind.name in kept else pixels[:0]).astype(kind)
        if len(pixels):
            pixels[place] = part.pixels
    arrays = {
        "digests": digests,
        "unreadable": np.flatnonzero(list(map(bool, errors))),
        "reasons": np.array([error for error in errors if error], dtype=str),
        "channels": np.array(3 if colour else 1),
        "deep": np.array(pixels.dtype != np.uint8),
    }
    return arrays | (
        {"pixels": pixels if colour else pixels[..., :1].copy()} if len(pixels) else {}
    )
