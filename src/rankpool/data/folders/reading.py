"""Decoding many image files in worker processes, with bounded memory."""

import hashlib
import itertools
import math
import multiprocessing
import os
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from rankpool.data.decode import decode_and_identify, decode_image
from rankpool.data.folders.listing import Findings, as_text
from rankpool.data.images import ImageSet, send
from rankpool.errors import InputError

Shape = tuple[int, int, int]

# Files that a worker decodes at once: enough to hide the cost of handing them over.
PIECE = 64
MOST_WORKERS = 8


class Decoded(NamedTuple):
    pixels: np.ndarray  # (N, H, W, C), black for an unreadable file
    digests: np.ndarray  # (N, 2), of each file's pixels and of its bytes, if asked for
    errors: list[str]  # why each file is unreadable, or ""


def _decode_piece(paths: list[str], shape: Shape, identify: bool, deep: bool) -> Decoded:
    pixels, digests = [np.zeros(shape, np.uint8)] * len(paths), np.zeros((len(paths), 2), np.int64)
    errors = [""] * len(paths)
    for index, path in enumerate(paths):
        try:
            with Path(path).open("rb") as file:
                if identify:
                    pixels[index], of_pixels = decode_and_identify(file, *shape, deep)
                    file.seek(0)
                    of_bytes = hashlib.file_digest(file, "sha256").digest()[:8]
                    digests[index] = of_pixels, int.from_bytes(of_bytes, signed=True)
                else:
                    pixels[index] = decode_image(file, *shape, deep)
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
    paths: Sequence[str],
    chunks: Sequence[Tensor],
    shape: Shape,
    workers: int | None,
    identify: bool = False,
    deep: bool = False,
) -> Iterator[Decoded]:
    """Yield the files of each chunk of indices. Workers keep a few pieces ahead."""
    files: Any = paths
    pieces = iter(
        DataLoader(
            files,
            batch_sampler=(piece.tolist() for chunk in chunks for piece in chunk.split(PIECE)),
            # Arrays come back through a pipe. Tensors would need /dev/shm, often tiny in Docker.
            collate_fn=partial(_decode_piece, shape=shape, identify=identify, deep=deep),
            num_workers=_worker_count(workers, sum(map(len, chunks))),
            generator=torch.Generator(),  # or it would draw from the one that dropout uses
        )
    )
    for chunk in chunks:
        parts = itertools.islice(pieces, max(1, math.ceil(len(chunk) / PIECE)))
        pixels, digests, errors = zip(*parts, strict=True)
        yield Decoded(np.concatenate(pixels), np.concatenate(digests), [*itertools.chain(*errors)])


class FileImages(ImageSet):
    """Images that are decoded from their files whenever they are read."""

    def __init__(
        self,
        paths: Sequence[str],
        labels: Tensor,
        shape: Shape,
        workers: int | None = None,
        deep: bool = False,
    ) -> None:
        self.paths, self.labels, self.shape, self.workers = paths, labels, shape, workers
        self.deep = deep

    def subset(self, indices: Tensor) -> "FileImages":
        paths = [self.paths[index] for index in indices.tolist()]
        return FileImages(paths, self.labels[indices], self.shape, self.workers, self.deep)

    def read(self, chunks: Sequence[Tensor], device: torch.device) -> Iterator[Tensor]:
        decoded = decode_files(self.paths, chunks, self.shape, self.workers, deep=self.deep)
        for chunk, (pixels, _, errors) in zip(chunks, decoded, strict=True):
            findings = Findings()
            for index, error in zip(chunk.tolist(), errors, strict=True):
                if error:
                    findings.unreadable(self.paths[index], error)
            if findings.problems:
                raise InputError(f"Files changed during the run.\n{as_text(findings.problems)}")
            yield send(torch.from_numpy(pixels), device).to(self.dtype)
