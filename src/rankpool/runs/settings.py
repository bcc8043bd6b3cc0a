"""A resolved config as plain data. Nothing here imports torch."""

from collections.abc import Mapping
from typing import Any

# These change how far a run goes, where its files are or what it shows, but not its steps.
FREE_SETTINGS = (
    *("trainer.max_epochs", "trainer.enable_progress_bar", "trainer.logger", "trainer.profiler"),
    *("data.root", "plugins", "wandb."),
)


def flatten(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings under the names of their flags, such as `model.pool`."""
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        if isinstance(value, Mapping):
            flat |= flatten(value, prefix if key == "init_args" else f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat
