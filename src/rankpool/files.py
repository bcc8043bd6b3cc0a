"""Writes that a kill or a full disk cannot leave half done."""

import csv
import io
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Yield a file that takes the place of `path` once all of it is on the disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        error.filename = error.filename or str(path)  # a full disk names no file by itself
        raise
    finally:
        partial.unlink(missing_ok=True)


def write_bytes(path: Path, content: bytes | memoryview) -> None:
    with replacing(path) as file:
        file.write(content)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode())


def write_json(path: Path, value: object) -> None:
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False) + "\n")


def as_cell(value: object) -> object:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    if isinstance(value, str) and value.lstrip(" ").startswith(("=", "+", "-", "@", "\t", "\r")):
        return f"'{value}"
    return value


def write_table(path: Path, rows: Iterable[Iterable[object]], append: bool = False) -> None:
    """Write rows, the header first, as a CSV file that is safe to open in a spreadsheet."""
    text = io.StringIO()
    csv.writer(text).writerows(map(as_cell, row) for row in rows)
    with path.open("ab") if append else replacing(path) as file:
        file.write(text.getvalue().encode())


def write_frame(path: Path, frame: Any, append: bool = False) -> None:
    """Write a DataFrame, with an empty cell for each value that it lacks."""
    rows = frame.astype(object).where(frame.notna(), None).to_numpy().tolist()
    write_table(path, rows if append else [frame.columns, *rows], append)
