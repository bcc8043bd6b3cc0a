"""The paper's schedule: pretrain with max pooling, then fine-tune with AWP."""

import math
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import EarlyStopping
from torch import nn
from torch.optim import Optimizer

from rankpool.errors import InputError, require_at_least
from rankpool.pooling import named_pools
from rankpool.pooling.awp import awp_layers
from rankpool.tasks.checkpoints import check_fit, read_checkpoint


class PretrainThenFinetune(Callback):
    """Every AWP layer computes exactly what it replaces, then starts near that and learns.

    Other methods run as themselves throughout, on the same rates, so `max` is the control.

    Args:
        start_epoch: The first fine-tuning epoch, counting from 0. None means a single phase.
        lr: The network's constant rate while fine-tuning. By default its schedule continues.
        pool_lr: The same for the pooling's parameters.
        weights_from: Start from the weights of this checkpoint, or of this run folder's best
            one. Its pooling may differ. `start_epoch` then defaults to 0.
        pool_weights_from: Start the pooling's parameters, and only those, from a checkpoint or
            from a run folder's last one.
    """

    def __init__(
        self,
        start_epoch: int | None = None,
        lr: float | None = None,
        pool_lr: float | None = None,
        weights_from: str | None = None,
        pool_weights_from: str | None = None,
    ) -> None:
        require_at_least(0, start_epoch=start_epoch, lr=lr, pool_lr=pool_lr)
        self.start_epoch = 0 if start_epoch is None and weights_from else start_epoch
        self.rates = {"network": lr, "pool": pool_lr}
        self.weights_from = weights_from
        self.pool_weights_from = pool_weights_from
        self.started = False
        self._stoppers: dict[EarlyStopping, tuple[int, float | None]] = {}

    def is_pretraining(self, epoch: int) -> bool:
        return epoch < (self.start_epoch or 0)

    def check_schedule(self, max_epochs: int | None) -> None:
        if max_epochs is not None and max_epochs > 0 and self.is_pretraining(max_epochs - 1):
            raise InputError(
                f"finetune.start_epoch is {self.start_epoch}, but trainer.max_epochs is "
                f"{max_epochs}, so the last epoch is {max_epochs - 1}. Lower start_epoch, or set "
                "it to null for a single phase."
            )

    def set_start(self, model: LightningModule) -> None:
        """Give the model its first weights, once."""
        if self.started:
            return
        self.started = True
        if self.start_epoch is not None:
            wanted = (model.hparams.get("pool_options") or {}).get("init")
            for layer in awp_layers(model):
                layer.pretraining = True
                if layer.init == "gaussian" != wanted:  # the default, which nobody chose
                    layer.set_weights(layer.replaces)
        if self.weights_from:
            _load_network(model, self.weights_from)
        if self.pool_weights_from:
            _load_pooling(model, self.pool_weights_from)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.check_schedule(trainer.max_epochs)
        self._layers = awp_layers(pl_module)
        if trainer.ckpt_path is None:
            self.set_start(pl_module)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit" and self.start_epoch and not self._stoppers:
            stoppers = trainer.early_stopping_callbacks
            self._stoppers = {stop: (stop.patience, stop.stopping_threshold) for stop in stoppers}

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        pretraining = self.is_pretraining(trainer.current_epoch)
        for layer in self._layers:
            layer.pretraining = pretraining
        # Early stopping judges the fine-tuning alone, or it could end a run that never used AWP.
        for stopper, limits in self._stoppers.items():
            stopper.patience, stopper.stopping_threshold = (2**31, None) if pretraining else limits
            if trainer.current_epoch == self.start_epoch:
                stopper.wait_count = 0
                worst = math.inf if stopper.mode == "min" else -math.inf
                stopper.best_score = stopper.best_score.new_tensor(worst)

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        # On every batch, because a scheduler may step on every batch.
        if self.start_epoch is not None and trainer.current_epoch >= self.start_epoch:
            for group in trainer.optimizers[0].param_groups:
                if (rate := self.rates.get(group.get("name", ""))) is not None:
                    group["lr"] = rate

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer
    ) -> None:
        # The logits are in the optimizer from the start, since a group added later is not
        # synchronised by DDP. With no gradient they gather no optimizer state either.
        for layer in self._layers:
            if layer.pretraining:
                layer.logits.grad = None

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        pl_module.log("phase", float(not self.is_pretraining(trainer.current_epoch)))


def _split_state(model: nn.Module, state: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Divide a state dict into the network's entries and the pooling's."""
    prefixes = tuple(f"{name}." for name in named_pools(model))
    pooling = {key: value for key, value in state.items() if key.startswith(prefixes)}
    return {key: value for key, value in state.items() if key not in pooling}, pooling


def _load_network(model: nn.Module, source: str) -> None:
    saved, saved_pooling = _split_state(model, read_checkpoint(source)["state_dict"])
    wanted, pooling = _split_state(model, model.state_dict())
    check_fit(saved, wanted)
    for key, value in saved_pooling.items():
        if key in pooling and value.shape == pooling[key].shape:
            saved[key] = value
    model.load_state_dict(saved, strict=False)


def _load_pooling(model: nn.Module, source: str) -> None:
    _, saved = _split_state(model, read_checkpoint(source, default="last")["state_dict"])
    _, wanted = _split_state(model, model.state_dict())
    if not wanted:
        raise InputError("finetune.pool_weights_from is set, but this pooling has no parameters")
    check_fit(saved, wanted)
    model.load_state_dict(saved, strict=False)
