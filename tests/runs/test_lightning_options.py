"""Each Trainer argument, Lightning callback and torch scheduler acts as in plain Lightning, or is
refused in a sentence before training. A new one fails here until it is given an example."""

import inspect
import logging
from typing import ClassVar

import lightning.pytorch as L
import pytest
import torch
import torch.nn.functional as F
from torch.optim import lr_scheduler, swa_utils

import rankpool
from rankpool import parameter_groups
from rankpool.classes import arguments_for, build
from rankpool.data import Digits
from rankpool.errors import InputError
from rankpool.tasks import Classifier
from tests.helpers import assert_same_weights, weights

NETWORK = {"widths": [4], "hidden": [], "batch_norm": True}
TRAINER = {
    **{"accelerator": "cpu", "devices": 1, "max_epochs": 4, "num_sanity_val_steps": 0},
    **{"limit_train_batches": 5, "limit_test_batches": 1},
    **{"logger": False, "enable_progress_bar": False, "enable_model_summary": False},
}
TRACE = {"class_path": f"{__name__}.Trace"}
CSV = {
    "logger": {"class_path": "lightning.pytorch.loggers.CSVLogger", "init_args": {"save_dir": "."}}
}


class Refused(dict):
    """Settings that a run must refuse."""


class Trace(L.Callback):
    """Everything that happens in a fit."""

    events: ClassVar[list] = []

    def on_train_start(self, trainer, module):
        modes = torch.are_deterministic_algorithms_enabled(), torch.backends.cudnn.benchmark
        self.events.append((modes, type(trainer.strategy), trainer.log_every_n_steps))
        self.events[-1] += tuple(
            round(c.time_remaining(), -2)
            for c in trainer.callbacks
            if isinstance(c, L.callbacks.Timer)
        )

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        rates = [group["lr"] for group in trainer.optimizers[0].param_groups]
        step = trainer.current_epoch, trainer.global_step
        self.events.append((step, rates, float(outputs["loss"]), torch.is_anomaly_enabled()))

    def on_validation_batch_end(self, trainer, *_):
        if trainer.state.fn == "fit":
            self.events.append((trainer.global_step, torch.is_inference_mode_enabled()))

    def on_train_end(self, trainer, module):
        self.events.append([value.tolist() for value in module.network.parameters()])


class Stock(L.LightningModule):
    """The same network and optimizer, written as Lightning's manual has it."""

    lr = None

    def __init__(self, data, scheduler, schedule):
        super().__init__()
        task = Classifier(network_options=NETWORK, seed=0)
        task.build_for(data)
        self.network, self.scheduler, self.schedule = task.network, scheduler, schedule

    def training_step(self, batch):
        return F.nll_loss(
            self.network(batch[0]).log_softmax(-1, torch.promote_types(self.dtype, torch.float32)),
            batch[1],
        )

    def validation_step(self, batch):
        self.log("val/loss", self.training_step(batch), batch_size=len(batch[1]))

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(parameter_groups(self, None), lr=0.05, fused=True)
        if not self.scheduler:
            return optimizer
        schedule = {"scheduler": build(self.scheduler, optimizer), "monitor": "val/loss"}
        return {"optimizer": optimizer, "lr_scheduler": schedule | self.schedule}


