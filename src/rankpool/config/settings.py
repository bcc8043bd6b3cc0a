"""Settings as plain data: a resolved config, and flags. Nothing here imports torch."""

import ast
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from rankpool.config.files import parse_yaml
from rankpool.errors import InputError

# Values under the names of their flags, such as {"model.pool": "avg"}.
Settings = dict[str, Any]

# These change how far a run goes, where its files are or what it shows, but not its steps.
FREE_SETTINGS = (
    *("trainer.max_epochs", "trainer.enable_progress_bar", "trainer.logger", "trainer.profiler"),
    *("data.root", "data.labels", "data.disk_gb", "plugins", "wandb."),
)


@dataclass(frozen=True, kw_only=True)
class Config:
    """All of a run's settings, checked, and with every default written out.

    Args:
        name: By default the first config's name.
        seed_everything: Decides the first weights, the order of the data and its augmentation.
        plugins: Modules or .py files to import first.
        run_dir: The new run's folder. By default runs/<name>/<time>.
        ckpt_path: Continue this checkpoint in a new run folder.
    """

    name: str
    seed_everything: int = 0
    plugins: list[str] = field(default_factory=list)
    trainer: dict[str, Any]
    model: dict[str, Any]
    data: dict[str, Any]
    optimizer: dict[str, Any]
    lr_scheduler: dict[str, Any] | None = None
    finetune: dict[str, Any]
    wandb: dict[str, Any]
    run_dir: str | None = None
    ckpt_path: str | None = None

    def as_saved(self) -> dict[str, Any]:
        """Without what only says where this run goes."""
        return {k: v for k, v in asdict(self).items() if k not in ("run_dir", "ckpt_path")}

    @cached_property
    def flat(self) -> Settings:
        return flatten(self.as_saved())

    @property
    def run_name(self) -> str:
        return f"{self.name}-{self.flat.get('model.pool')}-{self.seed_everything}"


def flatten(settings: Mapping[str, Any], prefix: str = "") -> Settings:
    flat: Settings = {}
    for key, value in settings.items():
        if isinstance(value, Mapping):
            flat |= flatten(value, prefix if key == "init_args" else f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}".replace(".init_args.", ".")] = value
    return flat


def fine_tunes(flat: Settings) -> bool:
    """Whether a run has a fine-tuning phase. Without one, its `finetune` rates have no effect."""
    return flat.get("finetune.start_epoch") is not None or bool(flat.get("finetune.weights_from"))


def as_list(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def read_flags(words: Sequence[str]) -> tuple[Settings, list[str]]:
    """Return the settings of `--KEY=VALUE` and `--KEY VALUE`, and the words that are left.

    Text stays text until the type of its setting is known. `config` and `plugins` are lists.
    """
    settings: Settings = {}
    rest, others = list(words), []
    while rest:
        flag, has_value, text = rest.pop(0).partition("=")
        key = "config" if flag == "-c" else flag.removeprefix("--").replace(".init_args.", ".")
        if not flag.startswith("-"):
            others.append(flag + has_value + text)
        elif key == "plugins":
            settings[key] = [text] if has_value else []
            while rest and not rest[0].startswith("-"):
                settings[key].append(rest.pop(0))
        elif not has_value and (not rest or rest[0].startswith("--")):
            raise InputError(f"{flag} needs a value, as in {flag}=VALUE.")
        else:
            text = text if has_value else rest.pop(0)
            _set(settings, key, _value(text, flag))
    return settings, others


def _value(text: str, flag: str) -> Any:
    if not text.startswith(("[", "{")) and text not in ("null", "None"):
        return text
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return ast.literal_eval(text)  # W&B's agent writes values as Python does
    return parse_yaml(text, flag)


def _set(settings: Settings, key: str, value: Any) -> None:
    added = next((name for name in settings if key.startswith(f"{name[:-1]}.") and "+" in name), "")
    if key == "config" or key.endswith("+"):
        settings[key] = settings.get(key, []) + as_list(value)
    elif added:  # --trainer.callbacks+=Timer --trainer.callbacks.duration=...
        last = settings[added].pop()
        last = last if isinstance(last, dict) else {"class_path": last}
        settings[added].append(last | {key[len(added) :]: value})
    else:
        settings.pop(key, None)  # later flags win, so its place matters
        settings[key] = value


def as_flags(settings: Mapping[str, Any]) -> list[str]:
    """The words that `read_flags` reads as these settings, for people to see and to repeat."""
    flags = []
    for key, value in settings.items():
        if key == "plugins":
            flags += ["--plugins", *map(str, as_list(value))]
        else:
            flags += [
                f"--{key}={value_text(v)}" for v in (as_list(value) if key == "config" else [value])
            ]
    return flags


def value_text(value: Any) -> str:
    plain = as_plain(value)
    return plain if isinstance(plain, str) else json.dumps(plain, ensure_ascii=False)


def as_plain(value: Any) -> Any:
    """What JSON can hold. Classes and functions become their names; other objects are refused."""

    def convert(item: Any) -> Any:
        if hasattr(item, "__qualname__"):
            return f"{item.__module__}.{item.__qualname__}"
        if isinstance(item, Path | range) or hasattr(item, "tolist"):
            return (
                str(item) if isinstance(item, Path) else getattr(item, "tolist", lambda: [*item])()
            )
        raise InputError(
            f"A run's settings are written down, and a {type(item).__name__} object cannot be. "
            'Give its class, or {"class_path": its class, and its arguments}.'
        )

    return json.loads(json.dumps(value, default=convert))
