"""`rankpool episodes`."""

import argparse

from rankpool import api
from rankpool.commands.fit import only_flags


def counts(text: str) -> list[int]:
    return [int(word) for word in text.split(",")]


def episodes(args: list[str]) -> None:
    parser = argparse.ArgumentParser(
        "rankpool episodes",
        description="Test a few-shot run, or every one of a study, at several numbers of ways and "
        "shots. Flags of `rankpool fit`, such as --data.test_episodes or --plugins, override the "
        "runs' configs.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--run", "--study", dest="folder", required=True, help="the run's or the study's folder")
    for name, usual in {"ways": "5,20", "shots": "1,5"}.items():
        add(f"--{name}", type=counts, default=usual, metavar="A,B,...", help=f"by default {usual}")
    add("--out", help="where to write; by default episodes/<time> in that folder")
    options, words = parser.parse_known_args(args)
    api.episodes(**vars(options), settings=only_flags(words))
