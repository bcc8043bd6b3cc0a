"""What the tasks share: the network and its pooling, the optimizer, logging and saved state."""

import dataclasses
import math
import random
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

from rankpool.data import DataSpec, ImageData
from rankpool.errors import DivergedError, InputError, require_at_least
from rankpool.networks import configured_network, use_channels_last
from rankpool.pooling.awp import awp_layers
from rankpool.seeding import derive_seed, torch_random
from rankpool.tasks.checkpoints import FORMAT, check_fit, restore_phase, saved_spec
from rankpool.tasks.optimizers import ClassConfig, create_optimizer, create_scheduler
from rankpool.tasks.replay import Replay, obstacle
from rankpool.tasks.scores import Scores


class Task(LightningModule):
    """Base class of the tasks. The network is built once the data is known.

    Args:
        network: `convnet`, `lenet`, `resnet18`, `conv4`, a name given to `register_network`,
            `timm/NAME`, `torchvision/NAME`, or a class such as `my_module.MyNet`.
        network_options: Keywords for the network, such as `pretrained` for timm and torchvision.
        pool: A name from `rankpool pools`, or `original` for the network's usual pooling.
        pool_options: Keywords for the pooling, such as `init`, `sharing` and `frozen` for AWP.
        global_pool: The global method that ends the network. A ResNet's default is `global_awp`
            with `awp`, and otherwise `global_avg`.
        global_pool_options: Keywords for the global pooling.
        pool_lr: Learning rate of the pooling's parameters, which get no weight decay. By
            default the optimizer's.
        optimizer: Set by `--optimizer`.
        lr_scheduler: Set by `--lr_scheduler`.
        scheduler_interval: How often the scheduler steps.
        cuda_graph: On a GPU, replay the network's passes as CUDA graphs where that is safe.

    Attributes:
        results: The scores of the latest validation or test.
    """

    data_class: type[ImageData] = ImageData
    spec: DataSpec
    network: nn.Module

    def __init__(
        self,
        network: str = "convnet",
        network_options: dict[str, Any] | None = None,
        pool: str = "awp",
        pool_options: dict[str, Any] | None = None,
        global_pool: str | None = None,
        global_pool_options: dict[str, Any] | None = None,
        pool_lr: float | None = None,
        optimizer: ClassConfig | None = None,
        lr_scheduler: ClassConfig | None = None,
        scheduler_interval: Literal["epoch", "step"] = "epoch",
        cuda_graph: bool = True,
    ) -> None:
        super().__init__()
        require_at_least(0, pool_lr=pool_lr)
        self.save_hyperparameters(logger=False)
        self.seed = torch.initial_seed()
        self.results: dict[str, Any] = {}
        self._replay: Replay | None = None
        self._steps: list[tuple[Tensor, Tensor, Tensor]] = []

    # What a task defines, besides `forward`, which returns log-probabilities.

    def create_modules(self, restoring: bool) -> None:
        raise NotImplementedError

    def inputs(self, batch: Any) -> tuple[Tensor, ...]:
        """The arguments of `forward`."""
        raise NotImplementedError

    def test_meters(self, batch: Any) -> dict[str, Any]:
        """Modules whose `compute` adds to the test scores; `measure` updates them."""
        return {}

    def measure(self, meters: dict[str, Any], batch: Any, predicted: Tensor) -> None:
        pass

    # The network and its state.

    def setup(self, stage: str) -> None:
        self.build_for(self.trainer.datamodule)  # type: ignore[attr-defined]

    def build_for(self, data: ImageData) -> None:
        if not isinstance(data, self.data_class):
            raise InputError(
                f"The model {type(self).__name__} needs a kind of {self.data_class.__name__}, "
                f"and {type(data).__name__} is not one"
            )
        data.setup()
        self.build(data.spec)
        self._classes = len(data.spec.classes)  # a few-shot network can score any number

    def build(self, spec: DataSpec, restoring: bool = False) -> None:
        """Create the network, unless it exists."""
        if hasattr(self, "network"):
            return
        self.spec = spec
        with torch_random(derive_seed(self.seed, "weights")):
            self.create_modules(restoring)
        use_channels_last(self)

    def create_network(self, outputs: int | None, restoring: bool) -> nn.Module:
        settings = self.hparams
        try:
            return configured_network(settings, self.spec.shape, outputs, self.seed, restoring)
        except InputError:
            raise
        except (TypeError, ValueError, RuntimeError) as error:  # torch's own checks
            raise InputError(
                f"Cannot build the network {settings['network']!r} with the options "
                f"{settings['network_options'] or {}}: {error}"
            ) from error

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["rankpool"] = {
            "format": FORMAT,
            "spec": dataclasses.asdict(self.spec),
            "pretraining": any(layer.pretraining for layer in awp_layers(self)),
        }

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.build(saved_spec(checkpoint), restoring=True)
        check_fit(checkpoint["state_dict"], self.state_dict())
        restore_phase(self, checkpoint)

    def restore(self, checkpoint: dict[str, Any]) -> None:
        """Take a checkpoint's weights and phase."""
        self.on_load_checkpoint(checkpoint)
        self.load_state_dict(checkpoint["state_dict"])

    # Optimisation.

    def configure_optimizers(self) -> Any:
        # Lightning refuses to clip for a fused optimizer under mixed precision.
        clips = self.trainer.gradient_clip_val and self.trainer.precision.endswith("mixed")
        return self.create_optimization(fuse=not clips)

    def create_optimization(self, fuse: bool = False) -> Any:
        settings = self.hparams
        optimizer = create_optimizer(self, settings["optimizer"], settings["pool_lr"], fuse)
        if settings["lr_scheduler"] is None:
            return optimizer
        scheduler = create_scheduler(optimizer, settings["lr_scheduler"])
        schedule = {"scheduler": scheduler, "interval": settings["scheduler_interval"]}
        if isinstance(scheduler, ReduceLROnPlateau):
            schedule |= {"monitor": getattr(scheduler, "monitor", "val/loss"), "strict": False}
        return {"optimizer": optimizer, "lr_scheduler": schedule}

    def lr_scheduler_step(self, scheduler: Any, metric: Any) -> None:
        if not isinstance(scheduler, ReduceLROnPlateau):
            scheduler.step()

    def _step_on_plateau(self) -> None:
        """Lightning would do this after the epoch's checkpoint, and a resumed run would miss it."""
        for config in self.trainer.lr_scheduler_configs:
            metric = self.trainer.callback_metrics.get(config.monitor or "")
            if isinstance(config.scheduler, ReduceLROnPlateau) and metric is not None:
                config.scheduler.step(metric)

    # Training.

    def on_train_start(self) -> None:
        if self.device.type == "cuda" and self.hparams["cuda_graph"]:
            self._replay = Replay(self, self._stop_replaying)
            if reason := obstacle(self.trainer, self):
                self._stop_replaying(reason)

    def _stop_replaying(self, reason: str) -> None:
        self._replay = None
        if self.trainer.is_global_zero:
            print(f"CUDA graph replay is off, because {reason}.")

    def on_train_epoch_start(self) -> None:
        # Dropout, random pools and users' code then need no saved state to resume exactly.
        seed = derive_seed(self.seed, "epoch", self.current_epoch, self.global_rank)
        torch.manual_seed(seed)
        np.random.seed(seed)
        random.seed(seed)
        if self._replay:
            self._replay.refresh()

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        if not self._steps:
            groups = self.trainer.optimizers[0].param_groups
            self._rates = {f"lr/{g.get('name', i)}": g["lr"] for i, g in enumerate(groups)}
        log_probs = (self._replay or self)(*self.inputs(batch)).flatten(0, -2)
        labels = batch.labels.flatten()
        loss = F.nll_loss(log_probs, labels)
        # Scored when the epoch ends, because a metric's update costs as much as a small step.
        self._steps.append((loss.detach(), log_probs.detach().argmax(1), labels))
        if loss.is_cpu and self.trainer.world_size == 1:  # where looking makes nothing wait
            self._require_finite(loss.item())
        return loss

    def on_train_epoch_end(self) -> None:
        if not self._steps:
            return
        losses, predicted, labels = zip(*self._steps, strict=True)
        self._steps.clear()
        sizes = torch.tensor([len(part) for part in labels], device=self.device)
        meter = Scores(self._classes).to(self.device)
        meter.update(torch.stack(losses) * sizes, torch.cat(predicted), torch.cat(labels))
        self._log_scores("train", meter.compute())
        self.log_dict(self._rates)
        self._step_on_plateau()

    def teardown(self, stage: str) -> None:
        self._replay = None

    # Evaluation.

    def on_validation_epoch_start(self) -> None:
        self._meters: dict[str, Any] = {}

    def validation_step(self, batch: Any, batch_idx: int) -> None:
        if not self._meters:
            extra = self.test_meters(batch) if self.trainer.testing else {}
            meters = {"scores": Scores(self._classes)} | extra
            self._meters = {name: meter.to(self.device) for name, meter in meters.items()}
        log_probs = self(*self.inputs(batch))
        predicted, labels = log_probs.argmax(-1), batch.labels.flatten()
        loss = F.nll_loss(log_probs.flatten(0, -2), labels, reduction="sum")
        self._meters["scores"].update(loss, predicted.flatten(), labels)
        if self.trainer.testing:
            self.measure(self._meters, batch, predicted)

    def on_validation_epoch_end(self) -> None:
        self.results = {}
        for meter in self._meters.values():
            self.results |= meter.compute()
        self._log_scores("test" if self.trainer.testing else "val", self.results)

    on_test_epoch_start = on_validation_epoch_start
    test_step = validation_step
    on_test_epoch_end = on_validation_epoch_end

    def _log_scores(self, stage: str, scores: dict[str, Any]) -> None:
        if self.trainer.state.fn == "fit":
            self._require_finite(scores["loss"])
        self.log_dict({f"{stage}/loss": scores["loss"], f"{stage}/acc": scores["accuracy"]})

    def _require_finite(self, loss: float) -> None:
        if not math.isfinite(loss):
            raise DivergedError(
                f"The loss became {'NaN' if math.isnan(loss) else 'infinite'} in epoch "
                f"{self.current_epoch}, by step {self.global_step}. Lower --optimizer.lr or "
                "--model.pool_lr, or set --trainer.gradient_clip_val."
            )
