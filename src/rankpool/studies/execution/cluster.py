"""A Slurm job for each call, through submitit."""

import io
import math
import os
import re
import tempfile
import time
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import redirect_stderr
from pathlib import Path
from typing import Any

from rankpool.config.settings import as_list
from rankpool.errors import InputError
from rankpool.studies.execution.executors import Executor, hidden_variables, in_session

# Between looks for result files, and between questions to Slurm, which all its users share.
FILE_SECONDS, SLURM_SECONDS = 1.0, 30.0
# After a refusal. The wait doubles from the first to the longest.
FIRST_RETRY_SECONDS, LONGEST_RETRY_SECONDS = 2.0, 120.0
# With none of our jobs in the queue, a limit that lasts this long is not going to lift.
PATIENCE_SECONDS = 3600.0

# The options that submitit takes for any cluster. The rest are Slurm's own.
_PORTABLE = ("name", "timeout_min", "mem_gb", "cpus_per_task", "gpus_per_node")
# Slurm refuses a job that asks in two of these ways, so each replaces our default.
_RIVALS = {
    "mem_gb": {"mem", "mem_per_cpu", "mem_per_gpu"},
    "cpus_per_task": {"cpus_per_gpu"},
    "gpus_per_node": {"gpus", "gpus_per_task", "gpus_per_socket", "num_gpus"},
}
# Final states. submitit's own list ends a suspended job, and waits for ever for a preempted one.
_INTERRUPTED = ("PREEMPTED", "NODE_FAIL")
_ENDED = ("BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "OUT_OF_MEMORY", "TIMEOUT")


class _Requeueable:
    """submitit requeues a call that has `checkpoint`. A run continues from its own folder."""

    def __call__(self, *args: Any) -> Any:
        return in_session(*args)

    def checkpoint(self, *args: Any) -> Any:
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self, *args)


class _Call(Future[Any]):
    """Asking whether it is done is what moves the cluster's queue on."""

    def __init__(self, poll: Callable[[], None], args: tuple[Any, ...]) -> None:
        super().__init__()
        self.poll, self.args, self.state = poll, args, ""

    def done(self) -> bool:
        self.poll()
        return super().done()


class Cluster(Executor):
    """Keeps a call until Slurm takes it. submitit's "local" cluster starts processes instead.

    Attributes:
        jobs: submitit's job for each call that the cluster has taken and not ended.
    """

    def __init__(
        self, name: str, logs: Path, size: int, defaults: dict[str, Any], own: Mapping[str, Any]
    ) -> None:
        self.name, self.logs, self.size = name, logs, size
        self.description = f"as up to {size} {name} job(s) at a time"
        self.options = _job_options(defaults, own)
        self.most_timeouts = self.options.pop("slurm_max_num_timeout", 0)
        self.waiting: deque[_Call] = deque()
        self.jobs: dict[_Call, Any] = {}
        self.has_taken_one = self.has_refused_one = False
        self.next_look = self.next_question = self.next_try = self.retry_seconds = 0.0
        self.last_busy = time.monotonic()
        with tempfile.TemporaryDirectory() as scratch:  # a refusal must leave no folder behind
            self._connect(Path(scratch))

    def _connect(self, logs: Path) -> Any:
        try:
            import submitit
        except ImportError:
            raise InputError('--cluster needs submitit: pip install "rankpool[slurm]"') from None
        try:
            executor = submitit.AutoExecutor(
                logs, cluster=self.name, slurm_max_num_timeout=self.most_timeouts
            )
            executor.update_parameters(**self.options)
        except (AssertionError, NameError, RuntimeError, TypeError, ValueError) as error:
            raise InputError(f"Cannot use the {self.name} cluster: {error}") from None
        return executor

    def submit(self, function: Callable[..., Any], *args: Any) -> Future[Any]:
        call = _Call(self._poll, (self.session, function, *args))
        self.waiting.append(call)
        self._send_waiting()
        return call

    def _send_waiting(self) -> None:
        from submitit.core.utils import FailedJobError

        # A job would inherit the requests of the allocation that the study itself runs in.
        inherited = r"SLURM_(MEM_PER|CPUS?_|GPUS|NTASKS|NPROCS|NNODES|TRES|DISTRIBUTION)"
        while self.waiting and time.monotonic() >= self.next_try:
            names = [name for name in os.environ if re.match(inherited, name)]
            try:  # submitit would print every refusal
                with hidden_variables(names), redirect_stderr(io.StringIO()):
                    job = self._connect(self.logs).submit(_Requeueable(), *self.waiting[0].args)
            except FailedJobError as error:
                self._wait_out(" ".join(str(error).split()))
            else:
                self.jobs[self.waiting.popleft()] = job
                self.has_taken_one, self.retry_seconds = True, 0.0

    def _wait_out(self, refusal: str) -> None:
        """All jobs ask for the same, so once one is taken, a refusal is not about the request."""
        now = time.monotonic()
        if self.jobs or not self.retry_seconds:
            self.last_busy = now
        may_pass = self.has_taken_one or _is_temporary(refusal)
        if not may_pass or now - self.last_busy > PATIENCE_SECONDS:
            raise InputError(f"The cluster refused a job: {refusal}") from None
        if not self.has_refused_one:
            print(f"Waiting until the cluster takes more jobs ({refusal}).", flush=True)
        self.has_refused_one = True
        self.retry_seconds = min(
            2 * self.retry_seconds or FIRST_RETRY_SECONDS, LONGEST_RETRY_SECONDS
        )
        self.next_try = now + self.retry_seconds

    def _poll(self) -> None:
        if (now := time.monotonic()) < self.next_look:
            return
        self.next_look = now + FILE_SECONDS
        for call, job in list(self.jobs.items()):
            if job.paths.result_pickle.exists() if self.name == "slurm" else job.done():
                del self.jobs[call]
                try:
                    call.set_result(job.result())
                except Exception as error:
                    call.set_exception(error)
        if self.name == "slurm" and self.jobs and now >= self.next_question:
            self.next_question = now + SLURM_SECONDS
            self._find_lost_jobs()
        self._send_waiting()

    def _find_lost_jobs(self) -> None:
        """One `sacct` for all the jobs, to find those that ended without a word."""
        from submitit.slurm.slurm import SlurmInfoWatcher

        watcher = SlurmInfoWatcher()
        for job in self.jobs.values():
            watcher.register_job(job.job_id)
        watcher.update()
        for call, job in list(self.jobs.items()):
            before, call.state = call.state, watcher.get_state(job.job_id, mode="cache")
            # Twice in a row, since a requeue or a result file can take a moment to show.
            if call.state != before or not call.state.startswith(_ENDED + _INTERRUPTED):
                continue
            del self.jobs[call]
            if call.state.startswith(_INTERRUPTED):  # on a cluster that does not requeue
                call.state = ""
                self.waiting.append(call)
            else:
                ending = f"Job {job.job_id} ended as {call.state}. See {job.paths.stderr}."
                call.set_exception(RuntimeError(ending))

    def close(self) -> None:
        for job in self.jobs.values():
            job.cancel(check=False)


