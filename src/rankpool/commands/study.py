"""`rankpool study`."""

import argparse

from rankpool.runs.shipped import shipped_names
from rankpool.studies.launch import add_launch_options, finish, launched, split_file, study_path


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "rankpool study",
        usage="%(prog)s [FILE] [options] [flags of `rankpool fit`]",
        description="Run every arm at every grid value on every seed, and report which arm is "
        "better. Run again, it does only what is missing. Flags that are not listed here, such "
        "as --trainer.max_epochs, go to every run.",
        epilog=f"FILE is a study file, or one of: {', '.join(shipped_names('study'))}.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("-c", "--config", action="append", help="the experiment; by default digits")
    add(
        "--pools",
        "--arms",
        metavar="A,B,...",
        help="poolings, or arms of FILE; the first is the baseline. By default max,avg,awp",
    )
    add("--seeds", help="a count (by default 5), a range such as 10-14, or a list such as 3,4,7")
    add(
        "--grid",
        action="append",
        default=[],
        metavar="SETTING=A,B,...",
        help="values to try for each arm, such as optimizer.lr=1e-4,1e-3; the best on validation "
        "data stands for the arm",
    )
    add("--note", help="a sentence for the top of the report")
    add("--dry_run", action="store_true", help="check the arms and list the missing runs")
    add_launch_options(parser)
    return parser


def main(args: list[str]) -> None:
    options, rest = _parser().parse_known_args(args)
    from rankpool.studies.execute import missing_runs
    from rankpool.studies.folder import runs_of
    from rankpool.studies.study_file import create_plan

    file, flags = split_file(rest)
    plan = create_plan(
        file, options.config, options.pools, options.grid, options.seeds, flags, options.note
    )
    path = study_path(options, plan.name)
    runs, missing = runs_of(plan, path), missing_runs(plan, path)
    with launched(options, path, len(runs), 0 if options.dry_run else len(missing)) as conductor:
        print(f"Checking {len(plan.cells)} configuration(s).", flush=True)
        if options.dry_run:
            conductor.check(plan)
            print(*(run.label for run in missing), sep="\n")
            print(f"{len(missing)} of {len(runs)} run(s) are missing from {path}.")
            return
        conductor.execute(plan)
    finish(path, runs)
