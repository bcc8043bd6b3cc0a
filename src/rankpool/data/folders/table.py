"""A table of paths and labels, as spreadsheets save it."""

import io
import os
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from rankpool.data.folders.listing import (
    SPLIT_NAMES,
    Example,
    Findings,
    as_text,
    find_images,
    printable,
)
from rankpool.errors import InputError

COLUMNS = ("path", "label", "split", "group")
SEPARATORS = ",;\t|"


def read_examples(table: Path, root: Path, findings: Findings) -> list[Example]:
    """The images that a table names, in the order of their paths, whatever that of its rows."""
    files = _Finder(root)
    rows = list(_rows(table))
    filled = {name for _, row in rows for name in row if row[name]}
    # An empty split means training only where no row says so.
    if not any(SPLIT_NAMES.get(row["split"].lower()) == "train" for _, row in rows):
        filled.discard("split")

    def problem(heading: str, line: str) -> None:
        findings.problem(f"{heading}, in {table.name}", line)

    first: dict[str, tuple[int, Example]] = {}
    contradicted = set()
    for number, row in rows:
        needed = [name for name in COLUMNS if name in {"path", "label", *filled}]
        if empty := [name for name in needed if not row[name]]:
            problem("Empty cells", f"row {number}: no {' and no '.join(empty)}")
        elif printable(row["label"]) != row["label"]:
            problem("Labels with control characters", f"row {number}: {row['label']}")
        elif not (split := SPLIT_NAMES.get(row["split"].lower() or "train")):
            problem("Splits other than train, val and test", f"row {number}: {row['split']}")
        elif not (path := files.find(row["path"])):
            problem(f"Files that are not in {root}", f"row {number}: {row['path']}")
        else:
            example = Example(path, row["label"], split, row["group"].casefold())
            earlier, same = first.setdefault(path, (number, example))
            for name, one, other in zip(COLUMNS, same, example, strict=True):
                if one != other:
                    line = f"rows {earlier} and {number}: {row['path']} is {one!r} and {other!r}"
                    problem(f"Paths with two {name}s", line)
                    contradicted.add(path)

    _refuse_respelt_labels(table, sorted(first.values()))
    if unlisted := [path for path in files.images if path not in first]:
        findings.note(f"Images that {table.name} lacks", f"{len(unlisted):,}, as {unlisted[0]}")
    if not (kept := first.keys() - contradicted):
        raise InputError(
            f"{table} names no image in {root}. For class folders, set --data.labels=null.\n"
            f"{as_text(findings.problems)}".strip()
        )
    return [first[path][1] for path in sorted(kept, key=lambda path: Path(_composed(path)).parts)]


def _rows(table: Path) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row that is not empty, with the number that a spreadsheet shows for it."""
    try:
        lines = table.read_text(encoding="utf-8-sig").split("\n")
    except OSError as error:
        raise InputError(f"Cannot read {table}: {error.strerror}") from None
    except UnicodeError:
        raise InputError(f"{table} is not UTF-8 text. Save it as CSV UTF-8.") from None
    start, separator = _header(table, lines)
    try:
        cells = pd.read_csv(
            io.StringIO("\n".join([""] * start + lines[start:])),
            sep=separator,
            names=range(1 + max(line.count(separator) for line in lines)),
            dtype=str,
            keep_default_na=False,  # a class may be called NA or None
            skip_blank_lines=False,
            skipinitialspace=True,
        ).fillna("")
    except pd.errors.ParserError as error:
        raise InputError(f"{table} may have a quote that is not closed. {error}") from None
    header, *body = cells.iloc[start:].to_numpy().tolist()
    names = [name.strip().lower() for name in header]
    if repeated := [name for name in COLUMNS if names.count(name) > 1]:
        raise InputError(f"{table} has two columns called {repeated[0]}")
    for number, values in enumerate(body, start + 2):
        if "".join(values[lines[start].count(separator) + 1 :]).strip():
            raise InputError(
                f"In {table}, row {number} has more cells than the header. "
                f"Put quotes around text that holds {separator!r}."
            )
        by_name = dict(zip(names, values, strict=True))
        row = {name: _composed(by_name.get(name, "").strip()) for name in COLUMNS}
        if any(row.values()):
            yield number, row


def _header(table: Path, lines: list[str]) -> tuple[int, str]:
    """The place of the header, which a title may precede, and its separator."""
    for start, line in enumerate(lines):
        for separator in SEPARATORS:
            if {"path", "label"} <= {
                re.sub(r'[\s"]', "", c).lower() for c in line.split(separator)
            }:
                return start, separator
    raise InputError(
        f"{table} needs a header with the columns path and label, and it begins with "
        f"{next(filter(None, lines), '')[:200]!r}"
    )


def _refuse_respelt_labels(table: Path, rows: list[tuple[int, Example]]) -> None:
    """Cat and cat, or 1 and 1.0, may be one class or two."""
    spellings: dict[str, tuple[int, str]] = {}
    for number, (_, label, *_) in rows:
        plain = re.sub(r"^(\d+)[.,]0+$", r"\1", " ".join(label.casefold().split()))
        earlier, other = spellings.setdefault(plain, (number, label))
        if other != label:
            raise InputError(
                f"In {table}, row {earlier} has the label {other!r} and row {number} has "
                f"{label!r}. Spell them alike if they are one class, or else rename one."
            )


def _composed(text: str) -> str:
    return unicodedata.normalize("NFC", text)


class _Finder:
    """Finds the file that a path means, though it was written on another system."""

    def __init__(self, root: Path) -> None:
        self.root = root
        # What the table does not name cannot be at fault.
        self.images = [image.path for image in find_images(root, Findings())]
        self._by_folded: dict[str, list[str]] = {}
        for path in self.images:
            self._by_folded.setdefault(self._folded(path), []).append(path)

    @staticmethod
    def _folded(path: str) -> str:
        return _composed(os.path.normpath(path)).casefold()

    def find(self, written: str) -> str | None:
        parts = written.replace("\\", "/").split("/")
        # C:\Users\me\images\1.png and images/1.png both lead through the root.
        name = self._folded(self.root.name)
        starts = [0, *(place + 1 for place, part in enumerate(parts) if part.casefold() == name)]
        for start in starts:
            path = os.path.normpath(self.root / "/".join(parts[start:]))
            alike = self._by_folded.get(self._folded(path), [])
            if len(alike) == 1:
                return alike[0]
            if os.path.isfile(path):  # noqa: PTH113, as Path's raises for a name that is too long
                return path
        return None
