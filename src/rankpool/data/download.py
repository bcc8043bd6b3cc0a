"""Getting a data set's files: verified downloads, archives, and reporting damage."""

import functools
import gzip
import hashlib
import http.client
import shutil
import tarfile
import tempfile
import time
import urllib.error
import urllib.request
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import rich.progress
from filelock import FileLock
from rich.console import Console

from rankpool.data.cache import file_identity
from rankpool.errors import InputError
from rankpool.files import replacing

TIMEOUT_SECONDS = 30
RETRY_PAUSES = (0.5, 2.0, 5.0)


def download(url: str, path: Path, md5: str) -> None:
    """Fetch an archive unless it is there whole. It gets its name only if its checksum is right."""
    if _is_whole(path, md5):
        return
    try:
        with one_process(path):
            if not _is_whole(path, md5):
                _fetch_patiently(url, path, md5)
    except (OSError, ValueError, http.client.HTTPException) as error:
        damage = f"Cannot read {path}: it is truncated or damaged. " if path.exists() else ""
        raise InputError(
            f"{damage}Could not download {url}: {error}. Fetch it another way and put it in "
            f"{path.parent.resolve()}, or point --data.root at a copy of the data set."
        ) from error


@contextmanager
def one_process(path: Path) -> Iterator[None]:
    """Make the other ranks and runs that need `path` wait for the first."""
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = path.with_name(f".{path.name}.lock")
    try:
        with FileLock(lock):
            yield
    finally:
        with suppress(OSError):  # at worst two then try, and each writes all or nothing
            lock.unlink()


def _is_whole(path: Path, md5: str) -> bool:
    """A repacked copy lacks the official checksum, so it is held to those inside it."""
    try:
        _check_archive(path, md5, file_identity(path))
    except (OSError, EOFError, zlib.error, zipfile.BadZipFile):
        return False
    return True


@functools.cache  # by `identity`, so that a study's runs do not each read the file
def _check_archive(path: Path, md5: str, identity: str) -> None:
    with path.open("rb") as file:
        if hashlib.file_digest(file, _md5).hexdigest() == md5:
            return
    if path.suffix == ".zip":
        with zipfile.ZipFile(path) as archive:
            if damaged := archive.testzip():
                raise zipfile.BadZipFile(damaged)
        return
    with gzip.open(path) as content:
        if not sum(map(len, iter(lambda: content.read(2**20), b""))):
            raise EOFError


def _md5() -> "hashlib._Hash":
    return hashlib.md5(usedforsecurity=False)


def _fetch_patiently(url: str, path: Path, md5: str) -> None:
    for pause in RETRY_PAUSES:
        try:
            return _fetch(url, path, md5)
        except (OSError, ValueError, http.client.HTTPException) as error:
            code = error.code if isinstance(error, urllib.error.HTTPError) else 500
            if code < 500 and code not in (408, 429):  # asking again would not change these
                raise
        time.sleep(pause)
    return _fetch(url, path, md5)


def _fetch(url: str, path: Path, md5: str) -> None:
    with (
        urllib.request.urlopen(url, timeout=TIMEOUT_SECONDS) as response,
        replacing(path) as file,
        rich.progress.Progress(console=Console(stderr=True)) as progress,
    ):
        bar = progress.add_task(f"Downloading {path.name}", total=response.length)
        digest = _md5()
        while block := response.read(2**16):
            file.write(block)
            digest.update(block)
            progress.advance(bar, len(block))
        if digest.hexdigest() != md5:
            raise ValueError(f"its MD5 checksum is {digest.hexdigest()}, not {md5}")


def extract(archive: Path, folder: Path) -> None:
    """Unpack an archive whose top-level folder has the name of `folder`, all or nothing."""
    with one_process(folder):
        if folder.is_dir():  # another process was first
            return
        with tempfile.TemporaryDirectory(prefix=".unpacking-", dir=folder.parent) as scratch:
            with reading(archive):
                unpack = shutil.unpack_archive if archive.suffix == ".zip" else _unpack_tar
                unpack(archive, Path(scratch))
                if not Path(scratch, folder.name).is_dir():
                    raise ValueError(f"it has no folder {folder.name}")
            Path(scratch, folder.name).rename(folder)


def _unpack_tar(archive: Path, folder: Path) -> None:
    """Write plain files alone, and only inside `folder`. Python 3.11.2 has no filter for that."""
    with tarfile.open(archive) as members:
        for member in (member for member in members if not member.isdir()):
            path = (folder / member.name).resolve()
            content = members.extractfile(member) if member.isfile() else None
            if content is None or not path.is_relative_to(folder.resolve()):
                raise ValueError(f"{member.name} is not a plain file inside the archive's folder")
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("wb") as file:
                shutil.copyfileobj(content, file)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Report any failure to decode a data file with its path and the remedy."""
    try:
        yield
    except Exception as error:  # gzip, tar, zip, pickle and Pillow each have their own types
        raise InputError(
            f"Cannot read {path}: {error}. The file is missing, truncated or damaged: "
            "replace it, or delete the data set's files to download them again."
        ) from error
