"""`rankpool inspect`."""

from pathlib import Path

import rankpool
from rankpool.commands.predict import run_parser


def inspect(args: list[str]) -> None:
    parser = run_parser(
        "inspect", "Draw what a run's pooling layers have learned, and what they do."
    )
    add = parser.add_argument
    add("--images", nargs="+", default=[], help="files or folders, to draw each layer's output for")
    add("--out", type=Path, required=True, help="the folder to write the pictures in")
    flags = parser.parse_args(args)

    from rankpool.data.folders.listing import printable
    from rankpool.inference.inspect import inspect_run

    run = rankpool.load_run(flags.run, flags.plugins, flags.ckpt_path, device="cpu")
    for path in inspect_run(run, flags.out, flags.images):
        print(printable(str(path)))
