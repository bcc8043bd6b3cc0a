"""Getting a data set's files: verified downloads, archives, and reporting damage."""

import hashlib
import http.client
import shutil
import tempfile
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import rich.progress
from rich.console import Console

from rankpool.errors import InputError
from rankpool.files import replacing

TIMEOUT_SECONDS = 30


def download(url: str, path: Path, md5: str) -> None:
    """Fetch a file unless it is there. It gets its name only once its checksum is right."""
    if path.exists():
        return
    try:
        with (
            urllib.request.urlopen(url, timeout=TIMEOUT_SECONDS) as response,
            replacing(path) as file,
            rich.progress.Progress(console=Console(stderr=True)) as progress,
        ):
            bar = progress.add_task(f"Downloading {path.name}", total=response.length)
            digest = hashlib.md5(usedforsecurity=False)
            while block := response.read(2**16):
                file.write(block)
                digest.update(block)
                progress.advance(bar, len(block))
            if digest.hexdigest() != md5:
                raise ValueError(f"its MD5 checksum is {digest.hexdigest()}, not {md5}")
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise InputError(
            f"Could not download {url}: {error}. Fetch it another way and put it in "
            f"{path.parent.resolve()}, or point --data.root at a copy of the data set."
        ) from error


def extract(archive: Path, folder: Path) -> None:
    """Unpack an archive whose top-level folder has the name of `folder`, all or nothing."""
    with tempfile.TemporaryDirectory(prefix=".unpacking-", dir=folder.parent) as scratch:
        options = {} if archive.suffix == ".zip" else {"filter": "data"}
        with reading(archive):
            shutil.unpack_archive(archive, scratch, **options)  # type: ignore[arg-type]
        try:
            Path(scratch, folder.name).rename(folder)
        except OSError:
            if not folder.is_dir():  # otherwise another process was first
                raise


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
