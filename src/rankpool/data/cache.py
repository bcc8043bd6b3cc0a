"""Decoded data, kept until its files change."""

import hashlib
import os
import zipfile
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np
import platformdirs

from rankpool.files import replacing

Arrays = dict[str, np.ndarray]

# The latest data set stays in memory, so that a process that does many runs reads it once.
_latest: dict[str, Arrays] = {}


def cache_folder() -> Path:
    return Path(os.environ.get("RANKPOOL_CACHE") or platformdirs.user_cache_dir("rankpool"))


def _digest(lines: Iterable[str]) -> str:
    digest = hashlib.sha256()
    for line in lines:
        digest.update(os.fsencode(line + "\n"))
    return digest.hexdigest()[:32]


def file_identity(path: Path) -> str:
    status = path.stat()
    return f"{path} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def cached(key: str, files: Iterable[Path], decode: Callable[[], Arrays]) -> Arrays:
    """Return `decode()`, from the cache while `files` are unchanged. Do not modify the result.

    Args:
        key: Tells this data set, its place and its decoding from every other. Each key has one
            entry, so changing the files does not grow the cache.
    """
    signature = _digest([key, *map(file_identity, files)])
    if signature not in _latest:
        _latest.clear()
        path = cache_folder() / f"{_digest([key])}.npz"
        arrays = _read(path, signature)
        if arrays is None:
            arrays = decode()
            with suppress(OSError), replacing(path) as file:  # a run can do without the cache
                np.savez(file, allow_pickle=False, signature=signature, **arrays)
        _latest[signature] = arrays
    return _latest[signature]


def _read(path: Path, signature: str) -> Arrays | None:
    with suppress(OSError, ValueError, EOFError, zipfile.BadZipFile), np.load(path) as entry:
        if entry["signature"] == signature:
            return {name: entry[name] for name in entry if name != "signature"}
    return None
