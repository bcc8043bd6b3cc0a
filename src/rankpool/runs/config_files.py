"""Config files and flags as people type them."""

import argparse
from collections.abc import Sequence

import yaml
from jsonargparse import ArgumentParser

from rankpool.runs.shipped import find_config


def _split(args: Sequence[str]) -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser("rankpool", add_help=False, allow_abbrev=False)
    parser.add_argument("-c", "--config", action="append")
    return parser.parse_known_args(args)


def with_config_files(args: Sequence[str]) -> list[str]:
    """Resolve each `--config`, `digits` if there is none, and put them first so that flags win."""
    known, flags = _split(args)
    paths = [find_config(name) for name in known.config or ["digits"]]
    return [f"--name={paths[0].stem}", *(f"--config={path}" for path in paths), *flags]


def named_plugins(args: Sequence[str]) -> list[str]:
    """The plugins of a command line, which are needed before its configs can be parsed."""
    parser = argparse.ArgumentParser("rankpool", add_help=False, allow_abbrev=False)
    parser.add_argument("--plugins", nargs="*")
    known, flags = _split(args)
    plugins = parser.parse_known_args(flags)[0].plugins
    for name in reversed(known.config or []):
        if plugins is None:
            plugins = yaml.safe_load(find_config(name).read_bytes()).get("plugins")
    return plugins or []


def explain(error: argparse.ArgumentError, parser: ArgumentParser) -> str:
    return str(error)
