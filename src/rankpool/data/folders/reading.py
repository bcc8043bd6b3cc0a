"""Decoding many image files in worker processes, with bounded memory."""

import hashlib
import itertools
import math
import multiprocessing
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader

from rankpool.data.decode import (
    Shape,
    convert_image,
    decode_and_identify,
    decode_image,
    with_channels,
)
from rankpool.data.folders.listing import Findings, as_text
from rankpool.data.folders.store import PixelFile
from rankpool.data.framing import Resize
from rankpool.data.images import ImageSet, TensorImages, send
from rankpool.errors import InputError

# A file's path, or an image that is already in memory.
Item = str | Image.Image | np.ndarray

# Files that a worker decodes at once: enough to hide the cost of handing them over.
PIECE = 64
MOST_WORKERS = 8


class Decoded(NamedTuple):
    pixels: np.ndarray  # (N, H, W, C), black for an unreadable file
    digests: np.ndarray  # (N, 2), of each file's pixels and of its bytes, if asked for
    errors: list[str]  # why each file is unreadable, or ""


def _decode_piece(
    paths: list[Item], shape: Shape, identify: bool, deep: bool, resize: Resize
) -> Decoded:
    pixels, digests = [np.zeros(shape, np.uint8)] * len(paths), np.zeros((len(paths), 2), np.int64)
    errors = [""] * len(paths)
    for index, path in enumerate(paths):
        try:
            if not isinstance(path, str):
                pixels[index] = convert_image(path, shape, deep, resize)
                continue
            with Path(path).open("rb") as file:
                if identify:
                    pixels[index], of_pixels = decode_and_identify(file, *shape, deep, resize)
                    file.seek(0)
                    of_bytes = hashlib.file_digest(file, "sha256").digest()[:8]
                    digests[index] = of_pixels, int.from_bytes(of_bytes, signed=True)
                else:
                    pixels[index] = decode_image(file, *shape, deep, resize)
        except (OSError, ValueError) as error:
            errors[index] = getattr(error, "strerror", None) or str(error) or "it is damaged"
    return Decoded(np.stack(pixels) if paths else np.empty((0, *shape), np.uint8), digests, errors)


def _worker_count(wanted: int | None, files: int) -> int:
    if multiprocessing.current_process().daemon:  # such a process may start no others
        return 0
    if wanted is None:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        wanted = min(cores or 1, MOST_WORKERS)
    return min(wanted, files // PIECE) if files >= 2 * PIECE else 0


def decode_files(
    paths: Sequence[Item],
    chunks: Sequence[Tensor],
    shape: Shape,
    workers: int | None,
    identify: bool = False,
    deep: bool = False,
    resize: Resize = "stretch",
) -> Iterator[Decoded]:
    """Yield the files of each chunk of indices. Workers keep a few pieces ahead."""
    files: Any = paths
    loader = DataLoader(
        files,
        batch_sampler=(piece.tolist() for chunk in chunks for piece in chunk.split(PIECE)),
        # Arrays come back through a pipe. Tensors would need /dev/shm, often tiny in Docker.
        collate_fn=partial(_decode_piece, shape=shape, identify=identify, deep=deep, resize=resize),
        num_workers=_worker_count(workers, sum(map(len, chunks))),
        generator=torch.Generator(),  # or it would draw from the one that dropout uses
    )
    try:
        pieces = iter(loader)
    except OSError as error:  # which is not the cache's to pass over
        raise InputError(f"Cannot start the processes that decode images: {error}") from error
    for chunk in chunks:
        parts = itertools.islice(pieces, max(1, math.ceil(len(chunk) / PIECE)))
        pixels, digests, errors = zip(*parts, strict=True)
        yield Decoded(np.concatenate(pixels), np.concatenate(digests), [*itertools.chain(*errors)])


@dataclass(eq=False)
class FileImages(ImageSet):
    """Images that are read when they are due: from a pixel file or, without it, from their own.

    Attributes:
        places: Of each image, in the pixel file.
    """

    paths: Any
    labels: Tensor
    places: np.ndarray
    shape: Shape
    resize: Resize
    workers: int | None
    pixel_file: PixelFile | None
    deep: bool = False

    def subset(self, indices: Tensor) -> "FileImages":
        chosen = indices.numpy()
        return replace(
            self, paths=self.paths[chosen], labels=self.labels[indices], places=self.places[chosen]
        )

    def in_memory(self) -> TensorImages:
        pixels = torch.empty(len(self), *self.shape, dtype=self.dtype)
        chunks = torch.arange(len(self)).split(PIECE)
        for chunk, part in zip(chunks, self.read(chunks, pixels.device), strict=True):
            pixels[chunk] = part
        return TensorImages(pixels, self.labels, self.deep)

    def read(self, chunks: Sequence[Tensor], device: torch.device) -> Iterator[Tensor]:
        done = 0
        if stored := self.pixel_file:
            shape = (*stored.size, int(stored.pieces[:, 1].max()))
            # If the file has gone, decoding gives the same pixels.
            with suppress(OSError), stored.opened() as file:
                for chunk in chunks:
                    pixels = np.empty((len(chunk), *shape), np.float32 if self.deep else np.uint8)
                    stored.read(file, self.places[chunk.numpy()].tolist(), pixels)
                    done += 1
                    yield self._sent(pixels, device)
        if rest := chunks[done:]:
            yield from self._decode(rest, device)

    def _sent(self, pixels: np.ndarray, device: torch.device) -> Tensor:
        pixels = pixels.astype(np.float32, copy=False) if self.deep else pixels
        return send(torch.from_numpy(with_channels(pixels, self.shape[2])), device)

    def _decode(self, chunks: Sequence[Tensor], device: torch.device) -> Iterator[Tensor]:
        shape = (*self.shape[:2], 3)  # as for the pixel file, so that grey is rounded alike
        decoded = decode_files(
            self.paths, chunks, shape, self.workers, False, self.deep, self.resize
        )
        for chunk, (pixels, _, errors) in zip(chunks, decoded, strict=True):
            findings = Findings()
            for index, error in zip(chunk.tolist(), errors, strict=True):
                if error:
                    findings.unreadable(self.paths[index], error)
            if findings.problems:
                raise InputError(f"Files changed during the run.\n{as_text(findings.problems)}")
            yield self._sent(pixels, device)
