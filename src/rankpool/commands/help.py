"""`rankpool fit --help` and `--print_config`."""

import textwrap
from dataclasses import asdict
from typing import Any

from docstring_parser import parse

from rankpool.config.resolve import BASES, FIXED, chosen_classes, merge, resolve
from rankpool.config.saved import config_text
from rankpool.config.schema import settings_of
from rankpool.config.settings import Config, Settings
from rankpool.signatures import REQUIRED

USAGE = """usage: rankpool fit [--config NAME] [--resume FOLDER] [--print_config] [--KEY=VALUE]

--accept_code lets --resume go on although the code has been edited.
--config takes a shipped experiment or a file, and may be repeated. --model, --data, --optimizer
and --lr_scheduler each take a class. These are the settings of the classes now chosen:"""


def print_config(configs: Any, settings: Settings) -> None:
    print(config_text(asdict(resolve(configs, settings))), end="")


def print_help(configs: Any, settings: Settings) -> None:
    """List the settings of the classes that the other flags choose, with their present values."""
    tree = merge(configs, settings)
    print(USAGE)
    for key, kind in ({"": Config} | chosen_classes(tree)).items():
        print(f"\n--{key}={kind.__name__}" if key in BASES else "")
        texts = [
            text
            for base in kind.__mro__[:-1]
            for text in (base.__doc__, vars(base).get("__init__").__doc__)
        ]
        about = {
            p.arg_name: p.description for text in texts[::-1] for p in parse(text or "").params
        }
        for name, (default, _) in settings_of(key, kind).items():
            if key or name not in (*FIXED, *BASES):
                value = (tree.get(key, {}) if key else tree).get(name, default)
                shown = "null" if value is None else "VALUE" if value is REQUIRED else value
                print(f"  --{key}{'.' * bool(key)}{name}={shown}")
                for line in textwrap.wrap(" ".join((about.get(name) or "").split()), 90):
                    print(f"      {line}")
