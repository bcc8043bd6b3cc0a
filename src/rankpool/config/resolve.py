"""The one way from config files and settings to a `Config`."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningDataModule, Trainer
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from rankpool.callbacks import PretrainThenFinetune
from rankpool.checks import check_number, did_you_mean
from rankpool.classes import is_class_config
from rankpool.config.files import find_config
from rankpool.config.layers import Tree, as_parts, joined, needed_code, read_layers
from rankpool.config.schema import (
    find_class,
    resolve_arguments,
    resolve_class,
    resolve_value,
    settings_of,
)
from rankpool.config.settings import Config, Settings, as_list, as_plain, fine_tunes, flatten
from rankpool.data import ImageData
from rankpool.data.folders.listing import IMAGE_SUFFIXES
from rankpool.errors import InputError
from rankpool.networks import list_networks
from rankpool.plugins import load_plugins
from rankpool.pooling import accepts_option, list_pools
from rankpool.signatures import keywords
from rankpool.tasks.base import DEFAULT_POOL, Task
from rankpool.tasks.optimizers import DEFAULT_OPTIMIZER


@dataclass
class Tracking:
    """Where the run appears in W&B. `--trainer.logger=false` turns W&B off.

    Args:
        project: By default `WANDB_PROJECT`, or else "rankpool".
        entity: The user or team.
        group: Runs with one group are shown together.
        name: By default the experiment, the pooling and the seed.
        tags: Labels to filter by.
    """

    project: str | None = None
    entity: str | None = None
    group: str | None = None
    name: str | None = None
    tags: list[str] | None = None


# The sections that are the arguments of one class, and those that choose among subclasses.
FIXED = {"trainer": Trainer, "finetune": PretrainThenFinetune, "wandb": Tracking}
BASES = {
    "model": Task,
    "data": LightningDataModule,
    "optimizer": Optimizer,
    "lr_scheduler": LRScheduler,
}
DEFAULTS: Tree = {
    "trainer": {
        "devices": 1,  # every device adds a batch to each step, so using more is a choice
        "max_epochs": 20,
        "num_sanity_val_steps": 0,
        "enable_model_summary": False,
    },
    "model": {"class_path": "rankpool.tasks.Classifier"},
    "data": {"class_path": "rankpool.data.Digits"},
    "optimizer": {"class_path": DEFAULT_OPTIMIZER},
}


def resolve(
    configs: Any = None, *settings: Mapping[str, Any], defaults: Settings | None = None
) -> Config:
    """Lay config files, then settings, over the defaults. Their plugins are imported.

    Args:
        configs: A file or a shipped experiment, or several. By default `digits`.
        defaults: Settings that lie beneath the files too.
    """
    config = _checked(merge(configs, *settings, defaults=defaults))
    _refuse_ignored([flatten(as_plain(dict(layer))) for layer in settings], config)
    return config


def merge(configs: Any, *settings: Mapping[str, Any], defaults: Settings | None = None) -> Tree:
    paths = [find_config(name) for name in as_list(configs) or ["digits"]]
    layers: list[Any] = [layer for path in paths for layer in read_layers(path)]
    layers += [(None, as_parts(as_plain(dict(layer)))) for layer in settings]
    load_plugins(plugins := needed_code(layers))
    tree = joined(as_parts(defaults or {}), DEFAULTS | {"name": paths[0].stem})
    for _, parts in layers:
        tree = joined(parts, _left_behind(tree, joined(parts)))
    return tree | {"plugins": plugins}


def chosen_classes(tree: Tree) -> dict[str, type]:
    """The class whose arguments each section holds."""
    named = {key: tree[key]["class_path"] for key in BASES if is_class_config(tree.get(key))}
    return {key: find_class(key, name, BASES[key]) for key, name in named.items()} | FIXED


def _left_behind(tree: Tree, layer: Tree) -> Tree:
    """Drop what only the class, network or pooling that `layer` replaces would take.

    A mistyped setting stays, to be refused.
    """
    tree = {key: dict(value) if isinstance(value, dict) else value for key, value in tree.items()}
    for key, base in BASES.items():
        old, new = tree.get(key), layer.get(key)
        if isinstance(old, dict) and isinstance(new, dict) and "class_path" in old.keys() & new:
            before, after = (keywords(find_class(key, c["class_path"], base)) for c in (old, new))
            tree[key] = {k: v for k, v in old.items() if k in after or k not in before}
    old, new = tree["model"], layer.get("model")
    if isinstance(old, dict) and isinstance(new, dict):
        # A registered network's options are its own, whereas `pretrained` suits many models.
        if old.get("network") in list_networks() and new.get("network") not in (
            None,
            old["network"],
        ):
            old.pop("network_options", None)
        if "pool" in new and isinstance(options := old.get("pool_options"), dict):
            pools = old.get("pool") or DEFAULT_POOL, new["pool"]
            takes = {
                k: [p in list_pools() and accepts_option(p, k) for p in pools] for k in options
            }
            old["pool_options"] = {
                k: options[k] for k in options if takes[k] != [True, False]
            } or None
    return tree


def _checked(tree: Tree) -> Config:
    top = keywords(Config)
    for key in tree.keys() - top.keys():
        owners = [s for s, kind in chosen_classes(tree).items() if key in settings_of(s, kind)]
        inner = [f"{section}.{key}" for section in owners]
        hint = f" Did you mean {' or '.join(inner)}?" if inner else did_you_mean(key, top)
        raise InputError(f"Unknown setting {key}.{hint or ' `rankpool fit --help` lists them.'}")
    if isinstance(loose := tree.get("lr_scheduler"), dict) and loose and "class_path" not in loose:
        raise InputError(
            f"lr_scheduler.{next(iter(loose))} needs a scheduler first: --lr_scheduler=StepLR."
        )
    values: Any = {
        key: resolve_arguments(key, kind, tree.get(key, {})) for key, kind in FIXED.items()
    }
    values |= {k: resolve_class(k, tree[k], base) for k, base in BASES.items() if tree.get(k)}
    values |= {
        k: resolve_value(k, tree[k], top[k].hint) for k in tree.keys() - FIXED.keys() - BASES.keys()
    }
    check_number("The seed", values.get("seed_everything", 0), 0, 2**32 - 1)

    model, data = values["model"]["init_args"], values["data"]["init_args"]
    if "pool" in model:
        model["pool"] = model["pool"] or DEFAULT_POOL
    is_pretrained = (model.get("network_options") or {}).get("pretrained")
    if model.get("backbone_lr") == "auto" and not is_pretrained:
        model["backbone_lr"] = None  # which it means here, so such runs can be compared and mixed
    if issubclass(find_class("data", values["data"]["class_path"], BASES["data"]), ImageData):
        values["trainer"]["use_distributed_sampler"] = False  # ours divide the data themselves
    # So that the saved config works from any folder.
    for section, key in [
        *((data, key) for key in ("root", "labels")),
        *((values["finetune"], k) for k in ("weights_from", "pool_weights_from")),
    ]:
        if isinstance(section.get(key), str) and section[key] and "://" not in section[key]:
            section[key] = str(Path(section[key]).expanduser().absolute())
    return Config(**values)


def _refuse_ignored(given: list[Settings], config: Config) -> None:
    """What was just asked for must have an effect, whereas a file may hold settings in reserve."""
    for layer in () if fine_tunes(config.flat) else reversed(given):
        for key in filter(layer.get, ("finetune.lr", "finetune.pool_lr")):
            raise InputError(f"{key} needs a finetune.start_epoch; 0 is the first epoch.")
        if "finetune.start_epoch" in layer:
            break
    if any("data.root" in layer for layer in given) and config.data["class_path"].endswith(
        ".Digits"
    ):
        root = Path(config.flat["data.root"])
        if root.suffix.lower() == ".npz":
            raise InputError(
                f"To train on {root} and not the built-in digits, use --config arrays."
            )
        files = (path for pattern in ("*/*", "*/*/*") for path in root.glob(pattern))
        if any(path.suffix.lower() in IMAGE_SUFFIXES for path in files):
            raise InputError(
                f"{root} holds images, but this experiment uses the built-in digits. "
                "To train on a folder, use --config folder."
            )
