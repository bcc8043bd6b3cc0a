"""Running a W&B sweep file locally. Its trials become the cells of a study."""

import os
import re
import warnings
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jsonschema
import numpy as np

from rankpool.config.files import find_config, read_yaml
from rankpool.config.settings import Settings, read_flags, value_text
from rankpool.errors import InputError
from rankpool.studies.analysis import direction
from rankpool.studies.execution.conductor import Conductor
from rankpool.studies.folder import Run, Study, runs_of
from rankpool.studies.plan import MEASURES, MOST_RUNS, Cell, Plan, require_few_enough

with warnings.catch_warnings():
    warnings.filterwarnings("ignore", "Valid config keys have changed")  # written for pydantic 1
    import sweeps

# Each metric's measure. Those that start with `best/` are of the checkpoint that the run chose.
METRICS = {
    prefix + measure.replace("accuracy", "acc"): measure
    for prefix in ("best/val_", "val/")
    for measure in MEASURES
}
_POOL, _SEED = "model.pool", "seed_everything"
_VARIABLE = re.compile(r"\$\{envvar:([A-Z0-9_]*)\}")
_ARGS = ("${args}", "${args_no_equals}")
# Draws in a row that repeat earlier trials before a search space counts as used up.
_MOST_REPEATS = 50


@dataclass
class Sweep:
    """A sweep file. A trial is a value for each of its parameters.

    Attributes:
        base: What every trial shares, as a plan without cells.
    """

    config: dict[str, Any]
    base: Plan
    seed: int = 0

    @classmethod
    def read(cls, file: str, extra: Settings) -> "Sweep":
        path = find_config(file, "sweep")
        own = read_yaml(path)
        content = {"metric": _best_metric(MEASURES[0])} | own
        cap = content.pop("run_cap", None)  # newer than the schema in `sweeps`
        if cap is not None and (not isinstance(cap, int) or cap < 1):
            raise InputError(f"run_cap in {path} must be a number of trials, not {cap!r}.")
        content["parameters"] = _dotted(content.get("parameters"), path)
        try:
            config = sweeps.SweepConfig(content) | {"run_cap": cap}
        except (jsonschema.ValidationError, ValueError, AttributeError, TypeError) as error:
            raise InputError(f"{path} is not a W&B sweep file: {error}") from None
        config["metric"].setdefault("goal", "minimize")  # W&B's default, whatever the metric
        if (metric := config["metric"].get("name")) not in METRICS:
            raise InputError(
                f"{path} optimises {metric}. Settings are chosen on validation data, so choose "
                f"from: {', '.join(METRICS)}."
            )
        flags = read_flags(_fit_flags(config.get("command"), path))[0] | extra
        settings = {f"wandb.{key}": config[key] for key in ("project", "entity") if key in config}
        settings["config"] = flags.pop("config", ["digits"])
        judge_by = METRICS[metric] if "metric" in own else None
        return cls(config, Plan(path.stem, [], settings, flags, judge_by=judge_by))

    @property
    def metric(self) -> str:
        return self.config["metric"]["name"]

    def limit(self, count: int | None) -> int:
        """How many trials there will be in all."""
        limit, method = count or self.config["run_cap"], self.config["method"]
        if method == "grid":
            limit = len(self._suggest([], limit or MOST_RUNS + 1))
        if not limit:
            raise InputError(f"A {method} search has no end: give --count, or run_cap in the file.")
        require_few_enough(limit)
        return limit

    def execute(self, conductor: Conductor, limit: int) -> None:
        """Finish the trials that the folder has begun, and add more until there are `limit`."""
        self._check(conductor)
        if self.config["method"] == "grid":
            conductor.execute(self._plan(self._suggest([], limit)))
            return
        if runs := runs_in(conductor.path):
            conductor.execute(self._plan([self.trial_of(run) for run in runs]))
        # A Bayesian search learns from each round, so a round is what can run at once.
        most = min(conductor.executor.size, 8) if self.config["method"] == "bayes" else limit
        while trials := self._new_trials(runs, min(most, limit - len(runs))):
            conductor.execute(self._plan(trials))
            runs = runs_in(conductor.path)

    def best(self, path: Path) -> tuple[Run, float] | None:
        goal = self.config["metric"]["goal"]
        scored = [
            (run, self._as_sweep_run(run).metric_extremum(self.metric, goal))
            for run in runs_in(path)
            if run.status() == "finished"
        ]
        return (max if goal == "maximize" else min)(scored, key=lambda s: s[1], default=None)

    def trial_of(self, run: Run) -> Settings:
        values = run.cell.overrides | run.cell.grid | {_SEED: run.seed}
        parameters = self.config["parameters"]
        if parameters.keys() - {_SEED} != values.keys() - {_SEED}:
            raise InputError(f"{run.study} has trials of other parameters. Choose another --out.")
        return {key: values[key] for key in parameters}

    def _check(self, conductor: Conductor) -> None:
        """Try every listed value now, since a search might reach a wrong one hours in."""
        first = self._suggest([], 1)[0]
        trials = [first] + [
            first | {key: value}
            for key, parameter in self.config["parameters"].items()
            for value in ([] if self.config["method"] == "grid" else parameter.get("values", []))
        ]
        plan = self._plan(trials)
        resolved = conductor.resolve(plan, plan.cells)
        config = resolved[plan.cells[0].folder].config
        self.seed = config.seed_everything
        if not self.base.judge_by:  # the file names no metric
            self.config["metric"] = _best_metric(config.flat.get("model.select_by") or MEASURES[0])

    def _plan(self, trials: list[Settings]) -> Plan:
        """Each pooling is an arm, so that the report compares their best trials."""
        fixed = {key for key, spec in self.config["parameters"].items() if "value" in spec}
        cells: dict[str, Cell] = {}
        for trial in trials:
            values = {key: value for key, value in trial.items() if key != _SEED}
            overrides = {key: value for key, value in values.items() if key in {_POOL, *fixed}}
            grid = {key: value for key, value in values.items() if key not in overrides}
            cell = Cell(value_text(trial.get(_POOL, self.base.name)), overrides, grid)
            cells.setdefault(cell.folder, cell).seeds.append(trial.get(_SEED, self.seed))
        plan = replace(self.base, cells=list(cells.values()))
        plan.check(may_set=[_SEED])
        return plan

    def _new_trials(self, runs: list[Run], count: int) -> list[Settings]:
        """Runs repeat exactly, so a trial that is suggested again is drawn anew."""
        history = [self._as_sweep_run(run) for run in runs]
        trials, repeats = [self.trial_of(run) for run in runs], 0
        np.random.seed(len(runs))  # `sweeps` draws from NumPy's global generator
        while len(trials) < len(runs) + count and repeats < _MOST_REPEATS:
            # Without the history the draw is random, which gets a search off a repeated point.
            (trial,) = self._suggest([] if repeats else history, 1)
            repeats = repeats + 1 if trial in trials else 0
            if not repeats:
                trials.append(trial)
                history.append(sweeps.SweepRun(config=_as_config(trial), state="pending"))
        return trials[len(runs) :]

    def _suggest(self, history: list[Any], count: int) -> list[Settings]:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="sklearn")  # fits to a few points
            try:
                runs = sweeps.next_runs(self.config, history, n=count)
            except ValueError as error:
                raise InputError(f"The sweep {self.base.name} cannot run: {error}") from None
        specs = self.config["parameters"]
        return [
            {key: _plain(drawn["value"], specs[key]) for key, drawn in run.config.items()}
            for run in runs
            if run
        ]

    def _as_sweep_run(self, run: Run) -> Any:
        config = _as_config(self.trial_of(run))
        if run.status() != "finished":
            return sweeps.SweepRun(config=config, state="failed")
        scores = run.folder.read_result().get("val", {})
        return sweeps.SweepRun(
            config=config,
            state="finished",
            summaryMetrics={_best_metric(name)["name"]: scores.get(name) for name in MEASURES},
            sampledHistory=run.folder.read_metrics().to_dict("records"),
        )


