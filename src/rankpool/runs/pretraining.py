"""Taking over another run's pretraining, where this run would only repeat it."""

import json
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer

from rankpool.callbacks import WeightTrajectories
from rankpool.config.settings import Config
from rankpool.files import replacing
from rankpool.pooling.awp import awp_layers
from rankpool.pooling.learned import learns_only_logits
from rankpool.run_folder import RunFolder
from rankpool.runs.recorder import RunRecorder, saved_rows
from rankpool.tasks import Classifier, MatchingNetwork, PrototypicalNetwork, Task
from rankpool.tasks.checkpoints import read_checkpoint

# No pretraining step depends on these.
_UNUSED_WHILE_PRETRAINING = (
    *("name", "seed_everything", "finetune.lr", "finetune.pool_lr", "finetune.pool_weights_from"),
    *(f"model.pool_options{option}" for option in ("", ".init", ".sharing", ".frozen")),
)


def pretraining_identity(config: Config, model: Task) -> str | None:
    """Text that is equal for built tasks that pretrain alike, given the same seed.

    It is None where that cannot be known, as a user's task or callback may act on the pooling.
    """
    settings, layers = dict(config.flat), awp_layers(model)
    if (
        not settings["finetune.start_epoch"]
        or settings.get("model.pool") not in ("max", "awp")
        or not learns_only_logits(model)
        or type(model) not in (Classifier, MatchingNetwork, PrototypicalNetwork)
        or model.ema
        or settings["trainer.callbacks"]
        or settings["trainer.max_time"]
    ):
        return None
    if all(layer.replaces == "max" for layer in layers):
        settings["model.pool"] = "max"
    used = {key: value for key, value in settings.items() if key not in _UNUSED_WHILE_PRETRAINING}
    return json.dumps({k: v for k, v in used.items() if not k.startswith("wandb.")}, sort_keys=True)


def adopt_pretraining(source: Path, model: Task, folder: RunFolder, trainer: Trainer) -> None:
    """Write the checkpoints and logs that `model`, at its start, would have after pretraining."""
    checkpoint = _with_own_pooling(read_checkpoint(source), model)
    recorded = checkpoint["callbacks"][RunRecorder.__name__]
    recorded |= {"seconds": [], "wandb_step": 0}
    steps = checkpoint["global_step"] // len(rows := saved_rows(recorded))
    for logger in trainer.loggers:
        for row in rows:
            logger.log_metrics(row, step=(row["epoch"] + 1) * steps - 1)
    for name in ("pretrained", "last"):  # `last` is what a resumed run goes by
        with replacing(folder.checkpoint(name)) as file:
            torch.save(checkpoint, file)


def _with_own_pooling(checkpoint: dict[str, Any], model: Task) -> dict[str, Any]:
    """Pretraining leaves AWP's logits as they began, with no optimizer state."""
    logits = {layer.logits for layer in awp_layers(model)}
    checkpoint["state_dict"] = {
        name: value.detach() if value in logits else checkpoint["state_dict"][name]
        for name, value in model.state_dict(keep_vars=True).items()
    }
    *others, pooling = checkpoint["optimizer_states"][0]["param_groups"]
    first = sum(len(group["params"]) for group in others)
    pooling["params"] = list(range(first, first + len(logits)))
    trajectories = WeightTrajectories()
    for epoch in range(-1, checkpoint["epoch"] + 1):
        trajectories.record(model, epoch)
    trajectories.switch = checkpoint["epoch"] + 1
    checkpoint["callbacks"][trajectories.state_key] = trajectories.state_dict()
    checkpoint["hyper_parameters"] = dict(model.hparams)
    for layer in awp_layers(model):
        layer.pretraining = True
    model.on_save_checkpoint(checkpoint)
    return checkpoint