def _is_temporary(refusal: str) -> bool:
    # Slurm has one sentence for all its limits, and names the one that was met above it.
    if limits := re.findall(r"\b(?:QOS|Assoc)[A-Z]\w+", refusal):
        return any("Submit" in limit for limit in limits)
    return bool(re.search("submit limit|temporarily|timed out|unable to contact", refusal, re.I))


def _job_options(defaults: dict[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    """The user's options over ours, as submitit takes them."""
    own = {key.removeprefix("slurm_").replace("-", "_"): value for key, value in own.items()}
    if not isinstance(extra := own.pop("additional_parameters", {}), dict):
        raise InputError("--slurm additional_parameters takes a mapping, such as {gpus: 1}.")
    extra = {key.replace("-", "_"): value for key, value in extra.items()}
    asked = own | extra
    for key in ("nodes", "ntasks", "ntasks_per_node", "tasks_per_node"):
        if str(asked.get(key, 1)) != "1":
            raise InputError(f"Each run of a study is one task on one node, so {key} must be 1.")
    options = {k: v for k, v in defaults.items() if not _RIVALS.get(k, set()) & asked.keys()}
    if re.search("gpu|^none$", str(asked.get("gres", "")), re.I):
        options.pop("gpus_per_node", None)
    options |= {"ntasks_per_node": 1} | own
    if "time" in asked:  # submitit calculates with it, to tell a timeout from a preemption
        options.pop("time", None)
        options["timeout_min"], extra["time"] = _minutes(str(asked["time"])), asked["time"]
    for key in options.keys() & {"setup", "teardown", "srun_args"}:
        options[key] = [str(line) for line in as_list(options[key])]
    if "no_requeue" not in extra:  # a cluster's own default may be not to
        extra["requeue"] = True
    options["additional_parameters"] = extra
    return {
        # Only under Slurm's name may a count have a type, as in a100:1.
        key if key in _PORTABLE and ":" not in str(value) else f"slurm_{key}": value
        for key, value in options.items()
        # Where there are no GPUs, Slurm refuses even a request for none.
        if value not in (None, "null") and not ("gpus" in key and value == 0)
    }


def _minutes(text: str) -> int:
    """Slurm takes M, M:S, H:M:S, D-H, D-H:M and D-H:M:S. Zero is no limit."""
    if text.upper() in ("INFINITE", "UNLIMITED"):
        return 0
    if not (match := re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", text)):
        raise InputError(f"--slurm time={text} is not a time, such as 90, 12:00:00 or 2-00:00.")
    parts = [int(part) for part in match[2].split(":")]
    units = (3600, 60, 1) if match[1] or len(parts) == 3 else (60, 1)
    seconds = sum(part * unit for part, unit in zip(parts, units, strict=False))
    return 24 * 60 * int(match[1] or 0) + math.ceil(seconds / 60)
