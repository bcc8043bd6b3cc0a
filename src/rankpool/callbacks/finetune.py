"""The paper's schedule: pretrain with max pooling, then fine-tune with AWP."""

import math
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint, StochasticWeightAveraging
from lightning.pytorch.utilities import rank_zero_warn
from torch import nn
from torch.optim import Optimizer

from rankpool.checks import check_at_least
from rankpool.errors import InputError
from rankpool.pooling import named_pools
from rankpool.pooling.awp import awp_layers
from rankpool.pooling.learned import pooling_parameters
from rankpool.tasks.checkpoints import check_fit, read_checkpoint, without_phase


class PretrainThenFinetune(Callback):
    """Every AWP layer computes exactly what it replaces, then starts near that and learns.

    Other methods run as themselves throughout, on the same rates, so `max` is the control.
    `EarlyStopping` and `ModelCheckpoint` judge the fine-tuning alone.

    Args:
        start_epoch: The first fine-tuning epoch, counting from 0. None means a single phase.
        lr: The network's constant rate while fine-tuning. By default its schedule continues.
        pool_lr: The same for the pooling's parameters, which need an optimizer group of their own.
        weights_from: Start from the weights of this checkpoint, or of this run folder's best
            one. Its pooling may differ. `start_epoch` then defaults to 0.
        pool_weights_from: Start the pooling's parameters, and only those, from a checkpoint or
            from a run folder's last one.
    """

    capturable = True  # a CUDA graph may hold what `on_before_optimizer_step` does

    def __init__(
        self,
        start_epoch: int | None = None,
        lr: float | None = None,
        pool_lr: float | None = None,
        weights_from: str | None = None,
        pool_weights_from: str | None = None,
    ) -> None:
        check_at_least(0, start_epoch=start_epoch, lr=lr, pool_lr=pool_lr)
        self.start_epoch = 0 if start_epoch is None and weights_from else start_epoch
        if self.start_epoch is None and (lr, pool_lr) != (None, None):
            raise InputError("The fine-tuning's rates need a start_epoch; 0 is the first epoch.")
        self.lr, self.pool_lr = lr, pool_lr
        self.weights_from, self.pool_weights_from = weights_from, pool_weights_from
        self._started: nn.Module | None = None
        self._stoppers: dict[EarlyStopping, tuple[int, float | None]] = {}

    def is_pretraining(self, epoch: int) -> bool:
        return epoch < (self.start_epoch or 0)

    def check_schedule(self, trainer: Any, batches: float = math.inf) -> None:
        """Refuse limits under which AWP would never train, in epochs of this many batches."""
        steps = -(-batches // trainer.accumulate_grad_batches)
        limits = {
            "max_epochs": (trainer.max_epochs or 0, 1),
            "max_steps": (trainer.max_steps, steps),
        }
        for name, (limit, per_epoch) in limits.items():
            if not trainer.fast_dev_run and 0 < limit <= (self.start_epoch or 0) * per_epoch:
                raise InputError(
                    f"finetune.start_epoch is {self.start_epoch}, but trainer.{name} is {limit}, "
                    "so training would end before it. Lower start_epoch, or set it to null for "
                    "a single phase."
                )

    def set_start(self, model: nn.Module) -> None:
        """Give the model its first weights, once."""
        if self._started is model:
            return
        self._started = model
        for layer in awp_layers(model):
            if self.start_epoch is not None and layer.has_default_start:
                layer.set_weights(layer.replaces)
        if self.weights_from:
            _load_network(model, read_checkpoint(self.weights_from)["state_dict"])
        if self.pool_weights_from:
            _load_pooling(model, read_checkpoint(self.pool_weights_from, "last")["state_dict"])

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        for stopper in trainer.early_stopping_callbacks if self.start_epoch else ():
            self._stoppers.setdefault(stopper, (stopper.patience, stopper.stopping_threshold))

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._layers = awp_layers(pl_module)
        if trainer.ckpt_path is None:
            self.set_start(pl_module)

    def on_train_start(self, trainer: Any, pl_module: LightningModule) -> None:
        self.check_schedule(trainer, trainer.num_training_batches)
        pooling = pooling_parameters(pl_module)
        # From its start, weight averaging replaces any schedule, and so this one.
        averaging = [c for c in trainer.callbacks if isinstance(c, StochasticWeightAveraging)]
        self._rates, self._until = [], averaging[0].swa_start if averaging else math.inf
        for group in (
            group for optimizer in trainer.optimizers for group in optimizer.param_groups
        ):
            is_pool = pooling.issuperset(group["params"])
            if self.pool_lr is not None and not is_pool and pooling.intersection(group["params"]):
                raise InputError(
                    "pool_lr needs the pooling's parameters in an optimizer group of their own. "
                    "Build the optimizer on rankpool.parameter_groups(model)."
                )
            own = self.lr and self.lr * group.get("lr_share", 1)  # a backbone stays slower
            self._rates.append((group, self.pool_lr if is_pool else own))
        self._set_phase(trainer)  # an epoch that is resumed in its middle has no start

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._set_phase(trainer)
        if self.start_epoch and trainer.current_epoch == self.start_epoch:
            for stopper in self._stoppers:
                worst = math.inf if stopper.mode == "min" else -math.inf
                stopper.wait_count, stopper.best_score = 0, stopper.best_score.new_tensor(worst)
            for saver in trainer.checkpoint_callbacks:
                if isinstance(saver, ModelCheckpoint) and saver.monitor:
                    saver.best_k_models, saver.best_model_score = {}, None

    def _set_phase(self, trainer: Trainer) -> None:
        pretraining = self.is_pretraining(trainer.current_epoch)
        for layer in self._layers:
            layer.pretraining = pretraining
        for stopper, limits in self._stoppers.items():
            stopper.patience, stopper.stopping_threshold = (2**31, None) if pretraining else limits
        self.on_train_batch_start(trainer)

    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        # On every batch, because a scheduler may step on every batch.
        for group, rate in self._rates:
            if rate is not None and (self.start_epoch or 0) <= trainer.current_epoch < self._until:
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

    def on_train_end(self, trainer: Any, pl_module: LightningModule) -> None:
        if any(layer.pretraining for layer in self._layers) and not trainer.fast_dev_run:
            rank_zero_warn(f"Training ended before epoch {self.start_epoch}, so AWP never trained.")


def _split_state(model: nn.Module, state: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Divide a state dict into the network's entries and the pooling's."""
    state, prefixes = without_phase(state), tuple(f"{name}." for name in named_pools(model))
    pooling = {key: value for key, value in state.items() if key.startswith(prefixes)}
    return {key: value for key, value in state.items() if key not in pooling}, pooling


def _load_network(model: nn.Module, state: dict[str, Any]) -> None:
    saved, saved_pooling = _split_state(model, state)
    wanted, pooling = _split_state(model, model.state_dict())
    check_fit(saved, wanted)
    for key, value in saved_pooling.items():
        if key in pooling and value.shape == pooling[key].shape:
            saved[key] = value
    model.load_state_dict(saved, strict=False)


def _load_pooling(model: nn.Module, state: dict[str, Any]) -> None:
    (_, saved), (_, wanted) = _split_state(model, state), _split_state(model, model.state_dict())
    if not wanted:
        raise InputError("finetune.pool_weights_from is set, but this pooling has no parameters")
    check_fit(saved, wanted)
    model.load_state_dict(saved, strict=False)
