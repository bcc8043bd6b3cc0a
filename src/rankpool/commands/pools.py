"""`rankpool pools`: the registered pooling methods, as a table."""

import argparse
import inspect
from contextlib import suppress

from tabulate import tabulate

from rankpool.checks import check_count
from rankpool.errors import InputError
from rankpool.plugins import load_plugins


def pools(args: list[str]) -> None:
    about = "List the pooling methods that --model.pool and --pools accept."
    parser = argparse.ArgumentParser("rankpool pools", description=about)
    add = parser.add_argument
    add("--plugins", nargs="+", action="extend", default=[], help="your modules or .py files")
    add("--channels", type=int, default=64, help="the width to count parameters at (default: 64)")
    add("--options", action="store_true", help="show each method's options and their defaults")
    settings = parser.parse_args(args)
    from rankpool.pooling.registry import create_pool, find_method, list_pools

    check_count("--channels", settings.channels)
    load_plugins(settings.plugins)
    rows = []
    for method in map(find_method, list_pools()):
        options = ", ".join(
            name if default is inspect.Parameter.empty else f"{name}={default}"
            for name, default in method.options.items()
        )
        count = "-"
        with suppress(InputError):  # a user's method with an option that has no default
            pool = create_pool(method.name, settings.channels)
            count = f"{sum(parameter.numel() for parameter in pool.parameters()):,}"
        rows.append(
            (method.name, method.source, count, options if settings.options else method.description)
        )
    header = ("name", "source", "parameters", "options" if settings.options else "description")
    print(
        tabulate(rows, header, "plain", disable_numparse=True, colalign=("left", "left", "right"))
    )
    print(f"\nParameters are those of one 2x2 layer of {settings.channels} channels.")
