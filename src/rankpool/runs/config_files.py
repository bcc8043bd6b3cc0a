"""Config files and flags as people type them."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rankpool.errors import InputError
from rankpool.networks import list_networks
from rankpool.networks.external import own_module
from rankpool.pooling import accepts_option, list_pools, load_plugins
from rankpool.runs.shipped import find_config
from rankpool.runs.yaml_files import as_yaml, read_yaml

# Given as the first config. As the parser's defaults, they would hand their own default arguments
# to any class that replaces them: Adam's weight decay of 0 to AdamW, for one.
DEFAULT_CLASSES = {
    "model": "rankpool.tasks.Classifier",
    "data": "rankpool.data.Digits",
    "optimizer": "torch.optim.Adam",
}
_CLASS_KEYS = ("class_path", "init_args", "dict_kwargs")
_SECTIONS = ("model", "data", "trainer", "optimizer", "finetune", "wandb")
# jsonargparse would let a later file replace each of these whole.
_OPTIONS = ("network_options", "pool_options", "global_pool_options")
# Flags that decide which of the files' options still apply.
_CHOICES = ("network", "pool")
_DEFAULT_POOL = "awp"


def read_config(path: Path) -> dict[str, Any]:
    """An experiment's file, with every class's arguments under `init_args`."""
    config: dict[str, Any] = {}
    for key, value in read_yaml(path).items():
        section, *inner = str(key).split(".")
        for name in reversed(inner):
            value = {name: value}
        if section in _SECTIONS and isinstance(value, str) and value.endswith((".yaml", ".yml")):
            value = read_yaml(path.parent / Path(value).expanduser())
        if value is None and section in _SECTIONS:  # all its lines are commented out
            continue
        if section in ("trainer", "finetune", "wandb") and not isinstance(value, dict):
            raise InputError(f"{path}: {section} must hold settings, not {value!r}")
        config[section] = _merged(config.get(section), value)
    for section in config.keys() & {"model", "data", "optimizer", "lr_scheduler"}:
        config[section] = _as_class(config[section])
    for key, value in config.get("trainer", {}).items():
        config["trainer"][key] = _with_classes(value)
    return config


def _merged(earlier: Any, later: Any) -> Any:
    if not (isinstance(earlier, dict) and isinstance(later, dict)):
        return later
    return earlier | {key: _merged(earlier.get(key), value) for key, value in later.items()}


def _as_class(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    if value.get("class_path", True) is None:  # the default class would quietly take its place
        raise InputError("class_path is empty. Give it the name of a class, or remove it.")
    loose = {str(key): item for key, item in value.items() if key not in _CLASS_KEYS}
    described = {key: value[key] for key in _CLASS_KEYS if value.get(key) is not None}
    return described | {"init_args": _merged(loose, described.get("init_args", {}))}


def _with_classes(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_with_classes, value))
    return _as_class(value) if isinstance(value, dict) and "class_path" in value else value


def _model_settings(config: dict[str, Any]) -> dict[str, Any]:
    model = config.get("model")
    settings = model.get("init_args") if isinstance(model, dict) else None
    return settings if isinstance(settings, dict) else {}


class _Arguments:
    """A command line, with its config files read."""

    def __init__(self, args: Sequence[str]) -> None:
        parser = argparse.ArgumentParser("rankpool", add_help=False, allow_abbrev=False)
        parser.add_argument("-c", "--config", action="append")
        parser.add_argument("--plugins", nargs="*")
        for key in _CHOICES:
            parser.add_argument(f"--model.{key}", f"--model.init_args.{key}", dest=key)
        self.known, self.flags = parser.parse_known_args(args)
        self.paths = [find_config(name) for name in self.known.config or ["digits"]]
        self.configs = [read_config(path) for path in self.paths]
        if chosen := {k: v for k, v in vars(self.known).items() if k in _CHOICES and v is not None}:
            self.configs.append({"model": {"init_args": chosen}})

    def plugins(self) -> list[str]:
        """Those of the flag, or else of every file; and the file of a network that is a class."""
        plugins, network_file = [], None
        folders = [*(path.parent for path in self.paths), Path()]  # the last is the flag's
        for config, folder in zip(self.configs, folders, strict=False):
            names = config.get("plugins") or []
            for name in names if isinstance(names, list) else [names]:
                plugins.append(_file_in(folder, str(name)) or str(name))
            if (network := _model_settings(config).get("network")) is not None:
                module = own_module(str(network))
                network_file = module and (_file_in(folder, module) or _file_in(Path(), module))
        if self.known.plugins is not None:
            plugins = list(self.known.plugins)
        # Listed with its path, the class is found again from any folder.
        if network_file and Path(network_file).stem not in (Path(name).stem for name in plugins):
            plugins.append(network_file)
        return list(dict.fromkeys(plugins))

    def merge_options(self) -> None:
        """Move the files' options into a last config, where they add to one another."""
        options: dict[str, Any] = {}
        network, pool = None, _DEFAULT_POOL
        for settings in map(_model_settings, self.configs):
            # A registered network's options are its own, whereas `pretrained` suits many models.
            if network in list_networks() and settings.get("network", network) != network:
                options.pop("network_options", None)
            network = settings.get("network", network)
            earlier_pool, pool = pool, settings.get("pool", pool)
            if pool != earlier_pool and isinstance(options.get("pool_options"), dict):
                options["pool_options"] = _carried_over(options["pool_options"], earlier_pool, pool)
            given = {key: settings.pop(key) for key in _OPTIONS if key in settings}
            options = _merged(options, given)
        if options:
            self.configs.append({"model": {"init_args": options}})


def _carried_over(options: dict[str, Any], before: Any, after: Any) -> dict[str, Any] | None:
    """Leave behind what only the earlier method takes. A mistyped option stays, to be refused."""

    def takes(pool: Any, option: str) -> bool:
        return pool in list_pools() and accepts_option(pool, option)

    return {k: v for k, v in options.items() if takes(after, k) or not takes(before, k)} or None


def _file_in(folder: Path, plugin: str) -> str | None:
    if "." in plugin and not plugin.endswith(".py"):  # part of a package, and imported as such
        return None
    path = folder / Path(plugin.removesuffix(".py") + ".py").expanduser()
    return str(path.absolute()) if path.is_file() else None


def with_config_files(args: Sequence[str]) -> list[str]:
    """Read each `--config`, `digits` if there is none, and put them first so that flags win.

    Their plugins are imported, because a config may name their classes.
    """
    arguments = _Arguments(args)
    plugins = {"plugins": arguments.plugins()}
    load_plugins(plugins["plugins"])
    arguments.merge_options()  # after the plugins, which may register networks
    defaults = {key: {"class_path": path} for key, path in DEFAULT_CLASSES.items()}
    configs = [
        {"name": arguments.paths[0].stem, **defaults},
        *(c | plugins for c in arguments.configs),
    ]
    return [*(f"--config={as_yaml(config)}" for config in configs), *arguments.flags]
