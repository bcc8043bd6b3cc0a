"""YAML as people write it."""

import re
from pathlib import Path
from typing import Any

import yaml

from rankpool.errors import InputError


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, of which PyYAML would keep only the last."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        names = set()
        for key, _ in node.value:
            if str(key.value) in names:
                problem = f"{key.value} is given twice"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            names.add(str(key.value))
        return super().construct_mapping(node, deep)


class _Dumper(yaml.SafeDumper):
    pass


# PyYAML reads 1e-3 as text, 010 as eight, and a name such as 2026-01-31 as a date.
EXPONENT = re.compile(r"^[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$")
for _dialect in (_Loader, _Dumper):
    _dialect.add_implicit_resolver("tag:yaml.org,2002:float", EXPONENT, list("-+.0123456789"))
_Loader.add_constructor("tag:yaml.org,2002:timestamp", yaml.SafeLoader.construct_yaml_str)
_Loader.add_constructor(
    "tag:yaml.org,2002:int",
    lambda loader, node: (
        int(node.value) if node.value.isdigit() else loader.construct_yaml_int(node)
    ),
)


def read_yaml(path: Path) -> dict[str, Any]:
    """The settings in a YAML file, of which an empty file has none."""
    try:
        settings = yaml.load(path.read_bytes(), _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = error.problem or ""
        if "'\\t'" in problem:
            problem = "YAML is indented with spaces, not tabs"
        elif "escape" in problem:
            problem += "; put text with backslashes in single quotes"
        raise InputError(f"{path}{line}: {problem}") from None
    except yaml.YAMLError:
        raise InputError(f"{path} is not text in UTF-8. Save it in that encoding.") from None
    if not isinstance(settings, dict | None):
        raise InputError(f"{path} must hold settings, as lines of `name: value`")
    return settings or {}


def as_yaml(settings: dict[str, Any]) -> str:
    """The text that `read_yaml` and jsonargparse read back as these settings."""
    return yaml.dump(settings, Dumper=_Dumper, sort_keys=False)
