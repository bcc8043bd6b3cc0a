"""Laying files and settings over one another, before anything is checked."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import reduce
from pathlib import Path
from typing import Any

from rankpool.config.files import find_config, read_yaml
from rankpool.config.saved import read_config
from rankpool.config.settings import as_list
from rankpool.errors import InputError
from rankpool.network_names import own_module

# Nested settings, in which a class's arguments stand beside its `class_path`.
Tree = dict[str, Any]

CLASS_SECTIONS = ("model", "data", "optimizer", "lr_scheduler")
_SECTIONS = ("model", "data", "optimizer", "trainer", "finetune", "wandb")


def as_parts(settings: Mapping[Any, Any], folder: Path = Path()) -> list[Tree]:
    """A tree for each of a layer's keys, which may be dotted."""
    parts = []
    for key, value in settings.items():
        if key in _SECTIONS and isinstance(value, str) and value.endswith((".yaml", ".yml")):
            value = read_yaml(folder / Path(value).expanduser())
        if key in CLASS_SECTIONS and isinstance(value, str):
            value = {"class_path": value}
        if value is not None or key not in _SECTIONS:  # or all its lines are commented out
            parts.append(_nested({key: value}))
    return parts


def _nested(value: Any) -> Any:
    if not isinstance(value, dict):
        return list(map(_nested, value)) if isinstance(value, list) else value
    tree: Tree = {}
    for key, item in value.items():
        name, _, rest = str(key).partition(".")
        item = _nested({rest: item} if rest else item)
        is_wrapper = name in ("init_args", "dict_kwargs") and isinstance(item, dict | None)
        tree = merged(tree, (item or {}) if is_wrapper else {name: item}, appending=False)
    return tree


def merged(earlier: Any, later: Any, appending: bool = True) -> Any:
    """Mappings join key by key, `KEY+` adds to a list, and anything else is replaced."""
    if not isinstance(later, dict):
        return later
    if isinstance(earlier, list) and earlier and "class_path" not in later:
        return [*earlier[:-1], merged(earlier[-1], later)]
    if isinstance(earlier, str) and "class_path" not in later:
        earlier = {"class_path": earlier}
    tree = dict(earlier) if isinstance(earlier, dict) else {}
    for key, value in later.items():
        if appending and key.endswith("+"):
            tree[key[:-1]] = as_list(tree.get(key[:-1])) + as_list(value)
        else:
            tree[key] = merged(tree.get(key), value, appending)
    return tree


def joined(parts: Sequence[Tree], start: Tree | None = None) -> Tree:
    return reduce(merged, parts, start or {})


def read_layers(path: Path, above: Collection[Path] = ()) -> Iterator[tuple[Path, list[Tree]]]:
    """The folder and the parts of each file that a config `extends`, then its own."""
    if path.resolve() in above:
        raise InputError(f"{path} extends itself, through `extends`.")
    settings = read_config(path)
    for name in as_list(settings.pop("extends", None)):
        base = find_config(str(name), folder=path.parent)
        yield from read_layers(base, {*above, path.resolve()})
    yield path.parent, as_parts(settings, path.parent)


def needed_code(layers: Sequence[tuple[Path | None, list[Tree]]]) -> list[str]:
    """The plugins of every file, unless a setting names others; and a network class's file."""
    plugins: list[str] = []
    network_file = None
    for folder, parts in layers:
        layer = joined(parts)
        if "plugins" in layer:
            names = [str(name) for name in as_list(layer["plugins"])]
            found = [_file_in(folder or Path(), name) or name for name in names]
            plugins = plugins + found if folder else found
        if isinstance(layer.get("model"), dict) and "network" in layer["model"]:
            module = own_module(str(layer["model"]["network"]))
            network_file = module and (
                _file_in(folder or Path(), module) or _file_in(Path(), module)
            )
    # Listed with its path, the class is found again from any folder.
    if network_file and Path(network_file).stem not in (Path(name).stem for name in plugins):
        plugins.append(network_file)
    return list(dict.fromkeys(plugins))


def _file_in(folder: Path, plugin: str) -> str | None:
    if "." in plugin and not plugin.endswith(".py"):  # part of a package, and imported as such
        return None
    path = folder / Path(plugin.removesuffix(".py") + ".py").expanduser()
    return str(path.absolute()) if path.is_file() else None
