"""Decoded pixels in a file of the cache, so that no epoch decodes them again."""

import math
import os
import secrets
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np

from rankpool.data.cache import cache_folder
from rankpool.data.framing import Size
from rankpool.files import replacing

# Of the space that is free or already ours. The rest is left to checkpoints and other programs.
DISK_SHARE = 0.5


def store_folder() -> Path:
    return cache_folder() / "pixels"


def _stored_files() -> list[tuple[float, int, Path]]:
    """When each file was last read, and its size, oldest first. Unfinished ones count too."""
    found = []
    for path in store_folder().iterdir():
        with suppress(FileNotFoundError):  # another run has just removed it
            found.append((path.stat().st_mtime, path.stat().st_size, path))
    return sorted(found)


def capacity(limit: float) -> float:
    """The bytes that all pixel files may take together: none, if the cache cannot be written."""
    with suppress(OSError):
        store_folder().mkdir(parents=True, exist_ok=True)
        if os.access(store_folder(), os.W_OK):
            ours = sum(size for _, size, _ in _stored_files())
            return min(limit, DISK_SHARE * (ours + shutil.disk_usage(store_folder()).free))
    return 0


@dataclass(frozen=True)
class PixelFile:
    """Images one after another, in pieces that each have only the channels and depth they need.

    A file never changes, and its name is never used again. It may vanish at any time.

    Attributes:
        pieces: (P, 3): where each ends in the file, its channels, and the bytes of a value.
    """

    path: Path
    size: Size
    piece_length: int
    pieces: np.ndarray

    def is_whole(self) -> bool:
        with suppress(OSError):
            return bool(self.path.stat().st_size == self.pieces[-1, 0])
        return False

    @contextmanager
    def opened(self) -> Iterator[BinaryIO]:
        with suppress(OSError):  # a read-only cache is still of use
            os.utime(self.path)
        with self.path.open("rb", buffering=0) as file:
            yield file

    def read(self, file: BinaryIO, places: Sequence[int], out: np.ndarray) -> None:
        """Fill `out` (N, H, W, C). A memory map would make every page count as the process's."""
        for index, place in enumerate(places):
            piece, within = divmod(place, self.piece_length)
            _, channels, depth = self.pieces[piece].tolist()
            length = math.prod(self.size) * channels * depth
            file.seek((int(self.pieces[piece - 1, 0]) if piece else 0) + within * length)
            if len(content := file.read(length)) < length:
                raise OSError(f"{self.path} has been cut short")
            values = np.frombuffer(content, np.uint8 if depth == 1 else np.float32)
            out[index] = values.reshape(*self.size, channels)


def write_pixels(prefix: str, pieces: Iterator[np.ndarray], count: int, limit: float) -> str:
    """Write `count` images in the place of earlier files with this prefix, and return the name.

    The files that were read longest ago make room. If there is too little, or the disk refuses,
    the name is empty, nothing is left behind, and the other pieces are not taken.
    """
    name, reserved = f"{prefix}-{secrets.token_hex(8)}", 0
    try:
        for old in store_folder().glob(f"*{prefix}-*"):  # also what a killed run has left
            old.unlink(missing_ok=True)
        room = capacity(limit)
        with replacing(store_folder() / name) as file:
            for pixels in pieces:
                if (expected := file.tell() + count * pixels[0].nbytes) > reserved:
                    _make_room(reserved := expected, room, name)
                    file.truncate(reserved)  # so that other runs count all of it
                file.write(pixels.tobytes())
                count -= len(pixels)
            file.truncate()
    except OSError:
        return ""
    return name


def _make_room(needed: int, room: float, name: str) -> None:
    if needed > room:
        raise OSError("The pixels do not fit")
    others = [(size, path) for _, size, path in _stored_files() if name not in path.name]
    excess = needed + sum(size for size, _ in others) - room
    for size, path in others:
        if excess > 0:
            path.unlink(missing_ok=True)
            excess -= size
