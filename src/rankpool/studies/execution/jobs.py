"""What a worker is asked to do. Only these functions load Lightning, and only when called."""

import gc
import tempfile
import traceback
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock

from rankpool.config.settings import Config, Settings, as_list
from rankpool.errors import DivergedError, InputError
from rankpool.identity import Identity
from rankpool.signatures import keywords
from rankpool.studies.folder import Run
from rankpool.studies.plan import Cell, Plan


@dataclass
class Resolved:
    """A cell's whole config.

    Attributes:
        full_epochs: The length of its experiment before any override.
        pretraining: Equal for cells that pretrain alike, and None if it cannot be shared.
        defaults: The settings of its task and its data that are as their classes have them.
    """

    config: Config
    identity: Identity
    full_epochs: int | None
    pretraining: str | None
    defaults: Settings


def check_cells(plan: Plan, cells: list[Cell]) -> dict[str, Resolved]:
    """Build each cell's data, network and optimizer, and refuse what a run would refuse.

    Args:
        cells: Each comes after those that it starts from.
    """
    import torch

    from rankpool.config.resolve import resolve
    from rankpool.runs.fit import Training
    from rankpool.runs.pretraining import pretraining_identity
    from rankpool.runs.process import run_conditions
    from rankpool.tasks import FewShotTask

    needed = {source.folder for cell in cells for source in plan.sources(cell).values()}
    resolved = {}
    with tempfile.TemporaryDirectory() as scratch, run_conditions():
        # Untrained weights stand in for the runs that other arms will start from.
        stand_ins = {folder: Path(scratch, f"{index}.ckpt") for index, folder in enumerate(needed)}
        for cell in cells:
            sources = {key: stand_ins[source.folder] for key, source in plan.sources(cell).items()}
            configs, *layers = plan.layers(cell)
            try:
                layers += [sources, {"trainer.enable_progress_bar": False}]
                config = resolve(configs, *layers, defaults=plan.former_defaults.get(cell.series))
                _require_fit_for_study(cell, config)
                training = Training(config)
                task = training.task
                if plan.judge_by == "balanced_accuracy" and isinstance(task, FewShotTask):
                    raise InputError(
                        "few-shot runs have no balanced accuracy to judge by. Give the "
                        "experiments that have one `model.select_by: balanced_accuracy`."
                    )
            except InputError as error:
                raise InputError(f"The arm {cell.label} cannot run: {error}") from None
            if cell.folder in needed:
                torch.save(task.state_dict(), stand_ins[cell.folder])
            full_epochs = None
            with suppress(InputError):  # a file that is complete only with the study's settings
                full_epochs = resolve(configs, {"plugins": config.plugins}).trainer["max_epochs"]
            defaults = _at_default(config, model=task, data=training.data)
            resolved[cell.folder] = Resolved(
                config, training.identity, full_epochs, pretraining_identity(config, task), defaults
            )
    return resolved


def _at_default(config: Config, **sections: Any) -> Settings:
    return {
        key: config.flat[key]
        for section, built in sections.items()
        for name, default in keywords(built.__class__).defaults.items()
        if config.flat.get(key := f"{section}.{name}") is not None
        and as_list(config.flat[key]) == as_list(default)
    }


def _require_fit_for_study(cell: Cell, config: Config) -> None:
    if str(config.trainer["devices"]) != "1" or config.trainer["num_nodes"] != 1:
        raise InputError(
            "a study gives each run one device, and spreads the runs over all GPUs. Leave "
            "trainer.devices and trainer.num_nodes at 1, and choose GPUs with CUDA_VISIBLE_DEVICES."
        )
    if cell.grid and config.trainer["limit_val_batches"] == 0:
        raise InputError("grid values are chosen on validation data, and there would be none.")


def train(run: Run, config: Config, threads: int, pretrained: Path | None) -> None:
    """Start or continue a run. Its folder then says how it ended."""
    import torch

    from rankpool.runs.fit import Training
    from rankpool.runs.process import run_conditions

    folder, before = run.folder, torch.get_num_threads()
    folder.path.mkdir(parents=True, exist_ok=True)
    # A cluster job can outlive the command that submitted it, and meet its own repeat.
    with FileLock(folder.path / ".turn"), run_conditions():
        if run.status() in ("finished", "diverged"):
            return
        folder.failure.unlink(missing_ok=True)
        torch.set_num_threads(threads)
        try:
            # The study has judged any edit to the code, and its report will judge a later one.
            Training(config, folder if folder.config.exists() else None, accept_code=True).execute(
                pretrained
            )
        except DivergedError as error:
            run.record_failure("diverged", str(error))
        except Exception as error:  # one broken run must not end the study
            run.record_failure("failed", f"{type(error).__name__}: {error}", traceback.format_exc())
        finally:
            torch.set_num_threads(before)
        gc.collect()  # a Trainer is full of cycles, and would keep its data on the GPU
