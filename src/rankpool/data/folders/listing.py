"""Finding the image files in a folder, and the class and split of each."""

import os
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from rankpool.data.folders.progress import progress
from rankpool.errors import InputError

SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".avif"),
    # These cannot be decoded, and count as images so that they are reported as such.
    *(".heic", ".heif", ".jxl", ".jp2", ".dng", ".dcm"),
)
_CLUTTER = {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "icon\r"}


@dataclass
class Findings:
    """What is wrong with a folder, and what is left out of it, as lines under headings."""

    problems: dict[str, list[str]] = field(default_factory=dict)
    notes: dict[str, list[str]] = field(default_factory=dict)

    def problem(self, heading: str, line: str) -> None:
        self.problems.setdefault(heading, []).append(line)

    def note(self, heading: str, line: str) -> None:
        self.notes.setdefault(heading, []).append(line)

    def unreadable(self, path: str, reason: object) -> None:
        self.problem("Unreadable", f"{path}: {reason}")


def as_text(sections: dict[str, list[str]]) -> str:
    return "\n".join(
        "\n  ".join([f"{heading} ({len(lines):,}):", *map(printable, lines)])
        for heading, lines in sections.items()
    )


def printable(name: str) -> str:
    """A name with its control characters, and any bytes that are not UTF-8, spelt out."""
    if name.isprintable():
        return name
    return "".join(
        ascii(letter)[1:-1] if unicodedata.category(letter) in ("Cc", "Cs") else letter
        for letter in name
    )


class ImageFile(NamedTuple):
    path: str
    folders: tuple[str, ...]  # the names of those between the root and the file


def find_images(root: Path, findings: Findings) -> list[ImageFile]:
    """The images under `root`, in the order of their names. Links are followed."""
    if not root.is_dir():
        raise InputError(f"{root} is not a folder" if root.exists() else f"{root} does not exist")
    return list(progress(_walk(str(root), (), {root.resolve()}, findings), "Listing images"))


def _walk(
    folder: str, folders: tuple[str, ...], above: set[Path], findings: Findings
) -> Iterator[ImageFile]:
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: (_name(entry), entry.name))
    except OSError as error:
        findings.unreadable(folder, error.strerror)
        return
    for entry in entries:
        name = entry.name.lower()
        if name.startswith(".") or name in _CLUTTER:
            continue
        if entry.is_symlink() and not Path(entry.path).exists():
            findings.unreadable(entry.path, "the link leads nowhere")
        elif entry.is_dir():
            real = Path(entry.path).resolve()
            # A link to a folder above would list these images again, or another class's.
            if any(place.is_relative_to(real) for place in above):
                findings.note("Links to a folder above, not followed", entry.path)
            else:
                yield from _walk(entry.path, (*folders, _name(entry)), above | {real}, findings)
        elif entry.is_file() and name.endswith(IMAGE_SUFFIXES):
            yield ImageFile(entry.path, folders)
        else:
            findings.note("Not images, left out", entry.path)
    if not entries:
        findings.note("Empty folders", folder)


def _name(entry: os.DirEntry[str]) -> str:
    # macOS stores an accent as a character of its own.
    return printable(unicodedata.normalize("NFC", entry.name))


class Example(NamedTuple):
    path: str
    label: str
    split: str
    group: str = ""


def find_examples(root: Path, findings: Findings) -> list[Example]:
    """The images of CLASS/... or SPLIT/CLASS/... folders. Without splits, all are in "train"."""
    files = find_images(root, findings)
    splits = _split_folders(root, files)
    depth = 1 if splits else 0
    examples = []
    for path, folders in files:
        if len(folders) <= depth or (splits and folders[0] not in splits):
            findings.note("Images outside the class folders, left out", path)
        else:
            examples.append(Example(path, folders[depth], splits.get(folders[0], "train")))
    if not examples:
        unreadable = f"\n{as_text(findings.problems)}" if findings.problems else ""
        raise InputError(
            f"{root} has no class folders with images. Arrange them as {root}/CLASS/image.jpg, "
            f"or as {root}/train/CLASS/image.jpg with val and test beside train.{unreadable}"
        )
    return examples


def _split_folders(root: Path, files: list[ImageFile]) -> dict[str, str]:
    """The split that each top folder holds, or nothing if they are classes."""
    tops = {file.folders[0] for file in files if file.folders}
    splits = {name: SPLIT_NAMES[name.lower()] for name in tops if name.lower() in SPLIT_NAMES}
    if others := sorted(tops - set(splits)):
        nested = {file.folders[0] for file in files if len(file.folders) > 1} & set(splits)
        if not nested:  # a class may be called "train"
            return {}
        if len(nested) == 1:
            raise InputError(
                f"In {root}, {nested.pop()!r} could be a split or a class, because it has "
                f"sub-folders and {others[0]!r} is beside it. Put the classes under train/, or "
                "move away the folders that are not splits."
            )
    for split in ("train", "val", "test"):
        if len(names := sorted(name for name in splits if splits[name] == split)) > 1:
            raise InputError(f"{root} has two {split} folders: {' and '.join(names)}")
    return splits
