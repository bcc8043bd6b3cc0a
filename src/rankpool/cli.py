"""The `rankpool` command. Each subcommand imports what it needs, so that help comes at once."""

import argparse
import pkgutil
import sys
from collections.abc import Sequence

from rankpool.errors import DivergedError, InputError

# Name: (function in rankpool.commands, help).
COMMANDS = {
    "fit": ("fit:main", "train and test an experiment; with no flags, the digits one"),
    "validate": ("evaluate:validate", "score a run on its validation split"),
    "test": ("evaluate:test", "score a run on its test split"),
    "predict": ("predict:main", "label image files with a run"),
    "export": ("export:main", "write a run's network as ONNX or as a torch.export program"),
    "study": ("study:main", "compare poolings over several seeds, and give a verdict"),
    "sweep": ("sweep:main", "run a W&B sweep file on this machine, with no account"),
    "report": ("report:main", "write a study's tables, figures and page"),
    "pools": ("pools:main", "list the pooling methods"),
}


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from importlib.metadata import version

        print("rankpool", version("rankpool"))
        parser.exit()


def main(args: Sequence[str] | None = None) -> None:
    args = list(sys.argv[1:] if args is None else args)
    parser = argparse.ArgumentParser(
        "rankpool",
        description="Train and compare pooling methods, Adaptive Weighted Pooling among them.",
        epilog="`rankpool COMMAND --help` lists a command's options.",
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (_, summary) in COMMANDS.items():
        commands.add_parser(name, help=summary)
    command = parser.parse_args(args[:1] or ["--help"]).command
    try:
        pkgutil.resolve_name(f"rankpool.commands.{COMMANDS[command][0]}")(args[1:])
    except (InputError, DivergedError, OSError) as error:
        parser.exit(1, f"rankpool {command}: error: {error}\n")
    except KeyboardInterrupt:
        parser.exit(130)
