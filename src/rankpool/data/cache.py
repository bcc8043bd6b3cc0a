"""Decoded data, kept until its files change."""

import hashlib
import itertools
import os
import sys
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import numpy as np
import platformdirs
from filelock import FileLock, Timeout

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


def key_name(key: str) -> str:
    return _digest([key])


def file_identity(path: Path) -> str:
    status = path.stat()
    return f"{path} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def cached(
    key: str,
    files: Iterable[Path],
    decode: Callable[[], Arrays],
    is_complete: Callable[[Arrays], bool] = bool,
) -> Arrays:
    """Return `decode()`, from the cache while `files` are unchanged. Do not modify the result.

    Args:
        key: Tells this data set, its place and its decoding from every other. Each key has one
            entry, so changing the files does not grow the cache.
        is_complete: Whether the files that an entry relies on are still there.
    """
    signature = _digest(itertools.chain([key], map(file_identity, files)))
    if signature not in _latest or not is_complete(_latest[signature]):
        _latest.clear()
        path = cache_folder() / f"{key_name(key)}.npz"
        with _turn(path):
            arrays = _read(path, signature)
            if arrays is None or not is_complete(arrays):
                arrays = decode()
                with suppress(OSError), replacing(path) as file:  # a run can do without the cache
                    np.savez(file, allow_pickle=False, signature=signature, **arrays)
        _latest[signature] = arrays
    return _latest[signature]


@contextmanager
def _turn(path: Path) -> Iterator[None]:
    """Of runs that start together, one decodes. Without a lock each does, which is safe too."""
    lock = FileLock(path.with_suffix(".lock"))
    with ExitStack() as stack:
        with suppress(OSError, NotImplementedError):
            try:
                stack.enter_context(lock.acquire(timeout=5))
            except Timeout:
                print("Waiting for another run that reads the same files", file=sys.stderr)
                stack.enter_context(lock)
        yield


def _read(path: Path, signature: str) -> Arrays | None:
    with suppress(OSError, ValueError, EOFError, zipfile.BadZipFile), np.load(path) as entry:
        if entry["signature"] == signature:
            return {name: entry[name] for name in entry if name != "signature"}
    return None
