"""Finding config files, and reading YAML as people write it."""

import re
from pathlib import Path
from typing import Any

import yaml

from rankpool.errors import InputError

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel holds them inside the package; a checkout keeps them at its top.
CONFIGS = next(filter(Path.is_dir, [_PACKAGE / "configs", _PACKAGE.parents[1] / "configs"]))
# With aliases written out, a few lines can stand for billions of values, or contain themselves.
MOST_VALUES, MOST_LEVELS = 100_000, 32


def shipped_names(kind: str = "experiment") -> list[str]:
    return sorted(path.stem for path in (CONFIGS / kind).glob("*.yaml"))


def find_config(name: str | Path, kind: str = "experiment", folder: Path = Path()) -> Path:
    """Return the file at this path, or the shipped config of this name."""
    if (path := folder / Path(name).expanduser()).is_file():
        return path
    if name not in shipped_names(kind):
        raise InputError(
            f"{str(name)!r} is neither a file nor a shipped {kind}. "
            f"Choose from: {', '.join(shipped_names(kind))}."
        )
    return CONFIGS / kind / f"{name}.yaml"


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        names = set()
        for key, _ in node.value:
            if str(key.value) in names:  # PyYAML would keep only the last
                problem = f"{key.value} is given twice"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            names.add(str(key.value))
        return super().construct_mapping(node, deep)

    def construct_document(self, node: yaml.Node) -> Any:
        level, count = [node], 0
        for _ in range(MOST_LEVELS):
            branches = [item for item in level if not isinstance(item, yaml.ScalarNode)]
            if (count := count + sum(len(item.value) for item in branches)) > MOST_VALUES:
                raise yaml.MarkedYAMLError(problem=f"it stands for over {MOST_VALUES:,} values")
            entries = (entry for item in branches for entry in item.value)
            if not (level := [n for e in entries for n in (e if isinstance(e, tuple) else [e])]):
                return super().construct_document(node)
        raise RecursionError


class _Dumper(yaml.SafeDumper):
    pass


# PyYAML reads 1e-3 as text, 010 as eight, 12:00 as 720, and a name such as 2026-01-31 as a date.
_EXPONENT = re.compile(r"^[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$")
for _dialect in (_Loader, _Dumper):
    _dialect.add_implicit_resolver("tag:yaml.org,2002:float", _EXPONENT, list("-+.0123456789"))
_Loader.add_constructor("tag:yaml.org,2002:timestamp", yaml.SafeLoader.construct_yaml_str)


def _whole_number(loader: _Loader, node: yaml.ScalarNode) -> int | str:
    if ":" in node.value:
        return node.value
    return int(node.value) if node.value.isdigit() else loader.construct_yaml_int(node)


_Loader.add_constructor("tag:yaml.org,2002:int", _whole_number)


def parse_yaml(content: str | bytes, source: object) -> Any:
    try:
        return yaml.load(content, _Loader)
    except RecursionError:
        raise InputError(f"{source} is nested more than {MOST_LEVELS} levels deep") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = error.problem or ""
        if "'\\t'" in problem:
            problem = "YAML is indented with spaces, not tabs"
        elif "escape" in problem:
            problem += "; put text with backslashes in single quotes"
        raise InputError(f"{source}{line}: {problem}") from None
    except yaml.YAMLError:
        raise InputError(f"{source} is not text in UTF-8. Save it in that encoding.") from None


def read_yaml(path: Path) -> dict[str, Any]:
    """The settings in a YAML file, of which an empty file has none."""
    if not isinstance(settings := parse_yaml(path.read_bytes(), path), dict | None):
        raise InputError(f"{path} must hold settings, as lines of `name: value`")
    return settings or {}


def as_yaml(settings: dict[str, Any]) -> str:
    return yaml.dump(settings, Dumper=_Dumper, sort_keys=False, allow_unicode=True)
