"""The config files that come with the package."""

from pathlib import Path

from rankpool.errors import InputError

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel holds them inside the package; a checkout keeps them at its top.
CONFIGS = (
    _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parents[1] / "configs"
)


def shipped_names(kind: str = "experiment") -> list[str]:
    return sorted(path.stem for path in (CONFIGS / kind).glob("*.yaml"))


def find_config(name: str, kind: str = "experiment") -> Path:
    """Return the file at this path, or the shipped config of this name."""
    path = Path(name).expanduser()
    if path.is_file():
        return path
    if name not in shipped_names(kind):
        raise InputError(
            f"{name!r} is neither a file nor a shipped {kind}. "
            f"Choose from: {', '.join(shipped_names(kind))}."
        )
    return CONFIGS / kind / f"{name}.yaml"
