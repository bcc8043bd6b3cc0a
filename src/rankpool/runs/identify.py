"""Taking the `Identity` of a run that has been built."""

import random
import re
import sys
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from lightning.pytorch.utilities.data import sized_len
from lightning.pytorch.utilities.model_helpers import is_overridden
from lightning.pytorch.utilities.seed import isolate_rng

from rankpool.config.settings import Config, as_plain
from rankpool.data import ImageData
from rankpool.errors import InputError
from rankpool.identity import SPLIT_NAMES, Identity
from rankpool.networks.registry import find_builder
from rankpool.plugins import load_plugins
from rankpool.pooling.registry import find_method
from rankpool.runs.code_digests import digest, package_digests, user_digests
from rankpool.signatures import keywords
from rankpool.tasks import Task


def identify(config: Config, task: Task, data: Any) -> Identity:
    pools = {vars(module).get("pool_name") for module in task.modules()}
    factories: Any = {name: find_method(name).factory for name in sorted(filter(None, pools))}
    if builder := find_builder(task.hparams.get("network")):
        factories[task.hparams["network"]] = builder
    options = {}
    for name, factory in factories.items():
        for key, default in keywords(factory).defaults.items():
            with suppress(InputError):  # an object, which the code's digest covers
                options[f"{name}.{key}"] = as_plain(default)

    used = [*factories.values(), *{type(module) for module in task.modules()}]
    for module, name in re.findall(r"'([\w.]+)\.(\w+)'", str(config.as_saved())):
        used.append(getattr(sys.modules.get(module), name, None))  # named by its import path
    for plugin in load_plugins(config.plugins):
        homes = [value.__module__ for value in vars(plugin).values() if isinstance(value, type)]
        if plugin.__name__ not in (*homes, "__main__"):  # it is there for what importing it does
            used.append(plugin)
    code = {name: [own] for name, own in (package_digests() | user_digests(used)).items()}
    return Identity(options, {s: _fingerprint(task, data, s) for s in SPLIT_NAMES}, code)


def _fingerprint(task: Task, data: Any, split: Any) -> str | None:
    if isinstance(data, ImageData):
        return data.fingerprint(split)
    if not is_overridden(f"{split}_dataloader", data):
        return None
    with isolate_rng(include_cuda=False):  # so that an augmentation draws the same every time
        for seed in (torch.default_generator.manual_seed, np.random.seed, random.seed):
            seed(0)
        loader, total = getattr(data, f"{split}_dataloader")(), 0
        if sized_len(loader) is None:  # it may have no end
            return None
        # A sum over the samples, so that neither their order nor the batch size counts.
        for (images, *_), labels in map(task.unpack, loader):
            is_episodes = len(images) != len(labels)
            for sample in [(images, labels)] if is_episodes else zip(images, labels, strict=True):
                total += int(digest(t.float().numpy(force=True).tobytes() for t in sample), 16)
    return f"{total % 2**64:016x}"
