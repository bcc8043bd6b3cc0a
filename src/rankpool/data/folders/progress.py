"""Progress through a folder's files, on a terminal and in a job's log."""

import sys
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

import rich.progress
from rich.console import Console

Item = TypeVar("Item")

SECONDS_BETWEEN_LINES = 15


def progress(items: Iterable[Item], doing: str, total: int | None = None) -> Iterator[Item]:
    """Show a bar or, if the work is long and there is no terminal, a line now and then."""
    console = Console(stderr=True)
    if console.is_terminal:
        yield from rich.progress.track(items, doing, total, console=console, transient=True)
        return
    due = time.monotonic() + SECONDS_BETWEEN_LINES
    for done, item in enumerate(items, 1):
        yield item
        if time.monotonic() >= due:
            share = f"{done / total:.0%}" if total else f"{done:,}"
            print(f"{doing}: {share}", file=sys.stderr, flush=True)
            due = time.monotonic() + SECONDS_BETWEEN_LINES
