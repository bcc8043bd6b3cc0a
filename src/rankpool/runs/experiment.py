"""From command-line arguments to a resolved config, and from that to Lightning's objects."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import yaml
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import ProgressBar
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.plugins import CheckpointIO
from lightning.pytorch.utilities import LightningEnum
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from rankpool.callbacks import PretrainThenFinetune
from rankpool.callbacks.progress import EpochProgress
from rankpool.data import ImageData
from rankpool.data.folders.listing import IMAGE_SUFFIXES
from rankpool.errors import InputError
from rankpool.runs.checkpoint_io import SafeCheckpointIO
from rankpool.runs.config_errors import explain
from rankpool.runs.config_files import with_config_files
from rankpool.runs.sync_norm import CPUSyncBatchNorm
from rankpool.runs.tracking import Tracking
from rankpool.tasks import Task

TRAINER_DEFAULTS = {
    "devices": 1,  # every device adds a batch to each step, so using more is a choice
    "max_epochs": 20,
    "num_sanity_val_steps": 0,
    "enable_model_summary": False,
    "use_distributed_sampler": False,  # the DataModules divide the data themselves
}
# Made absolute, so that the saved config works from any folder.
PATH_SETTINGS = ("data.init_args.root", "finetune.weights_from", "finetune.pool_weights_from")
# Some of Lightning's callbacks give a text argument an enum as its default, and configs are saved.
yaml.SafeDumper.add_multi_representer(
    LightningEnum, lambda dumper, member: dumper.represent_str(member.value)
)


class Experiment(LightningCLI):
    """Parses the arguments of `rankpool fit`. Nothing is built until `assemble`."""

    model: Task
    datamodule: ImageData
    finetune: PretrainThenFinetune
    tracking: Tracking

    def __init__(self, args: Sequence[str], command: str = "fit") -> None:
        super().__init__(
            Task,
            ImageData,
            subclass_mode_model=True,
            subclass_mode_data=True,
            parser_kwargs={
                "prog": f"rankpool {command}",
                "exit_on_error": False,
                "allow_abbrev": False,
            },
            args=list(args),
            run=False,
            save_config_callback=None,
            auto_configure_optimizers=False,  # it would put the pooling in the network's group
            load_from_checkpoint_support=False,
        )

    def add_default_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        add = parser.add_argument
        add("--name", type=str, default="digits", help="By default the first config's name.")
        add("--seed_everything", type=int, default=0, help="Decides weights and data order.")
        add("--run_dir", type=str | None, help="By default runs/<name>/<time>.")
        add("--resume", type=str | None, help="Continue this run folder from its last epoch.")
        add("--ckpt_path", type=str | None, help="Continue this checkpoint in a new run folder.")
        add("--plugins", nargs="*", default=[], help="Modules or .py files to import first.")

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_lightning_class_args(Trainer, "trainer")
        parser.set_defaults({f"trainer.{key}": value for key, value in TRAINER_DEFAULTS.items()})
        # Their defaults are config_files.DEFAULT_CLASSES.
        parser.add_subclass_arguments(Task, "model", required=True)
        parser.add_subclass_arguments(ImageData, "data", required=True)

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_optimizer_args()
        parser.add_lr_scheduler_args()
        for key in ("optimizer", "lr_scheduler"):
            parser.link_arguments(key, f"model.init_args.{key}", compute_fn=_as_plain_data)
        parser.add_class_arguments(PretrainThenFinetune, "finetune")
        parser.add_class_arguments(Tracking, "wandb")

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        try:
            self.config = parser.parse_args(with_config_files(args))
        except argparse.ArgumentError as error:
            raise InputError(explain(error, parser)) from None
        if not 0 <= self.config.seed_everything < 2**32:
            raise InputError(f"The seed must be from 0 to 2^32 - 1, not {self.seed}")
        for key in PATH_SETTINGS:
            if self.config.get(key):
                self.config[key] = _absolute(self.config[key])
        if any(arg.startswith("--data.root") for arg in args):
            _refuse_ignored_images(self.config.data)
        plugins = self.config.plugins
        self.config.plugins = [_absolute(p) if p.endswith(".py") else p for p in plugins]

    def instantiate_classes(self) -> None:
        """Left to `assemble`, so that a config can be resolved without building anything."""

    @property
    def seed(self) -> int:
        return self.config.seed_everything

    @property
    def run_name(self) -> str:
        return f"{self.config.name}-{self.config.model.init_args.pool}-{self.seed}"

    def settings(self) -> dict[str, Any]:
        """The resolved config as plain data, without what only says where this run goes."""
        settings = yaml.safe_load(self.parser.dump(self.config, skip_unset=False))
        return {k: v for k, v in settings.items() if k not in ("run_dir", "resume", "ckpt_path")}

    def assemble(self) -> None:
        """Create the task, the DataModule and the schedule. No data is read."""
        torch.manual_seed(self.seed)  # the task and the data take their seed from here
        try:
            self.config_init = self.parser.instantiate(self.config)
        except ValueError as error:  # a constructor has refused its arguments
            raise InputError(str(error)) from error
        self.model, self.datamodule = self.config_init.model, self.config_init.data
        self.finetune, self.tracking = self.config_init.finetune, self.config_init.wandb

    def prepare(self) -> None:
        """Read the data and build the network, so that a bad setting is refused before a run."""
        self.assemble()
        if self.config.trainer.fast_dev_run and self.finetune.start_epoch:
            self.finetune.start_epoch = 0
        self.finetune.check_schedule(self.config.trainer.max_epochs)
        self.model.build_for(self.datamodule)
        interval, steps = self.config.trainer.val_check_interval, self.datamodule.loader("train")
        by_epoch = self.config.trainer.check_val_every_n_epoch is not None
        if by_epoch and isinstance(interval, int) and interval > len(steps):
            raise InputError(
                f"trainer.val_check_interval is {interval}, but an epoch has {len(steps)} steps"
            )
        self.model.create_optimization()

    def create_trainer(self, callbacks: Sequence[Callback] = (), **overrides: Any) -> Trainer:
        options = dict(vars(self.config_init.trainer)) | overrides
        options["callbacks"] = [*_as_list(options["callbacks"]), *callbacks]
        has_bar = any(isinstance(callback, ProgressBar) for callback in options["callbacks"])
        if options["enable_progress_bar"] is not False and not has_bar:
            options["callbacks"].append(EpochProgress())
        options["plugins"] = _as_list(options["plugins"])
        if not any(isinstance(plugin, CheckpointIO) for plugin in options["plugins"]):
            options["plugins"].append(SafeCheckpointIO())
        if options["accelerator"] in ("auto", "gpu", "cuda") and torch.cuda.is_available():
            if options["precision"] is None and torch.cuda.is_bf16_supported(False):
                options["precision"] = "bf16-mixed"
            if options["benchmark"] is None:
                options["benchmark"] = not options["deterministic"]
        elif options["sync_batchnorm"]:
            options["plugins"].append(CPUSyncBatchNorm())
        try:
            trainer = Trainer(**options)
        except (ValueError, MisconfigurationException) as error:
            raise InputError(f"Cannot build the trainer: {error}") from error
        if getattr(trainer.strategy, "_start_method", "popen") != "popen":
            raise InputError(
                "A strategy that spawns or forks does not return its workers' state. "
                "Use --trainer.strategy=ddp."
            )
        return trainer


def _refuse_ignored_images(data: Any) -> None:
    """Someone who points the default experiment at their images must not get the digits' score."""
    if data.class_path.endswith(".Digits"):
        root = Path(data.init_args.root)
        files = (path for pattern in ("*/*", "*/*/*") for path in root.glob(pattern))
        if any(path.suffix.lower() in IMAGE_SUFFIXES for path in files):
            raise InputError(
                f"{root} holds images, but this experiment uses the built-in digits. "
                "To train on a folder, use --config folder."
            )


def _as_plain_data(value: Any) -> Any:
    """What a checkpoint can hold and still load with `weights_only`."""
    return value and value.as_dict()


def _absolute(path: str) -> str:
    return str(Path(path).expanduser().absolute())


def _as_list(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list) else [value]
