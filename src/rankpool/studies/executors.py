"""Places to call a function: worker processes, this process, or a cluster."""

import multiprocessing
import os
import signal
import tempfile
import threading
import traceback
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Protocol

from rankpool.errors import InputError

# The options that submitit takes for any cluster. The rest are Slurm's own.
_PORTABLE = ("name", "timeout_min", "mem_gb", "cpus_per_task", "gpus_per_node")


class Pending(Protocol):
    def done(self) -> bool: ...

    def result(self) -> Any: ...


class Executor:
    """Calls functions at once, in this process. The other executors build on it.

    Attributes:
        size: How many calls may be pending together.
    """

    size = 1
    description = "in this process"

    def submit(self, function: Callable[..., Any], *args: Any) -> Pending:
        future: Future[Any] = Future()
        future.set_result(function(*args))
        return future

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        """Do a short job on this machine, and wait for it."""
        return function(*args)

    def close(self) -> None:
        """End whatever is still going."""


class Workers(Executor):
    """Processes that stay for the whole study, so that each imports and reads the data once.

    A pool from the standard library would lose every run when one worker dies.
    """

    def __init__(self, gpus: Sequence[str | None], threads: int) -> None:
        self.workers = [_Worker(gpu, threads) for gpu in gpus]
        self.size = len(gpus)
        where = f"{len(set(gpus))} GPU(s)" if gpus[0] else f"{threads} CPU thread(s) each"
        self.description = f"by {self.size} worker(s) on {where}"

    def submit(self, function: Callable[..., Any], *args: Any) -> Pending:
        busy = [worker.gpu for worker in self.workers if worker.busy]
        idle = [worker for worker in self.workers if not worker.busy]
        worker = min(idle, key=lambda worker: busy.count(worker.gpu))
        worker.begin(function, args)
        return worker

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        return self.submit(function, *args).result()

    def close(self) -> None:
        for worker in self.workers:
            worker.stop()


class _Worker:
    def __init__(self, gpu: str | None, threads: int) -> None:
        self.gpu, self.busy = gpu, False
        self.environment = {"OMP_NUM_THREADS": str(threads)}
        self.environment |= {} if gpu is None else {"CUDA_VISIBLE_DEVICES": gpu}
        self._start()

    def _start(self) -> None:
        context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
        self.pipe, far_end = context.Pipe()
        self.process = context.Process(target=_serve, args=(far_end, self.environment))
        self.process.start()
        far_end.close()

    def begin(self, function: Callable[..., Any], args: tuple[Any, ...]) -> None:
        if not self.process.is_alive():
            self.stop()
            self._start()
        self.pipe.send((function, args))
        self.busy = True

    def done(self) -> bool:
        return self.pipe.poll() or not self.process.is_alive()

    def result(self) -> Any:
        self.busy = False
        try:
            value, error = self.pipe.recv()
        except (EOFError, OSError):
            self.process.join()
            code = self.process.exitcode or 0
            how = f"signal {-code}" if code < 0 else f"exit status {code}"
            hint = ". If memory ran out, try fewer --workers" if code == -signal.SIGKILL else ""
            raise ChildProcessError(f"The worker process ended with {how}{hint}.") from None
        if error:
            raise error
        return value

    def stop(self) -> None:
        self.process.kill()  # a run is safe to kill at any moment
        self.process.join()
        self.pipe.close()


def _serve(pipe: Connection, environment: Mapping[str, str]) -> None:
    threading.Thread(target=_end_with_parent, daemon=True).start()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # on Ctrl-C, the parent ends its workers
    os.environ.update(environment)
    _prepare_process()
    while True:
        try:
            function, args = pipe.recv()
        except EOFError:
            return
        try:
            pipe.send((function(*args), None))
        except (InputError, OSError) as error:
            pipe.send((None, error))
        except Exception:
            pipe.send((None, RuntimeError(f"In a worker:\n{traceback.format_exc()}")))


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _prepare_process() -> None:
    from rankpool.runs.tuning import tune_process

    os.environ.pop("WANDB_RUN_ID", None)  # it would merge all the runs into one
    import_module("rankpool.runs.fit")
    tune_process()


class Cluster(Executor):
    """A Slurm job for each call, through submitit. Its "local" cluster starts processes instead."""

    def __init__(self, name: str, logs: Path, size: int, options: Mapping[str, Any]) -> None:
        self.name, self.logs, self.size = name, logs, size
        self.description = f"as up to {size} {name} job(s) at a time"
        self.options = {k if k in _PORTABLE else f"slurm_{k}": v for k, v in options.items()}
        self.jobs: list[Any] = []
        with tempfile.TemporaryDirectory() as scratch:  # a refusal must leave no folder behind
            self._connect(Path(scratch))

    def _connect(self, logs: Path) -> Any:
        try:
            import submitit
        except ImportError:
            raise InputError('--cluster needs submitit: pip install "rankpool[slurm]"') from None
        try:
            executor = submitit.AutoExecutor(logs, cluster=self.name)
            executor.update_parameters(**self.options)
        except (AssertionError, NameError, RuntimeError, ValueError) as error:
            raise InputError(f"Cannot use the {self.name} cluster: {error}") from None
        return executor

    def submit(self, function: Callable[..., Any], *args: Any) -> Pending:
        from submitit.core.utils import FailedJobError

        try:
            self.jobs.append(self._connect(self.logs).submit(_as_cluster_job, function, *args))
        except FailedJobError as error:
            raise InputError(f"The cluster refused a job: {error}") from None
        return self.jobs[-1]

    def close(self) -> None:
        for job in self.jobs:
            if not job.done():
                job.cancel(check=False)


def _as_cluster_job(function: Callable[..., Any], *args: Any) -> Any:
    _prepare_process()
    return function(*args)
