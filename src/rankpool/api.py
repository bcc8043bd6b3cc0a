"""`rankpool.fit`, `study` and `episodes`. The commands are thin layers over them."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pandas import DataFrame

    from rankpool.inference.run import Run
    from rankpool.studies.results import StudyResults

Configs = str | Path | Sequence[str | Path] | None


def fit(
    config: Configs = None,
    settings: Mapping[str, Any] | None = None,
    *,
    run_dir: str | Path | None = None,
    resume: str | Path | None = None,
    plugins: Sequence[str] | None = None,
    accept_code: bool = False,
) -> "Run | None":
    """Train and test an experiment. Of several processes, only the first gets the run.

    Args:
        config: A shipped experiment or a file, or several. By default `digits`.
        settings: Under the names of the flags, nested or dotted. A class may be given as itself.
        run_dir: The new run's folder. By default runs/<name>/<time>.
        resume: A run folder to continue from its last epoch.
        plugins: Modules or .py files to import first. A resumed run imports no others.
        accept_code: Resume although the code has been edited since.
    """
    from rankpool.config.resolve import resolve
    from rankpool.inference.run import Run
    from rankpool.run_folder import RunFolder
    from rankpool.runs.fit import Training
    from rankpool.runs.process import run_conditions
    from rankpool.runs.resume import requeued_run, resumed_config

    named = {"run_dir": run_dir, "plugins": plugins}
    settings = dict(settings or {}) | {key: named[key] for key in named if named[key] is not None}
    resumed = RunFolder.existing(resume) if resume else None
    with run_conditions():
        resolved = (
            resumed_config(resumed, config, settings) if resumed else resolve(config, settings)
        )
        folder = Training(resolved, resumed or requeued_run(resolved), accept_code).execute()
    return Run(folder, resolved) if folder else None


def study(
    config: Configs = None,
    *,
    file: str | Path | None = None,
    experiments: Configs = None,
    pools: str | Sequence[str] | None = None,
    seeds: int | str | Sequence[int] | None = None,
    grid: Mapping[str, Sequence[Any]] | None = None,
    settings: Mapping[str, Any] | None = None,
    judge_by: str | None = None,
    note: str | None = None,
    out: str | Path | None = None,
    dry_run: bool = False,
    **where: Any,
) -> "StudyResults | None":
    """Do the runs that a study's folder lacks, write its report, and return its results.

    Args:
        config: As for `fit`. The name of a shipped study counts as `file`.
        file: A study file. The other arguments replace parts of it.
        experiments: In place of `config`, several on which every arm runs.
        pools: Poolings, or arms of the file. The first is the baseline.
        seeds: A count, a range such as "10-14", or a list.
        grid: Values to try for each arm, such as {"optimizer.lr": [1e-4, 1e-3]}.
        settings: For every run, as for `fit`.
        judge_by: "accuracy", "balanced_accuracy" or "loss": what grid values and verdicts go by.
            By default each experiment's `model.select_by`.
        out: The folder to fill or continue. By default studies/<name>.
        dry_run: Only check the arms, and list the missing runs.
        **where: `workers`, `threads`, `cluster`, and `slurm`, a dict of each job's options; `redo`
            for the runs whose settings, data or code have changed, or `accept_code` to keep them.
    """
    from rankpool.config.files import shipped_names
    from rankpool.studies.execution.launch import execute_study
    from rankpool.studies.study_file import create_plan

    if file is None and config in shipped_names("study"):
        file, config = str(config), None
    plan = create_plan(file, config, pools, grid, seeds, settings, note, experiments, judge_by)
    return execute_study(plan, out, dry_run, **where)


def episodes(
    folder: str | Path,
    ways: Sequence[int] = (5, 20),
    shots: Sequence[int] = (1, 5),
    *,
    settings: Mapping[str, Any] | None = None,
    plugins: Sequence[str] | None = None,
    out: str | Path | None = None,
) -> "DataFrame":
    """Test a few-shot run, or each one of a study, at these ways and shots. Print and save a table.

    Args:
        settings: Laid over each run's own, such as {"data.test_episodes": 1000}.
        plugins: The modules or .py files that the runs need.
        out: The folder for the table. By default episodes/<time> in `folder`.

    Returns:
        The rows of `episodes.csv`: one for each arm, number of ways and number of shots.
    """
    from rankpool.studies.episodes import episode_table

    settings = dict(settings or {}) | ({} if plugins is None else {"plugins": plugins})
    return episode_table(Path(folder).expanduser(), ways, shots, settings, out)
