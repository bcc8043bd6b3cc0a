"""Configs that were written out whole, and the defaults that those of format 1 were made with."""

from pathlib import Path
from typing import Any

from rankpool.checks import check_count, check_format
from rankpool.config.files import as_yaml, read_yaml
from rankpool.config.settings import Settings, fine_tunes, flatten
from rankpool.network_names import is_external

CONFIG_FORMAT = 2
_START, _RATE = "model.pool_options.init", "model.pool_lr"


def config_text(settings: dict[str, Any]) -> str:
    return as_yaml({"format": CONFIG_FORMAT} | settings)


def read_config(path: Path) -> dict[str, Any]:
    """A file's settings, with the meaning that they had when they were written out."""
    settings = read_yaml(path)
    if start := former_defaults(settings).get(_START):
        model = settings["model"].get("init_args", settings["model"])
        model["pool_options"] = (model.get("pool_options") or {}) | {"init": start}
    version = check_count(f"The format of {path}", settings.pop("format", 1))
    check_format(path, version, CONFIG_FORMAT)
    return settings


def former_defaults(settings: dict[str, Any]) -> Settings:
    """Those that a config of format 1 relies on, and that have changed since."""
    flat = flatten(settings)
    # Runs refuse `barebones`, so a file that names it is not one that someone typed.
    if "format" in settings or "trainer.barebones" not in flat:
        return {}
    former: Settings = {_RATE: None} if flat.get(_RATE, "absent") is None else {}
    is_swapped = is_external(str(flat.get("model.network")))
    if flat.get("model.pool") == "awp" and not (fine_tunes(flat) or is_swapped or flat.get(_START)):
        former[_START] = "gaussian"
    return former