def _best_metric(measure: str) -> dict[str, str]:
    name = next(name for name in METRICS if METRICS[name] == measure)
    return {"name": name, "goal": "maximize" if direction(measure) > 0 else "minimize"}


def _fit_flags(command: list[Any] | None, path: Path) -> list[str]:
    # W&B puts a variable's name in the place of one that is not set.
    words = [_VARIABLE.sub(lambda m: os.environ.get(m[1], m[1]), str(w)) for w in command or []]
    words = words[words.index("fit") + 1 :] if "fit" in words else []
    flags = [word for word in words if word not in _ARGS]
    if flags == words or any(word.startswith("${") for word in flags):
        raise InputError(
            f"The command in {path} must run `rankpool fit` with ${{args}}, as in "
            '[rankpool, fit, --config, digits, "${args}"].'
        )
    return flags


def runs_in(path: Path) -> list[Run]:
    study = Study.earlier(path)
    return runs_of(study.plan, path) if study else []


def _as_config(trial: Settings) -> dict[str, Any]:
    return {key: {"value": value} for key, value in trial.items()}


def _dotted(parameters: Any, path: Path, prefix: str = "") -> dict[str, Any]:
    """Nested parameters under the names of their flags, since `sweeps` would drop them."""
    if not (parameters and isinstance(parameters, dict)):
        raise InputError(f"{path} must give the {prefix}parameters, as lines of `name: values`.")
    flat: dict[str, Any] = {}
    for name, spec in parameters.items():
        if isinstance(spec, dict) and spec.keys() == {"parameters"}:
            inner = prefix if name == "init_args" else f"{prefix}{name}."
            found = _dotted(spec["parameters"], path, inner)
        else:
            found = {f"{prefix}{name}": _as_the_agent_passes(spec)}
        if twice := flat.keys() & found.keys():
            raise InputError(f"{path} gives the parameter {min(twice)} twice.")
        flat |= found
    return flat


def _as_the_agent_passes(spec: Any) -> Any:
    """W&B's agent makes a flag of each value, so text such as None or "[4, 8]" is read as one."""

    def read(value: Any) -> Any:
        return read_flags([f"--value={value}"])[0]["value"] if isinstance(value, str) else value

    if isinstance(spec, dict) and isinstance(spec.get("values"), list):
        return spec | {"values": list(map(read, spec["values"]))}
    if isinstance(spec, dict) and "value" in spec:
        return spec | {"value": read(spec["value"])}
    return spec


def _plain(value: Any, spec: dict[str, Any]) -> Any:
    """Drawn values come as NumPy's numbers. Four digits of a range are enough, and fit a table."""
    if not isinstance(value, np.floating):
        return value.item() if isinstance(value, np.generic) else value
    if "q" in spec or "min" not in spec:  # drops only the noise of arithmetic
        return float(f"{value:.12g}")
    low, high = spec["min"], spec["max"]
    shared_digits = max(0, int(np.log10(max(abs(low), abs(high)) / (high - low))))
    return float(np.clip(float(f"{value:.{4 + shared_digits}g}"), low, high))
