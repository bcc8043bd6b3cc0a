"""From a study file and command-line options to a plan."""

import itertools
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rankpool.checks import check_choice
from rankpool.config.files import find_config, read_yaml
from rankpool.config.settings import Settings, as_list, as_plain, flatten, value_text
from rankpool.errors import InputError
from rankpool.studies.plan import MEASURES, Cell, Plan, require_few_enough

DEFAULT_POOLS = ("max", "avg", "awp")
DEFAULT_SEEDS = 5
_KEYS = ("config", "experiments", "settings", "arms", "grid", "seeds", "judge_by", "note")


def create_plan(
    file: str | Path | None,
    configs: Any = None,
    arms: str | Sequence[str] | None = None,
    grid: Mapping[str, Any] | None = None,
    seeds: Any = None,
    flags: Mapping[str, Any] | None = None,
    note: str | None = None,
    experiments: Any = None,
    judge_by: str | None = None,
) -> Plan:
    """Combine a study file, if there is one, with the options that replace parts of it."""
    path = find_config(file, "study") if file else None
    study = as_plain(read_yaml(path)) if path else {}  # as `study.json` will give it back
    for key in study:
        if key not in _KEYS:
            raise InputError(
                f"{path} has the key {key!r}, and a study file takes: {', '.join(_KEYS)}. "
                "What every run shares goes under `settings`; an experiment goes after --config."
            )
    shared = _mapping(study.get("settings"), "settings")
    shared |= {"config": study["config"]} if study.get("config") else {}
    settings = _settings(shared, path) | ({"config": as_plain(as_list(configs))} if configs else {})
    flags = flatten(as_plain(flags or {}))
    table = _experiments(None if configs else study.get("experiments"), as_plain(experiments), path)
    if table and (configs or "config" in flags or {"config", "experiments"} <= study.keys()):
        raise InputError("Give a study either one config or its experiments, and not both.")
    if table:
        settings.pop("config", None)
    shared_grid, flagged_grid = _grid(study.get("grid")), _grid(as_plain(grid))
    seed_list = parse_seeds(study.get("seeds", DEFAULT_SEEDS) if seeds is None else as_plain(seeds))

    cells: list[Cell] = []
    chosen = _chosen("arm", study.get("arms") or list(DEFAULT_POOLS), arms, "model.pool")
    for experiment, (name, arm) in itertools.product(table or [""], chosen.items()):
        grid = shared_grid | _grid(arm.get("grid")) | flagged_grid
        overrides = _settings({key: value for key, value in arm.items() if key != "grid"}, path)
        if table and "config" in overrides | grid:
            raise InputError(
                f"The arm {name!r} has a config of its own, which would replace every experiment. "
                "Give it just the settings that it changes."
            )
        for key in overrides.keys() & grid.keys():
            raise InputError(
                f"The arm {name!r} sets {key}, and a grid varies it. To fix it for this arm, "
                f"give the arm `grid: {{{key}: [{value_text(overrides[key])}]}}`."
            )
        require_few_enough((len(cells) + math.prod(map(len, grid.values()))) * len(seed_list))
        cells += [
            Cell(name, overrides, dict(zip(grid, point, strict=True)), seed_list, experiment)
            for point in itertools.product(*grid.values())
        ]
    name = (path or Path(settings.get("config", ["digits"])[0])).stem
    name = name if path else "+".join(table) or name
    # A single arm is there to join those of an earlier command, whose baseline stays.
    baseline = cells[0].arm if cells[0].arm != cells[-1].arm else None
    note = note or str(study.get("note") or "")
    if judge_by := judge_by or study.get("judge_by"):
        check_choice("judge_by", judge_by, MEASURES)
    plan = Plan(name, cells, settings, flags, note, baseline, table, judge_by)
    plan.check()
    return plan


def parse_seeds(value: Any) -> list[int]:
    """A count such as 5, a range such as 10-14, or a list such as 3,4,7."""
    text = ",".join(map(str, value)) + "," if isinstance(value, list) else str(value).strip()
    if re.fullmatch(r"\d+", text):
        spans = [range(int(text))]
    else:
        parts = [re.fullmatch(r"\s*(\d+)(?:-(\d+))?\s*", p) for p in text.rstrip(",").split(",")]
        spans = [range(int(p[1]), int(p[2] or p[1]) + 1) if p else range(0) for p in parts]
    if not all(spans) or max(span[-1] for span in spans) >= 2**32:
        raise InputError(
            "The seeds must be a count (5), a range (10-14) or a list (3,4,7), with every seed "
            f"below 2^32, not {value!r}."
        )
    require_few_enough(sum(map(len, spans)))
    seeds = [seed for span in spans for seed in span]
    _require_distinct(seeds, "seed")
    return sorted(seeds)


def _chosen(kind: str, listed: Any, chosen: Any, key: str) -> dict[str, dict[str, Any]]:
    """Arms or experiments. A name that the file gives no settings is the value of `key`."""
    is_names = isinstance(listed, list | str)
    defined = {} if is_names else _mapping(listed, f"{kind}s")
    if chosen is None and not isinstance(listed, str):
        names = [value_text(name) for name in listed or ()]
    else:
        text = ",".join(map(value_text, as_list(listed if chosen is None else chosen)))
        names = [name.strip() for name in text.split(",") if name.strip()]
    if not names or not all(name.strip() for name in names):
        raise InputError(f"A study needs {kind}s, and each needs a name: --{kind}s A,B")
    _require_distinct(names, kind)
    return {
        name: {key: name}
        if defined.get(name) is None
        else _mapping(defined[name], f"The {kind} {name!r}")
        for name in names
    }


def _experiments(listed: Any, chosen: Any, file: Path | None) -> dict[str, Settings]:
    """The settings of each, by its name. One that is just a file is named after it."""
    if listed is None and chosen is None:
        return {}
    named = []
    for name, own in _chosen("experiment", listed, chosen, "config").items():
        settings = _settings({"config": name} | own, file)
        for config in settings["config"]:
            find_config(config)
        named.append((Path(name).stem if own.get("config", name) == name else name, settings))
    _require_distinct([name for name, _ in named], "experiment name")
    return dict(named)


def _settings(nested: dict[str, Any], file: Path | None) -> Settings:
    settings = flatten(nested)
    for key in settings.keys() & {"config", "plugins"}:
        settings[key] = [_beside(file, str(name)) for name in as_list(settings[key])]
    return settings


def _beside(file: Path | None, name: str) -> str:
    """Prefer a file next to the study file, so that the study runs from any folder."""
    return str((file.parent / name).absolute()) if file and (file.parent / name).is_file() else name


def _grid(value: Any) -> dict[str, list[Any]]:
    grid = flatten(_mapping(value, "grid"))
    for key, values in grid.items():
        if not isinstance(values, list) or not values:
            raise InputError(f"The grid over {key} needs a list of values, not {values!r}.")
        _require_distinct([value_text(item) for item in values], f"{key} value")
    return grid


def _mapping(value: Any, what: str) -> dict[str, Any]:
    if not isinstance(value, dict | None):
        raise InputError(f"{what} must hold `name: value` pairs, not {value!r}.")
    return dict(value or {})


def _require_distinct(values: Sequence[Any], what: str) -> None:
    seen = set()
    for value in values:
        if value in seen:
            raise InputError(f"The {what} {value} is given twice.")
        seen.add(value)
