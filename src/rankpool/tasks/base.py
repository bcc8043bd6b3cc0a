"""What the tasks share: the loss, the steps, the optimizer, and building the network."""

from collections.abc import Callable
from dataclasses import asdict
from functools import cache, partial
from typing import Any, Literal, Self

import torch
import torch.nn.functional as F
from lightning.pytorch import callbacks
from torch import Tensor, nn

from rankpool.checks import check_at_least, check_fraction, check_number
from rankpool.classes import ClassConfig
from rankpool.data import DataSpec, ImageData
from rankpool.data.foreign import describe_loader
from rankpool.errors import InputError
from rankpool.networks import Blueprint, PoolFactory, create_network, list_networks
from rankpool.networks.blueprint import ORIGINAL
from rankpool.networks.external import swap_pools
from rankpool.networks.registry import use_channels_last
from rankpool.pooling import named_pools, parameter_groups
from rankpool.pooling.awp import awp_layers
from rankpool.pooling.learned import Rate
from rankpool.seeding import derive_seed, torch_random
from rankpool.tasks.checkpoints import FORMAT, check_fit, saved_spec, with_phase
from rankpool.tasks.optimizers import create_optimization
from rankpool.tasks.replay import Replay, Replayable
from rankpool.tasks.schedules import MovingAverage
from rankpool.tasks.scores import LOGGED, Columns, Samples, accuracy_and_loss, main_labels

DEFAULT_POOL = "awp"
# These copy the network in their own `setup`, which Lightning calls before ours.
_COPYING = (callbacks.StochasticWeightAveraging, callbacks.WeightAveraging, callbacks.ModelPruning)


