"""`rankpool pools`: the registered pooling methods, as a table."""

import argparse
import inspect

from rich.console import Console
from rich.table import Table
from rich.text import Text

from rankpool.errors import InputError


def main(args: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="rankpool pools",
        description="List the pooling methods that --model.pool and --pools accept.",
    )
    parser.add_argument(
        "--plugins",
        nargs="+",
        action="extend",
        default=[],
        metavar="MODULE",
        help="modules or .py files of your own that call register_pool",
    )
    parser.add_argument(
        "--channels", type=int, default=64, help="the width to count parameters at (default: 64)"
    )
    parser.add_argument(
        "--options", action="store_true", help="show each method's options and their defaults"
    )
    settings = parser.parse_args(args)

    # Imported here so that --help does not wait for torch.
    from rankpool.pooling import list_pools, load_plugins
    from rankpool.pooling.checks import check_count
    from rankpool.pooling.registry import find_method

    check_count("--channels", settings.channels)
    load_plugins(settings.plugins)
    table = Table(box=None, pad_edge=False)
    table.add_column("name", no_wrap=True, style="bold")
    table.add_column("source")
    table.add_column("parameters", justify="right", no_wrap=True)
    table.add_column("options" if settings.options else "description")
    for method in map(find_method, list_pools()):
        options = ", ".join(
            name if default is inspect.Parameter.empty else f"{name}={default}"
            for name, default in method.options.items()
        )
        count = _count_parameters(method.name, settings.channels)
        last = options if settings.options else method.description
        table.add_row(*map(Text, (method.name, method.source, count, last)))

    console = Console(highlight=False)
    if not console.is_terminal:
        console.width = 200  # one line per method, for grep
    console.print(table)
    console.print(f"\nParameters are those of one 2x2 layer of {settings.channels} channels.")


def _count_parameters(name: str, channels: int) -> str:
    from rankpool.pooling import create_pool

    try:
        pool = create_pool(name, channels)
    except InputError:  # a user's method with an option that has no default
        return "-"
    return f"{sum(parameter.numel() for parameter in pool.parameters()):,}"
