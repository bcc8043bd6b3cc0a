"""A run's network, rebuilt from its checkpoint without its data.

A run folder may come from anyone, so it chooses among registered networks and pools, and code
that it names is imported only if the caller names it too.
"""

import pkgutil
import shlex
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from rankpool.data.spec import DataSpec
from rankpool.errors import InputError
from rankpool.networks import configured_network, list_networks, use_channels_last
from rankpool.networks.external import is_external, own_module
from rankpool.networks.matching_head import configured_head
from rankpool.networks.pools import ORIGINAL
from rankpool.pooling import list_pools
from rankpool.tasks.checkpoints import check_fit, restore_phase, saved_spec

_CLASSIFIER, _MATCHING = "rankpool.tasks.Classifier", "rankpool.tasks.MatchingNetwork"


class _Matcher(nn.Module):
    """The modules of a `MatchingNetwork`, under the same names."""

    def __init__(self, settings: Mapping[str, Any], spec: DataSpec) -> None:
        super().__init__()
        self.network = configured_network(settings, spec.shape, None, restoring=True)
        self.head = configured_head(settings, self.network, spec.shape)

    def embed(self, images: Tensor) -> Tensor:
        return self.network(images)


def restore_model(task: str, checkpoint: dict[str, Any]) -> nn.Module:
    """A module that maps images to class scores or, if few-shot, has `embed` and `head`."""
    settings = checkpoint["hyper_parameters"]
    model: Any
    if task not in (_CLASSIFIER, _MATCHING):
        from rankpool.tasks import Task

        kind = pkgutil.resolve_name(task)
        if not (isinstance(kind, type) and issubclass(kind, Task)):
            raise InputError(f"{task} is not a rankpool task")
        model = kind(**{key: value for key, value in settings.items() if not key.startswith("_")})
        model.restore(checkpoint)
        return model

    # Our own tasks are rebuilt without Lightning, whose import would triple the time to start.
    spec = saved_spec(checkpoint)
    if task == _MATCHING:
        model = _Matcher(settings, spec)
    else:
        network = configured_network(settings, spec.shape, len(spec.classes), restoring=True)
        model = nn.Sequential(OrderedDict(network=network))
    check_fit(checkpoint["state_dict"], model.state_dict())
    model.load_state_dict(checkpoint["state_dict"])
    use_channels_last(model)
    restore_phase(model, checkpoint)
    return model


def require_code(
    task: str, settings: Mapping[str, Any], given: Sequence[str], used: Sequence[str]
) -> None:
    """Refuse a run that needs code besides the plugins that the caller has given."""
    allowed = {Path(name).stem if name.endswith(".py") else name for name in given}
    network = settings["network"]
    classes = [] if task in (_CLASSIFIER, _MATCHING) else [task]
    if network not in list_networks() and own_module(network):
        classes.append(network)
    lacking = [name for name in classes if name.rpartition(".")[0] not in allowed]
    files = {Path(name).stem: name for name in used if name.endswith(".py")}
    modules = [name.rpartition(".")[0] for name in lacking]

    if network not in list_networks() and not is_external(network):
        lacking.append(network)
    pools = (settings["pool"], settings["global_pool"])
    lacking += [name for name in pools if name not in (None, ORIGINAL, *list_pools())]
    if lacking:
        needed = dict.fromkeys([*used, *(files.get(module, module) for module in modules)])
        raise InputError(
            f"This run needs code that is not part of rankpool: {', '.join(map(repr, lacking))}. "
            f"If you trust that code, add --plugins {shlex.join(needed) or 'FILE'} "
            "(in Python, plugins=[...])."
        )
