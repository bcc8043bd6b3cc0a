"""Telling a mistake in the settings, which gets a sentence, from one in code, which a traceback."""

import sysconfig
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_PACKAGE = str(Path(__file__).parent)


class InputError(ValueError):
    """A setting, name or file that the user can correct."""


class DivergedError(RuntimeError):
    """Training reached a loss that is not finite."""


def owner(file: str) -> str:
    """Whose code a file is: "library", "rankpool" or "user"."""
    if file.startswith(_PACKAGE):
        return "rankpool"
    is_standard = file.startswith((sysconfig.get_path("stdlib"), "<frozen"))
    return "library" if is_standard or "-packages" in file else "user"


def passed_through(error: BaseException, skip: int = 0) -> set[str]:
    """The owners of the code that an error came through."""
    return {owner(frame.filename) for frame in traceback.extract_tb(error.__traceback__)[skip:]}


@contextmanager
def blaming_settings(what: str, *innocent: str) -> Iterator[None]:
    """Make a sentence of an error in the call inside, if only libraries ran on the way to it.

    Args:
        innocent: Others whose code may have run.
    """
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:
        if passed_through(error, skip=2) - {"library", *innocent}:  # from below the call
            raise
        reason = " ".join(str(error).split()) or type(error).__name__
        raise InputError(f"{what}: {reason}") from error
