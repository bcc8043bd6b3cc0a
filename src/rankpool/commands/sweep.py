"""`rankpool sweep`."""

import argparse
import shlex

from rankpool.errors import require_at_least
from rankpool.runs.shipped import shipped_names
from rankpool.studies.launch import add_launch_options, finish, launched, split_file, study_path


def main(args: list[str]) -> None:
    parser = argparse.ArgumentParser(
        "rankpool sweep",
        usage="%(prog)s FILE [options] [flags of `rankpool fit`]",
        description="Run the file that `wandb sweep` takes, with no account. Run again, it "
        "continues. Flags that are not listed here go to every trial.",
        epilog=f"FILE is a sweep file, or one of: {', '.join(shipped_names('sweep'))}.",
        allow_abbrev=False,
    )
    parser.add_argument("--count", type=int, help="trials in all; by default the file's run_cap")
    add_launch_options(parser)
    options, rest = parser.parse_known_args(args)
    file, flags = split_file(rest)
    if file is None:
        parser.error("give a sweep file")
    require_at_least(1, count=options.count)
    from rankpool.studies.plan import as_flags
    from rankpool.studies.sweep import Sweep, runs_in

    sweep = Sweep.read(file, flags)
    if "early_terminate" in sweep.config:
        print("early_terminate needs W&B's server: here every trial runs to its end.")
    path, limit = study_path(options, sweep.base.name), sweep.limit(options.count)
    with launched(options, path, limit, limit) as conductor:
        sweep.execute(conductor, limit)
    ending = ""
    if best := sweep.best(path):
        run, value = best
        ending = (
            f"Best {sweep.metric}: {value:.4f}, with {shlex.join(as_flags(sweep.trial_of(run)))}"
        )
    finish(path, runs_in(path), ending)
