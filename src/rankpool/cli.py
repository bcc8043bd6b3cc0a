"""The `rankpool` command. Each subcommand imports what it needs, so that help comes at once."""

import argparse
import pkgutil
import sys
from collections.abc import Sequence

from rankpool import __version__
from rankpool.errors import DivergedError, InputError, passed_through

# Name: (its module in rankpool.commands, help).
COMMANDS = {
    "fit": ("fit", "train and test an experiment; with no flags, the digits one"),
    "validate": ("fit", "score a run on its validation split"),
    "test": ("fit", "score a run on its test split"),
    "episodes": ("episodes", "score a few-shot run or study at several ways and shots"),
    "inspect": ("inspect", "draw what a run's pooling has learned"),
    "predict": ("predict", "label image files with a run"),
    "export": ("predict", "write a run's network as ONNX or as a torch.export program"),
    "study": ("study", "compare poolings over several seeds, and give a verdict"),
    "sweep": ("study", "run a W&B sweep file on this machine, with no account"),
    "report": ("study", "write a study's tables, figures and page"),
    "pools": ("pools", "list the pooling methods"),
    "check": ("check", "test the kernels and replay on this machine, and time the layer"),
}


def main(args: Sequence[str] | None = None) -> None:
    args = list(sys.argv[1:] if args is None else args)
    parser = argparse.ArgumentParser(
        "rankpool",
        description="Train and compare pooling methods, Adaptive Weighted Pooling among them.",
        epilog="`rankpool COMMAND --help` lists a command's options.",
    )
    parser.add_argument("--version", action="version", version=f"rankpool {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (_, summary) in COMMANDS.items():
        commands.add_parser(name, help=summary)
    command = parser.parse_args(args[:1] or ["--help"]).command
    try:
        pkgutil.resolve_name(f"rankpool.commands.{COMMANDS[command][0]}:{command}")(args[1:])
    except (InputError, DivergedError, OSError) as error:
        if isinstance(error, OSError) and "user" in passed_through(error):
            raise
        parser.exit(1, f"rankpool {command}: error: {error}\n")
    except KeyboardInterrupt:
        parser.exit(130)
