"""Running a small study, and making up the folder of one."""

import json

import yaml

from rankpool.cli import main
from rankpool.studies.folder import Run, Study
from rankpool.studies.plan import Cell, Plan
from tests.helpers import QUICK

IN_PROCESS = ["--workers=0", "--threads=1", "--trainer.logger=false", "--trainer.accelerator=cpu"]


def study_args(folder, *args):
    return ["study", *map(str, args), f"--out={folder}", *IN_PROCESS, *QUICK]


def study(folder, *args):
    main(study_args(folder, *args))


def write_yaml(path, content):
    path.write_text(yaml.safe_dump(content, sort_keys=False))
    return path


def made_up_study(path, cells, select_by=None):
    """Each cell is (arm, grid, outcomes), and then its experiment if there are several.

    An outcome is a status, a test accuracy, (val, test), or those and their balanced forms.
    """
    plan = Plan("made_up", [], experiments={name: {} for cell in cells for name in cell[3:]})
    for arm, grid, outcomes, *experiment in cells:
        cell = Cell(arm, {"model.pool": "awp"}, grid, list(range(len(outcomes))), *experiment)
        plan.cells.append(cell)
        for seed, outcome in enumerate(outcomes):
            run = Run(cell, seed, path)
            if outcome in ("diverged", "failed"):
                run.record_failure(outcome, f"It <b>{outcome}</b>.")
            elif outcome != "unfinished":
                scores = outcome if isinstance(outcome, tuple) else (outcome, outcome)
                _write_run(run, (select_by or {}).get(cell.experiment), *scores)
    Study(path, plan, 1, {cell.series: 20 for cell in plan.cells}).write()
    return path


def _write_run(run, select_by, val, test, *balanced):
    shifts = {f"shift{n}_{k}": test - 0.1 * n for n in (1, 2) for k in ("accuracy", "consistency")}
    result = {
        "format": 1,
        "val": {"accuracy": val, "loss": 1 - val, "count": 100},
        "test": {"accuracy": test, "loss": 1 - test, "count": 200} | shifts,
        "pretrained": {"test": {"accuracy": 0.8, "loss": 0.2}},
        "parameters": 1000,
        "rank_weights": {"pool1": [0.75, 0.25]},
        "rank_positions": {"pool1": 0.5},
        "time": {"epoch_seconds": [9.0, 1.0, 1.0]},
    }
    config = {"name": "digits", "trainer": {"max_epochs": 3}, "finetune": {"start_epoch": 1}}
    config |= {"model": {"select_by": select_by}} if select_by else {}
    for split, score in zip(("val", "test"), balanced, strict=False):
        result[split]["balanced_accuracy"] = score
    files = {
        "result.json": json.dumps(result),
        "config.yaml": yaml.safe_dump(config | {"seed_everything": run.seed}),
        "metrics.csv": "epoch,train/loss,val/loss,val/acc\n"
        + "".join(f"{epoch},{3 - epoch},{3 - epoch},{val}\n" for epoch in range(3)),
        "rank_weights.csv": "epoch,layer,parameter,rank,value\n"
        + "".join(f"{e},pool1,weights,1,0.75\n{e},pool1,weights,2,0.25\n" for e in range(-1, 3)),
    }
    run.folder.path.mkdir(parents=True)
    for name, text in files.items():
        (run.folder.path / name).write_text(text)
