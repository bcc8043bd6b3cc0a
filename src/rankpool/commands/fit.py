"""`rankpool fit`."""

import shlex
import sys

from rankpool.commands.summary import print_rows, result_rows
from rankpool.runs.fit import Interrupted, fit
from rankpool.runs.tuning import tune_process


def main(args: list[str]) -> None:
    tune_process()
    try:
        run = fit(args)
    except Interrupted as stop:
        command = shlex.join(["rankpool", "fit", "--resume", str(stop.folder.path)])
        print(f"Stopped. To continue: {command}", file=sys.stderr)
        raise
    if run is not None:
        places = [("files", str(run.folder.path))]
        if run.wandb_url:
            places.append(("W&B", run.wandb_url))
        print_rows(result_rows(run.result) + places)
