"""What a worker is asked to do. Only these functions load Lightning, and only when called."""

import gc
import tempfile
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock

from rankpool.errors import DivergedError, InputError
from rankpool.runs.folder import RunFolder
from rankpool.runs.settings import flatten
from rankpool.studies.folder import Run
from rankpool.studies.plan import Cell, Plan, Settings


@dataclass
class Resolved:
    """A cell's whole config.

    Attributes:
        full_epochs: The length of its experiment before any override.
        pretraining: Equal for cells that pretrain alike, and None if it cannot be shared.
    """

    settings: Settings
    full_epochs: int | None
    pretraining: str | None


def check_cells(plan: Plan, cells: list[Cell]) -> dict[str, Resolved]:
    """Build each cell's data, network and optimizer, and refuse what a run would refuse.

    Args:
        cells: Each comes after those that it starts from.
    """
    from rankpool.runs.fit import check
    from rankpool.runs.pretraining import pretraining_identity

    needed = {source.folder for cell in cells for source in plan.sources(cell).values()}
    resolved, lengths = {}, {}
    with tempfile.TemporaryDirectory() as scratch:
        for cell in cells:
            sources = plan.sources(cell).items()
            stand_ins = [f"--{key}={Path(scratch, source.folder)}" for key, source in sources]
            arguments = [*plan.arguments(cell), *stand_ins]
            try:
                experiment = check(arguments)
                settings = flatten(experiment.settings())
                _require_fit_for_study(cell, settings)
            except InputError as error:
                raise InputError(f"The arm {cell.label} cannot run: {error}") from None
            if cell.folder in needed:
                _write_untrained(arguments, RunFolder(Path(scratch, cell.folder)))
            configs = tuple(plan.config_arguments(cell))
            if configs not in lengths:
                lengths[configs] = _full_epochs([*configs, "--plugins", *settings["plugins"]])
            identity = pretraining_identity(experiment)
            resolved[cell.folder] = Resolved(settings, lengths[configs], identity)
    return resolved


def _require_fit_for_study(cell: Cell, settings: Settings) -> None:
    if str(settings["trainer.devices"]) != "1" or settings["trainer.num_nodes"] != 1:
        raise InputError(
            "a study gives each run one device, and spreads the runs over all GPUs. Leave "
            "trainer.devices and trainer.num_nodes at 1, and choose GPUs with CUDA_VISIBLE_DEVICES."
        )
    if cell.grid and settings["trainer.limit_val_batches"] == 0:
        raise InputError("grid values are chosen on validation data, and there would be none.")


def _full_epochs(arguments: list[str]) -> int | None:
    from rankpool.runs.experiment import Experiment
    from rankpool.runs.quiet import quiet

    try:
        with quiet():
            return Experiment(arguments).config.trainer.max_epochs
    except InputError:  # the file is complete only with the study's settings
        return None


def _write_untrained(arguments: list[str], folder: RunFolder) -> None:
    """Stand in for a run that other arms start from, so that they can be checked now."""
    import torch

    from rankpool.runs.experiment import Experiment
    from rankpool.runs.quiet import quiet

    with quiet():
        experiment = Experiment(arguments)
        experiment.prepare()
    checkpoint: dict[str, Any] = {"state_dict": experiment.model.state_dict()}
    experiment.model.on_save_checkpoint(checkpoint)
    folder.checkpoint("best").parent.mkdir(parents=True)
    for name in ("best", "last"):
        torch.save(checkpoint, folder.checkpoint(name))


def train(
    run: Run, arguments: list[str], data_root: str | None, threads: int, pretrained: Path | None
) -> None:
    """Start or continue a run. Its folder then says how it ended."""
    from rankpool.runs.fit import fit

    folder = run.folder
    folder.path.mkdir(parents=True, exist_ok=True)
    # A cluster job can outlive the command that submitted it, and meet its own repeat.
    with FileLock(folder.path / ".turn"), _using_threads(threads):
        if run.status() in ("finished", "diverged"):
            return
        run.failure.unlink(missing_ok=True)
        if folder.config.exists():
            arguments = [f"--resume={folder.path}"]
            arguments += [f"--data.root={data_root}"] if data_root else []
        try:
            fit([*arguments, "--trainer.enable_progress_bar=false"], pretrained)
        except DivergedError as error:
            run.record_failure("diverged", str(error))
        except Exception as error:  # one broken run must not end the study
            run.record_failure("failed", f"{type(error).__name__}: {error}", traceback.format_exc())
    gc.collect()  # a Trainer is full of cycles, and would keep its data on the GPU


@contextmanager
def _using_threads(count: int) -> Iterator[None]:
    import torch

    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