@pytest.fixture(autouse=True)
def quickly(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    torch.use_deterministic_algorithms(False)
    torch.backends.cudnn.benchmark = False
    torch.autograd.set_detect_anomaly(False)


def our_run(trainer=None, **settings):
    Trace.events.clear()
    trainer = TRAINER | (trainer or {})
    trainer["callbacks"] = [*trainer.get("callbacks", []), TRACE]
    base = {"model.network_options": NETWORK, "data.noise": 0, "optimizer.lr": 0.05}
    base |= {"model.pool_lr": None, "finetune.start_epoch": None, "trainer": trainer}
    return rankpool.fit("digits", base | settings)


def plain_events(trainer=None, scheduler=None, **schedule):
    Trace.events.clear()
    options = arguments_for(L.Trainer, TRAINER | (trainer or {}))
    options["callbacks"] = [*options.get("callbacks", []), Trace()]
    data = Digits(batch_size=64, training_seed=0)
    L.Trainer(**options).fit(Stock(data, scheduler, schedule), data)
    return list(Trace.events)


def assert_true_to_lightning(trainer, scheduler=None, **schedule):
    """Return the run."""
    if isinstance(trainer, Refused):
        with pytest.raises(InputError) as refusal:
            our_run(trainer)
        assert "\n" not in str(refusal.value)
        assert len(Trace.events) <= 1  # no step was taken
        return None
    interval = {"model.scheduler_interval": schedule.get("interval", "epoch")}
    run = our_run(trainer, lr_scheduler=scheduler, **interval)
    ours = list(Trace.events)
    assert len(ours) > 2
    assert ours == plain_events(trainer, scheduler, **schedule)
    return run


def of(module, name, /, **arguments):
    return {"class_path": f"{module}.{name}", "init_args": arguments}


def callback(name, trainer=None, /, **arguments):
    return {"callbacks": [of("lightning.pytorch.callbacks", name, **arguments)], **(trainer or {})}


NEVER_IMPROVES = callback("EarlyStopping", monitor="val/loss", patience=1, min_delta=9)
ARGUMENTS = {
    "accelerator": [{"accelerator": "cpu"}, Refused(accelerator="abacus")],
    "accumulate_grad_batches": [{"accumulate_grad_batches": 2}],
    "barebones": [Refused(barebones=True)],
    "benchmark": [{"benchmark": True}],
    "callbacks": [NEVER_IMPROVES],
    "check_val_every_n_epoch": [
        {"check_val_every_n_epoch": 3},
        {"check_val_every_n_epoch": None, "val_check_interval": 7},
    ],
    "default_root_dir": [{"default_root_dir": "elsewhere"}],
    "detect_anomaly": [{"detect_anomaly": True}],
    "deterministic": [{"deterministic": True}],
    "devices": [Refused(devices=0)],  # test_ddp.py has several
    "enable_autolog_hparams": [{"enable_autolog_hparams": False, **CSV}],
    "enable_checkpointing": [{"enable_checkpointing": True}, Refused(enable_checkpointing=False)],
    "enable_model_summary": [{"enable_model_summary": True}],
    "enable_progress_bar": [{"enable_progress_bar": True}],
    "fast_dev_run": [{"fast_dev_run": 2}],
    "gradient_clip_algorithm": [{"gradient_clip_algorithm": "value", "gradient_clip_val": 0.01}],
    "gradient_clip_val": [{"gradient_clip_val": 0.1}],
    "inference_mode": [{"inference_mode": False}],
    "limit_predict_batches": [{"limit_predict_batches": 1}],
    "limit_test_batches": [{"limit_test_batches": 0}],
    "limit_train_batches": [{"limit_train_batches": 1}, {"limit_train_batches": 0.1}],
    "limit_val_batches": [{"limit_val_batches": 1}, {"limit_val_batches": 0}],
    "log_every_n_steps": [{"log_every_n_steps": 1, **CSV}],
    "logger": [CSV],
    "max_epochs": [{"max_epochs": 1}, {"max_epochs": -1, **NEVER_IMPROVES}],
    "max_steps": [{"max_steps": 7}, {"max_steps": 12, "max_epochs": None}],
    "max_time": [{"max_time": "00:01:00:00"}],
    "min_epochs": [{"min_epochs": 3, **NEVER_IMPROVES}],
    "min_steps": [{"min_steps": 13, **NEVER_IMPROVES}],
    "model_registry": [Refused(model_registry="team/model")],
    "num_nodes": [Refused(num_nodes=0)],
    "num_sanity_val_steps": [{"num_sanity_val_steps": 2}],
    "overfit_batches": [{"overfit_batches": 2}],
    "plugins": [{"plugins": [of("lightning.pytorch.plugins.io", "TorchCheckpointIO")]}],
    "precision": [{"precision": "64-true"}, {"precision": "bf16-mixed"}],
    "profiler": [{"profiler": "simple"}],
    "reload_dataloaders_every_n_epochs": [{"reload_dataloaders_every_n_epochs": 1}],
    "strategy": [
        {"strategy": of("lightning.pytorch.strategies", "SingleDeviceStrategy")},
        Refused(strategy="ddp_spawn"),
    ],
    "sync_batchnorm": [{"sync_batchnorm": True}],
    "use_distributed_sampler": [{"use_distributed_sampler": True}],
    "val_check_interval": [
        {"val_check_interval": 0.5},
        {"val_check_interval": 3},
        Refused(val_check_interval=9),
    ],
}


@pytest.mark.parametrize("name", inspect.signature(L.Trainer).parameters)
def test_trainer_argument(name):
    for example in ARGUMENTS[name]:
        assert_true_to_lightning(example)


def count(batch):
    return len(batch[1])


def halve_weights(trainer, module):
    next(module.parameters()).data /= 2


def tenth_each(epoch):
    return 0.1**epoch


BAR = {"enable_progress_bar": True}
CALLBACKS = {
    "BackboneFinetuning": Refused(callback("BackboneFinetuning")),  # the tasks have no `backbone`
    "BaseFinetuning": Refused(callback("BaseFinetuning")),  # abstract
    "BasePredictionWriter": callback("BasePredictionWriter"),
    "BatchSizeFinder": Refused(callback("BatchSizeFinder")),
    "Callback": callback("Callback"),
    "Checkpoint": callback("Checkpoint"),
    "DeviceStatsMonitor": callback("DeviceStatsMonitor", CSV, cpu_stats=False),
    "EarlyStopping": NEVER_IMPROVES,
    "EMAWeightAveraging": callback("EMAWeightAveraging", decay=0.5),
    "GradientAccumulationScheduler": callback("GradientAccumulationScheduler", scheduling={1: 2}),
    "LambdaCallback": callback("LambdaCallback", on_train_epoch_end=f"{__name__}.halve_weights"),
    "LearningRateFinder": callback("LearningRateFinder", {"max_epochs": 8}, num_training_steps=30),
    "LearningRateMonitor": callback("LearningRateMonitor", CSV),
    "ModelCheckpoint": callback("ModelCheckpoint", monitor="val/loss", save_last=True),
    "ModelPruning": callback("ModelPruning", pruning_fn="l1_unstructured", amount=0.1),
    "ModelSummary": callback("ModelSummary"),
    "OnExceptionCheckpoint": callback("OnExceptionCheckpoint", dirpath="."),
    "ProgressBar": callback("ProgressBar", BAR),
    "RichModelSummary": callback("RichModelSummary"),
    "RichProgressBar": callback("RichProgressBar", BAR),
    "SpikeDetection": callback("SpikeDetection"),
    "StochasticWeightAveraging": callback(
        "StochasticWeightAveraging", swa_lrs=0.01, swa_epoch_start=2
    ),
    "ThroughputMonitor": callback("ThroughputMonitor", CSV, batch_size_fn=f"{__name__}.count"),
    "Timer": callback("Timer", duration={"hours": 1}),
    "TQDMProgressBar": callback("TQDMProgressBar", BAR),
    "WeightAveraging": callback("WeightAveraging"),
}


@pytest.mark.parametrize("name", L.callbacks.__all__)
def test_callback(name):
    assert_true_to_lightning(CALLBACKS[name])


def scheduler(name, /, **arguments):
    return of(
        "torch.optim.swa_utils" if name == "SWALR" else "torch.optim.lr_scheduler",
        name,
        **arguments,
    )


class Untyped(lr_scheduler.LRScheduler):
    def __init__(self, opt, steps, floor=0):
        self.steps, self.floor = steps, floor
        super().__init__(opt)

    def get_lr(self):
        return [self.floor + rate * (1 - self.last_epoch / self.steps) for rate in self.base_lrs]


TWO = [scheduler("LinearLR", total_iters=2), scheduler("ExponentialLR", gamma=0.5)]
LISTED = scheduler("CyclicLR", base_lr=0.005, max_lr=[0.05, 0.2], step_size_up=1)
SCHEDULERS = {
    "ChainedScheduler": {"schedulers": TWO},
    "ConstantLR": {"total_iters": 2},
    "CosineAnnealingLR": {"T_max": 4},
    "CosineAnnealingWarmRestarts": {"T_0": 2},
    "CyclicLR": {"base_lr": 0.005, "max_lr": 0.05, "step_size_up": 2},
    "ExponentialLR": {"gamma": 0.5},
    "LambdaLR": {"lr_lambda": f"{__name__}.tenth_each"},
    "LinearLR": {"total_iters": 2},
    "MultiplicativeLR": {"lr_lambda": f"{__name__}.tenth_each"},
    "MultiStepLR": {"milestones": [1, 3]},
    "OneCycleLR": {"max_lr": 0.05, "total_steps": 20},
    "PolynomialLR": {"total_iters": 4},
    "ReduceLROnPlateau": {"patience": 0, "threshold": 0.9},
    "SequentialLR": {"schedulers": TWO, "milestones": [2]},
    "StepLR": {"step_size": 2},
    "SWALR": {"swa_lr": 0.01, "anneal_epochs": 2},
}
TORCH_SCHEDULERS = [
    name
    for module in (lr_scheduler, swa_utils)
    for name in module.__all__
    if name != "LRScheduler"
    and lr_scheduler.LRScheduler in getattr(vars(module)[name], "__mro__", ())
]


@pytest.mark.parametrize("name", [*TORCH_SCHEDULERS, "Untyped"])
def test_scheduler(name):
    config = (
        scheduler(name, **SCHEDULERS[name])
        if name != "Untyped"
        else of(__name__, name, steps=9, floor=0.001)
    )
    interval = "step" if name == "OneCycleLR" else "epoch"
    rates = assert_true_to_lightning({}, config, interval=interval).metrics["lr/network"]
    assert rates.nunique() > 1
    if name != "Untyped":  # whose floor is the same for both groups
        settings = {"lr_scheduler": config, "model.scheduler_interval": interval}
        rows = our_run(**settings, **{"model.pool_lr": 0.5}).metrics
        assert list(rows["lr/network"]) == list(rates)
        assert list(rows["lr/pool"]) == pytest.approx(list(10 * rates))


@pytest.mark.parametrize(
    "settings",
    [
        {"lr_scheduler": LISTED},
        {"lr_scheduler": scheduler("SequentialLR", schedulers=[TWO[0], LISTED], milestones=[2])},
        {"trainer": CALLBACKS["LearningRateFinder"]},
    ],
)
def test_what_sets_every_rate_replaces_the_poolings_default_but_not_a_chosen_one(settings):
    def rates(pool_lr):
        run = our_run(**settings, **{"model.pool_lr": pool_lr})
        assert run.result["pool_lr"] is None
        return list(run.metrics["lr/pool"])

    assert rates("auto") == rates(None)
    with pytest.raises(InputError, match="pool_lr"):
        rates(0.01)


def test_a_plateau_is_judged_once_for_each_validation():
    plateau = scheduler("ReduceLROnPlateau", **SCHEDULERS["ReduceLROnPlateau"])
    run = assert_true_to_lightning(
        {"check_val_every_n_epoch": 2, "max_epochs": 6}, plateau, frequency=2
    )
    assert list(run.metrics["lr/network"]) == [0.05] * 4 + [0.005] * 2
    with pytest.raises(InputError, match="needs validation"):
        our_run({"limit_val_batches": 0}, lr_scheduler=plateau)


class Scores(L.Callback):
    seen: ClassVar[list] = []

    def on_validation_end(self, trainer, module):
        if trainer.state.fn == "fit":
            self.seen.append((module.results["accuracy"], -module.results["loss"]))


@pytest.mark.parametrize("interval", [0.5, 2, 3])
@pytest.mark.parametrize("averaged", [False, True])
def test_the_best_of_all_validations_is_tested(interval, averaged):
    Scores.seen.clear()
    extra = CALLBACKS["EMAWeightAveraging"]["callbacks"] * averaged
    trainer = {
        "val_check_interval": interval,
        "callbacks": [*extra, {"class_path": f"{__name__}.Scores"}],
    }
    run = our_run(trainer, **{"optimizer.lr": 1.0})
    assert (run.result["val"]["accuracy"], -run.result["val"]["loss"]) == max(Scores.seen)
    assert run.metrics["val/acc"].notna().all()


@pytest.mark.parametrize("batch_norm", [False, True])
def test_the_stochastic_weight_average_is_what_is_tested(batch_norm):
    run = our_run(
        CALLBACKS["StochasticWeightAveraging"], **{"model.network_options.batch_norm": batch_norm}
    )
    last = torch.load(run.path / "checkpoints/last.ckpt", weights_only=True)
    average = last["callbacks"]["StochasticWeightAveraging"]["average_model_state"]
    names = [name for name, _ in run.model.named_parameters()]
    assert_same_weights([weights(run.path, "best")[n] for n in names], [average[n] for n in names])


def test_the_profiler_reports(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("lightning.pytorch"), "propagate", True)
    our_run({"profiler": "simple"})
    assert "run_training_epoch" in caplog.text


def test_a_metric_that_does_not_exist_is_named():
    with pytest.raises(InputError, match=r"`val_loss` which is not available.*`val/loss`"):
        our_run(callback("EarlyStopping", monitor="val_loss"))


def test_a_model_checkpoint_leaves_the_runs_own_files_alone():
    run = our_run(callback("ModelCheckpoint", filename="best", monitor="val/loss", mode="max"))
    assert run.result["val"]["accuracy"] == pytest.approx(run.metrics["val/acc"].max())
    assert list(run.path.glob("lightning/**/best.ckpt"))


class KeepsAnObject(L.Callback):
    def state_dict(self):
        return {"mine": Refused(a=1)}


def test_a_callbacks_state_cannot_lose_a_finished_run():
    run = our_run({"callbacks": [{"class_path": f"{__name__}.KeepsAnObject"}]})
    assert run.result["test"]["count"] == 64
    with pytest.raises(InputError, match=r"needs code to load: .*Refused"):
        run.predict([])
