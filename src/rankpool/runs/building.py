"""From a config to its task and its data, and from a checkpoint to its task."""

import pkgutil
from collections.abc import Collection
from typing import Any

from rankpool.classes import ClassConfig, build
from rankpool.config.settings import Config
from rankpool.data import ImageData
from rankpool.plugins import load_plugins
from rankpool.runs.trust import require_code
from rankpool.seeding import torch_random
from rankpool.signatures import keywords
from rankpool.tasks import Task
from rankpool.tasks.checkpoints import saved_spec


def create_task(config: Config, **changes: Any) -> Task:
    supplied = {"optimizer": config.optimizer, "lr_scheduler": config.lr_scheduler}
    return _create(config, config.model, supplied | {"seed": config.seed_everything} | changes)


def create_data(config: Config) -> Any:
    """Ours is read when a task is built for it. Another DataModule is set up at once."""
    data = _create(config, config.data, {"training_seed": config.seed_everything})
    if not isinstance(data, ImageData):
        with torch_random(
            0
        ):  # a split that is drawn at random stays when the training seed changes
            data.prepare_data()
            data.setup("fit")
    return data


def _create(config: Config, section: ClassConfig, offered: dict[str, Any]) -> Any:
    load_plugins(config.plugins)
    taken = keywords(pkgutil.resolve_name(section["class_path"]))
    with torch_random(config.seed_everything):  # for constructors that draw, or take no seed
        return build(section, **{name: offered[name] for name in offered.keys() & taken})


def restore_task(config: Config, checkpoint: dict[str, Any], keep: Collection[str] = ()) -> Task:
    """The config's task, with the checkpoint's weights and its settings, apart from `keep`.

    Poolings without parameters fit each other's checkpoints, so the weights alone would not do.
    """
    own = create_task(config).hparams
    saved = checkpoint.get("hyper_parameters", {})
    names = saved.keys() & own.keys() - {*keep, "optimizer", "lr_scheduler"}
    changes = {k: saved[k] for k in names if saved[k] != own[k]}
    require_code(changes, given=config.plugins)
    task = create_task(config, **changes)
    task.restore(checkpoint)
    return task


def restore_data(data: Any, checkpoint: dict[str, Any]) -> None:
    """Tell our data which images the checkpoint has learnt from, and how they were prepared."""
    spec = saved_spec(checkpoint) if "rankpool" in checkpoint else None
    if isinstance(data, ImageData) and spec and spec.normalizes:
        data.continued = spec
    state = checkpoint.get(type(data).__qualname__)  # as Lightning stores it
    if state is None and isinstance(data, ImageData):  # another class has served them
        entries = (entry for entry in checkpoint.values() if isinstance(entry, dict))
        state = next((entry for entry in entries if "digests" in entry), {})
    if state is not None:
        data.load_state_dict(state)