class Task(Replayable):
    """Base class of the tasks. A task's `forward` returns log-probabilities.

    Args:
        network: `convnet`, `lenet`, `resnet9`, `resnet18`, `conv4`, a name given to
            `register_network`, `timm/NAME`, `torchvision/NAME`, or a class such as
            `my_module.MyNet`. It is built once the data is known. In Python also any module, whose
            pooling is swapped in place.
        network_options: Keywords for the network, such as `pretrained` for timm and torchvision.
        pool: A name from `rankpool pools`, or `original` for the network's usual pooling. By
            default `awp`, and `original` for a module.
        pool_options: Keywords for the pooling, such as `init`, `sharing` and `frozen` for AWP.
        global_pool: The global method that ends the network. A ResNet's default is `global_awp`
            with `awp`, and otherwise `global_avg`.
        global_pool_options: Keywords for the global pooling.
        pool_lr: Learning rate of the pooling's parameters, which get no weight decay. `auto` is
            0.1 for AWP, and for other methods the optimizer's. None is the optimizer's for all.
        backbone_lr: Learning rate of the network before its classifier, the pooling apart. 0
            freezes that part. `auto` is a tenth of the optimizer's rate if the network is
            `pretrained`. By default the optimizer's.
        optimizer: A `class_path` with `init_args`, or a function of the parameter groups.
        lr_scheduler: The same, or a function of the optimizer.
        scheduler_interval: How often the scheduler steps.
        label_smoothing: The share of each training label that is spread over all classes.
        ema: Validate, save and test a moving average of the weights, with this decay a step.
        select_by: The validation score that chooses a run's checkpoint, and decides a study.
        cuda_graph: On a GPU, replay the training step as a CUDA graph where that is safe.
        compile: Pass the training step through `torch.compile`.
        seed: Decides the first weights. By default `seed_everything`'s.

    Attributes:
        results: The scores of the latest validation or test.
    """

    data_class: type[ImageData] = ImageData
    parts: tuple[str, ...] = ("network",)  # the modules that `create_modules` makes
    network: nn.Module
    class_weights: Tensor | None
    lr: float | None = None  # Lightning's LearningRateFinder leaves its choice here

    def __init__(
        self,
        network: str | nn.Module = "convnet",
        network_options: dict[str, Any] | None = None,
        pool: str | None = None,
        pool_options: dict[str, Any] | None = None,
        global_pool: str | None = None,
        global_pool_options: dict[str, Any] | None = None,
        pool_lr: Rate = "auto",
        optimizer: ClassConfig | Callable[..., Any] | None = None,
        lr_scheduler: ClassConfig | Callable[..., Any] | None = None,
        scheduler_interval: Literal["epoch", "step"] = "epoch",
        cuda_graph: bool = True,
        seed: int | None = None,
        backbone_lr: Rate = None,
        label_smoothing: float = 0.0,
        ema: float | None = None,
        select_by: Literal["accuracy", "balanced_accuracy", "loss"] = "accuracy",
        compile: bool = False,
    ) -> None:
        super().__init__()
        rates: Any = {"pool_lr": pool_lr, "backbone_lr": backbone_lr}
        check_at_least(0, seed=seed, **{k: rate for k, rate in rates.items() if rate != "auto"})
        self.label_smoothing = check_number("label_smoothing", label_smoothing, 0, 1)
        self.register_buffer("class_weights", None, persistent=False)
        self.ema = None if ema is None else check_fraction("ema", ema)
        objects = {"network": network, "optimizer": optimizer, "lr_scheduler": lr_scheduler}
        self.save_hyperparameters(ignore=[k for k in objects if callable(objects[k])], logger=False)
        self.hparams["pool"] = pool = pool or (ORIGINAL if callable(network) else DEFAULT_POOL)
        self.seed = torch.initial_seed() if seed is None else seed
        self.pools = PoolFactory(
            pool, pool_options or {}, global_pool, global_pool_options or {}, self.seed
        )
        if isinstance(network, nn.Module):
            swap_pools(network, self.pools, None, **network_options or {})
            self.network = network
        self.optimization = optimizer, lr_scheduler, scheduler_interval
        self.spec: DataSpec | None = None
        self.trained, self.scored = Samples(), Samples()
        self.results: dict[str, Any] = {}
        self.replay = Replay(cuda_graph)

    # Training.

    def unpack(self, batch: Any) -> tuple[tuple[Tensor, ...], Tensor]:
        """Divide a batch into the arguments of `forward`, and the labels."""
        raise NotImplementedError

    def loss(self, log_probs: Tensor, labels: Tensor) -> Tensor:
        """What training minimises. Scores stay plain cross-entropy.

        Args:
            log_probs: (N, classes).
            labels: (N,), or under mixup and CutMix each class's share, (N, classes).
        """
        weights, smoothing = self.class_weights, self.label_smoothing
        if not (smoothing or labels.is_floating_point()):
            return F.nll_loss(log_probs, labels, weights)
        if weights is None:
            return F.cross_entropy(log_probs, labels, label_smoothing=smoothing)
        # By image. torch would weight the smoothing too, and so teach rare classes on every image.
        own = (labels * weights).sum(1) if labels.is_floating_point() else weights[labels]
        losses = F.cross_entropy(log_probs, labels, reduction="none", label_smoothing=smoothing)
        return (own * losses).sum() / own.sum()

    def penalty(self) -> Tensor | None:
        """The sum of what the `penalty` methods of the network's layers return."""
        layers: Any = [
            m for m in self.network.modules() if callable(getattr(type(m), "penalty", 0))
        ]
        terms = [term for layer in layers if (term := layer.penalty()) is not None]
        return sum(terms[1:], terms[0]) if terms else None

    def step(self, labels: Tensor, *inputs: Tensor) -> Columns:
        """A batch's "loss", and what else to keep of it. A GPU replays this without Python."""
        log_probs = self(*inputs).flatten(0, -2)
        loss = self.loss(log_probs, labels if labels.is_floating_point() else labels.flatten())
        results = {"loss": loss, "predicted": log_probs.argmax(1)}
        if (penalty := self.penalty()) is not None:
            results |= {"loss": loss + penalty, "penalty": penalty}
        return results

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        inputs, labels = self.unpack(batch)
        step = partial(_compiled(type(self).step), self) if self.hparams["compile"] else self.step
        results = self.replay(step, labels, *inputs)
        self._keep(results, main_labels(labels))
        return results["loss"]

    @torch.compiler.disable  # the lists that grow would be compiled anew for every length
    def _keep(self, results: Columns, labels: Tensor) -> None:
        if "penalty" in results:
            options: Any = {"on_step": False, "on_epoch": True, "batch_size": len(labels)}
            self.log("train/penalty", results["penalty"], **options)
        losses = results["loss"].detach().expand(len(labels))
        self.trained.update(losses=losses, predicted=results["predicted"], labels=labels)

    def configure_optimizers(self) -> Any:
        return create_optimization(self.parameter_groups(), self.trainer, *self.optimization)

    def configure_callbacks(self) -> list[Any]:
        if self.ema is None or self.trainer.state.fn != "fit":
            return []
        return [MovingAverage(self.ema, self.trainer.strategy.root_device)]

    def parameter_groups(self) -> list[dict[str, Any]]:
        """The network's, then the backbone's if it has a rate of its own, then the pooling's."""
        network, pool = parameter_groups(self, self.hparams["pool_lr"])
        pool["lr_is_default"] = self.hparams["pool_lr"] == "auto"  # see `group_rates`
        rate, options = self.hparams["backbone_lr"], self.hparams["network_options"] or {}
        if not rate or (rate == "auto" and not options.get("pretrained")):
            return [network, pool]
        backbone = [p for layer in self.backbone() for p in layer.parameters(recurse=False)]
        known = set(backbone)
        network["params"] = [p for p in network["params"] if p not in known]
        return [
            network,
            {"name": "backbone", "params": [*dict.fromkeys(backbone)], "lr": rate},
            pool,
        ]

    def backbone(self) -> list[nn.Module]:
        """The network's layers, without its pooling and any classifier."""
        pooling = {part for pool in named_pools(self.network).values() for part in pool.modules()}
        return [layer for layer in self.network.modules() if layer not in pooling]

    def train(self, mode: bool = True) -> Self:
        """A frozen backbone's batch norm keeps its statistics."""
        super().train(mode)
        for layer in self.backbone() if self.is_built and self.hparams["backbone_lr"] == 0 else ():
            if hasattr(layer, "running_mean"):
                layer.eval()
        return self

    def on_train_epoch_start(self) -> None:
        self.trained.reset()
        self.replay.begin_epoch(self)
        groups = self.trainer.optimizers[0].param_groups
        self.log_dict({f"lr/{group.get('name', i)}": group["lr"] for i, group in enumerate(groups)})

    def on_train_epoch_end(self) -> None:
        if self.trained.update_called:
            self._log_scores("train", accuracy_and_loss(self.trained.compute()))

    def teardown(self, stage: str) -> None:
        self.replay.release()
        if self.hparams["compile"] and stage == "fit":
            torch.compiler.reset()  # or a study's runs would together reach the recompile limit

    # Evaluation.

    def measure(self, batch: Any) -> Columns:
        """What to keep of each sample for `summarize`."""
        inputs, labels = self.unpack(batch)
        log_probs = self(*inputs)
        losses = -log_probs.gather(-1, labels[..., None])[..., 0]
        return {"losses": losses, "predicted": log_probs.argmax(-1), "labels": labels}

    def summarize(self, samples: Columns) -> dict[str, Any]:
        """The scores of a whole split."""
        return accuracy_and_loss(samples)

    @torch.compiler.disable  # too few steps to repay it
    def validation_step(self, batch: Any, batch_idx: int) -> None:
        self.scored.update(**self.measure(batch))

    def on_validation_epoch_end(self) -> None:
        if self.scored.update_called:
            self.results = self.summarize(self.scored.compute())
            self._log_scores("test" if self.trainer.testing else "val", self.results)
            self.scored.reset()

    test_step, on_test_epoch_end = validation_step, on_validation_epoch_end

    def predict_step(self, batch: Any) -> Tensor:
        return self(batch) if isinstance(batch, Tensor) else self(*self.unpack(batch)[0])

    def _log_scores(self, stage: str, scores: dict[str, Any]) -> None:
        self.log_dict(
            {f"{stage}/{LOGGED[name]}": scores[name] for name in LOGGED if name in scores}
        )

    # The network, which is built for the data or for a checkpoint.

    def create_modules(self, spec: DataSpec, restoring: bool) -> None:
        raise NotImplementedError

    def create_network(self, spec: DataSpec, outputs: int | None, restoring: bool) -> nn.Module:
        name, options = self.hparams["network"], self.hparams["network_options"] or {}
        blueprint = Blueprint(spec.channels, spec.shape[1:], outputs, self.pools, restoring)
        return create_network(name, blueprint, **options)

    @property
    def is_built(self) -> bool:
        return all(hasattr(self, part) for part in self.parts)

    def build(self, spec: DataSpec, restoring: bool = False) -> None:
        """Create the modules that the task lacks, for data of this kind. The first call counts."""
        if self.spec is None:
            with torch_random(derive_seed(self.seed, "weights")):
                if not self.is_built:
                    self.create_modules(spec, restoring)
            self.spec = spec
            is_ours = self.hparams.get("network") in list_networks()
            use_channels_last(self.network, None if is_ours else spec.shape)

    def build_for(self, data: Any, loader: Callable[[], Any] | None = None) -> None:
        """Build for a DataModule. One that is not ours is judged by its training `loader`."""
        if isinstance(data, ImageData):
            if not isinstance(data, self.data_class):
                raise InputError(
                    f"The model {type(self).__name__} needs a kind of {self.data_class.__name__}, "
                    f"and {type(data).__name__} is not one"
                )
            data.suit(self.hparams.get("network"), self.hparams.get("network_options") or {})
            data.setup()
            self.build(data.spec)
        elif loader and not self.is_built:
            self.build(describe_loader(loader(), data, self.unpack))
        if self.is_built and self.hparams["backbone_lr"] == 0:
            for parameter in (p for layer in self.backbone() for p in layer.parameters(False)):
                parameter.requires_grad_(False)
            self.train(self.training)
            if not any(parameter.requires_grad for parameter in self.parameters()):
                raise InputError("model.backbone_lr is 0, which leaves this task nothing to train.")

    def setup(self, stage: str) -> None:
        trainer: Any = self.trainer
        was_built = self.is_built

        def training_loader() -> Any:
            trainer.fit_loop.setup_data()
            return trainer.train_dataloader

        self.build_for(trainer.datamodule, training_loader if stage == "fit" else None)
        for callback in trainer.callbacks:
            if not was_built and isinstance(callback, _COPYING):
                callback.setup(trainer, self, stage)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["rankpool"] = {
            "format": FORMAT,
            "spec": self.spec and asdict(self.spec),
            "pretraining": any(layer.pretraining for layer in awp_layers(self)),
        }
        # Weight averaging saves a copy of the network, which has never been told the phase.
        checkpoint["state_dict"] = with_phase(checkpoint, self)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if spec := saved_spec(checkpoint):
            self.build(spec, restoring=True)
        check_fit(checkpoint["state_dict"], self.state_dict())
        checkpoint["state_dict"] = with_phase(checkpoint, self)

    def restore(self, checkpoint: dict[str, Any]) -> None:
        """Take a checkpoint's weights and phase."""
        self.on_load_checkpoint(checkpoint)
        self.load_state_dict(checkpoint["state_dict"])


@cache
def _compiled(step: Callable[..., Columns]) -> Callable[..., Columns]:
    return torch.compile(step, dynamic=False)  # a short last batch must not slow the usual one
