"""A run folder may come from anyone, so code that it names runs only if the caller names it too."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rankpool.config.files import read_yaml
from rankpool.config.resolve import resolve
from rankpool.config.schema import LIBRARY_MODULES
from rankpool.config.settings import Config, Settings, as_list
from rankpool.errors import InputError
from rankpool.network_names import is_external, own_module
from rankpool.networks import list_networks
from rankpool.networks.blueprint import ORIGINAL
from rankpool.plugins import NotPermitted, module_name, permitted
from rankpool.pooling import list_pools
from rankpool.run_folder import RunFolder


def require_code(model: Mapping[str, Any], given: Sequence[str], used: Sequence[str] = ()) -> None:
    """Refuse a task's settings that need code besides the plugins that the caller has `given`."""
    allowed = set(map(module_name, given))
    classes = [name for name in _class_paths(model) if name.rpartition(".")[0] != "rankpool.tasks"]
    model = model.get("init_args", model)
    network = str(model.get("network", "convnet"))
    if network not in list_networks() and own_module(network):
        classes.append(network)
    lacking = [name for name in classes if name.rpartition(".")[0] not in allowed]
    modules = [name.rpartition(".")[0] for name in lacking]
    if network not in list_networks() and not is_external(network):
        lacking.append(network)
    pools = (model.get("pool"), model.get("global_pool"))
    lacking += [name for name in pools if name not in (None, ORIGINAL, *list_pools())]
    if lacking:
        raise _refusal(lacking, [*used, *modules])


def saved_config(folder: RunFolder, settings: Settings) -> Config:
    """A run's own config, if the `plugins` of the settings cover the code that it names."""
    saved, given = read_yaml(folder.config), list(map(str, as_list(settings.get("plugins"))))
    token = permitted.set(set(map(module_name, given)))
    try:
        config = resolve(folder.config, {"plugins": given} if "plugins" in settings else {})
    except NotPermitted as error:
        raise _refusal(error.args, [*named_code(saved), *error.args]) from None
    finally:
        permitted.reset(token)
    require_code(config.model, given, named_code(saved))
    return config


def named_code(saved: Mapping[str, Any]) -> list[str]:
    """What to give as `--plugins` for a saved config."""
    modules = [
        n.rpartition(".")[0] for n in _class_paths(saved) if not n.startswith(LIBRARY_MODULES)
    ]
    return _each_once([*map(str, as_list(saved.get("plugins"))), *filter(None, modules)])


def _each_once(plugins: Sequence[str]) -> list[str]:
    return list({module_name(name): name for name in reversed(plugins)}.values())[::-1]


def _refusal(lacking: Sequence[str], plugins: Sequence[str]) -> InputError:
    return InputError(
        f"This run needs code that is not part of rankpool: {', '.join(map(repr, lacking))}. "
        f"If you trust that code, add --plugins {shlex.join(_each_once(plugins)) or 'FILE'} "
        "(in Python, plugins=[...])."
    )


def _class_paths(value: Any) -> Iterator[str]:
    if isinstance(value, dict) and "class_path" in value:
        yield str(value["class_path"])
    for item in (
        value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    ):
        yield from _class_paths(item)
