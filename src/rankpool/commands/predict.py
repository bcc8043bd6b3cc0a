"""`rankpool predict` and `export`."""

import argparse
import csv
import sys
from pathlib import Path

import rankpool
from rankpool.commands.summary import print_rows
from rankpool.errors import InputError
from rankpool.files import as_cell, write_table


def run_parser(command: str, description: str) -> argparse.ArgumentParser:
    """A parser with the flags that load a run."""
    parser = argparse.ArgumentParser(
        f"rankpool {command}", description=description, allow_abbrev=False
    )
    parser.add_argument("--run", required=True, help="the run folder")
    parser.add_argument("--ckpt_path", help="a checkpoint; by default the run's best")
    code = "modules or .py files with the run's own network, pooling or task"
    parser.add_argument("--plugins", nargs="*", default=[], help=code)
    return parser


def predict(args: list[str]) -> None:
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
    from rankpool.inference.run import Prediction

    run = rankpool.load_run(flags.run, flags.plugins, flags.ckpt_path, flags.device)
    predictions = run.predictions(flags.images, flags.support, flags.skip_bad_files)
    rows = [Prediction._fields, *(row._replace(path=printable(row.path)) for row in predictions)]
    if flags.out:
        write_table(flags.out.expanduser(), rows)
        labelled = sum(row.label is not None for row in predictions)
        print(f"Labelled {labelled:,} images: {flags.out}")
    else:
        csv.writer(sys.stdout, lineterminator="\n").writerows(map(as_cell, row) for row in rows)


def export(args: list[str]) -> None:
    parser = run_parser("export", "Write a trained network as a file that runs without rankpool.")
    parser.add_argument("--out", required=True, help="a .onnx file, or a .pt2 for torch.export")
    flags = parser.parse_args(args)

    from rankpool.inference.export import export_run, input_shape

    run = rankpool.load_run(flags.run, flags.plugins, flags.ckpt_path, device="cpu")
    difference = export_run(run, flags.out)
    output = f"log_probs (batch, {len(run.classes)}), for the classes in the file's metadata"
    print_rows(
        [
            ("file", flags.out),
            (
                "input",
                "images (batch, {}, {}, {}), float32, with full white as 1".format(
                    *input_shape(run)
                ),
            ),
            ("resize", f"{run.spec.resize} images of another aspect ratio"),
            ("output", "embeddings (batch, features) of the encoder" if run.few_shot else output),
            ("checked", f"within {difference:.1e} of the run's network"),
        ]
    )
