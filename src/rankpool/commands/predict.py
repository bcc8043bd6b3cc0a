"""`rankpool predict`."""

import argparse
import csv
import sys
from pathlib import Path

from rankpool.errors import InputError
from rankpool.files import as_cell, write_table


def run_parser(command: str, description: str) -> argparse.ArgumentParser:
    """A parser with the flags that load a run."""
    parser = argparse.ArgumentParser(
        f"rankpool {command}", description=description, allow_abbrev=False
    )
    parser.add_argument("--run", required=True, help="the run folder")
    parser.add_argument("--ckpt_path", help="a checkpoint; by default the run's best")
    parser.add_argument(
        "--plugins",
        nargs="*",
        default=[],
        help="modules or .py files with the run's own network, pooling or task",
    )
    return parser


def main(args: list[str]) -> None:
    parser = run_parser("predict", "Label image files with a trained network.")
    add = parser.add_argument
    add("--images", required=True, nargs="+", help="files, or folders to search recursively")
    add("--support", help="for a few-shot run: examples, in a folder for each class")
    add("--out", type=Path, help="the .csv file to write; by default the table is printed")
    add("--skip_bad_files", action="store_true", help="leave unreadable files without a label")
    add("--device", help="such as cpu or cuda:1; by default a CUDA device, if there is one")
    flags = parser.parse_args(args)
    if flags.out and flags.out.suffix.lower() != ".csv":
        raise InputError(f"--out must be a .csv file, not {flags.out}")

    from rankpool.data.folders.listing import printable
    from rankpool.runs.loading import Prediction, load_run

    run = load_run(flags.run, flags.plugins, flags.ckpt_path, flags.device)
    predictions = run.predictions(flags.images, flags.support, flags.skip_bad_files)
    rows = [Prediction._fields, *(row._replace(path=printable(row.path)) for row in predictions)]
    if flags.out:
        write_table(flags.out.expanduser(), rows)
        labelled = sum(row.label is not None for row in predictions)
        print(f"Labelled {labelled:,} images: {flags.out}")
    else:
        csv.writer(sys.stdout, lineterminator="\n").writerows(map(as_cell, row) for row in rows)
