"""Places to call a function: this process, or worker processes."""

import multiprocessing
import os
import re
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import cloudpickle
import loky

_REGISTRIES = {"rankpool.pooling.registry": "_methods", "rankpool.networks.registry": "_builders"}


class Executor:
    """Calls functions at once, in this process. The other executors build on it.

    Attributes:
        size: How many calls may be pending together.
    """

    size = 1
    description = "in this process"
    session: tuple[list[str], bytes] = ([], cloudpickle.dumps(({}, {})))

    def share_code(self, settings: str) -> None:
        """Let other processes have what a notebook or script has registered, or `settings` name."""
        words, main = set(re.findall(r"\w+", settings)), vars(sys.modules["__main__"])
        named = {k: main[k] for k in words & main.keys() if _home(main[k]) == "__main__"}
        registered = {
            module: {k: v for k, v in vars(sys.modules[module])[name].items() if not _is_ours(v)}
            for module, name in _REGISTRIES.items()
            if module in sys.modules
        }
        # Packed apart, since a class from a file loads only once its folder is on the path.
        self.session = list(sys.path), cloudpickle.dumps((named, registered))

    def submit(self, function: Callable[..., Any], *args: Any) -> Future[Any]:
        future: Future[Any] = Future()
        future.set_result(self.call(function, *args))
        return future

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        """Do a short job on this machine, and wait for it."""
        with _standing_alone():
            return function(*args)

    def close(self) -> None:
        """End whatever is still going."""


def _home(value: Any) -> str:
    return (
        getattr(getattr(value, "factory", value), "__module__", "")
        if not isinstance(value, str)
        else ""
    )


def _is_ours(value: Any) -> bool:
    return _home(value).startswith("rankpool")  # or a plugin's, which its run loads


def in_session(session: Any, function: Callable[..., Any], *args: Any) -> Any:
    folders, packed = session
    sys.path += [folder for folder in folders if folder not in sys.path]
    named, registered = cloudpickle.loads(packed)
    vars(sys.modules["__main__"]).update(named)
    for module, entries in registered.items():
        getattr(import_module(module), _REGISTRIES[module]).update(entries)
    with _standing_alone():
        return function(*args)


@contextmanager
def hidden_variables(names: Iterable[str]) -> Iterator[None]:
    hidden = {name: os.environ.pop(name) for name in list(names) if name in os.environ}
    try:
        yield
    finally:
        os.environ.update(hidden)


@contextmanager
def _standing_alone() -> Iterator[None]:
    """Each run of a study is a whole run, wherever the study was started.

    Seeing Slurm's variables, Lightning would take it for one rank of several, and requeue the job
    in a way of its own. W&B's would merge all the runs into one.
    """
    names = ("SLURM_NTASKS", "SLURM_PROCID", "WANDB_RUN_ID")
    with hidden_variables(names), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The `srun` command is available")
        yield


class Workers(Executor):
    """Processes that stay for the whole study, so that each imports and reads the data once.

    Each is a pool of its own, so that its death loses one run. loky's processes, unlike the
    standard library's, do not run the main script again.
    """

    def __init__(self, gpus: Sequence[str | None], threads: int) -> None:
        self.gpus, self.threads, self.size = gpus, threads, len(gpus)
        self.pools = [self._start(gpu) for gpu in gpus]
        self.latest: dict[int, Future[Any]] = {}
        where = f"{len(set(gpus))} GPU(s)" if gpus[0] else f"{threads} CPU thread(s) each"
        self.description = f"by {self.size} worker(s) on {where}"

    def _start(self, gpu: str | None) -> Any:
        env = {"OMP_NUM_THREADS": str(self.threads)} | (
            {"CUDA_VISIBLE_DEVICES": gpu} if gpu else {}
        )
        env["LOKY_MAX_MEMORY_LEAK_SIZE"] = "1e18"  # or it restarts a worker for holding a data set
        pool = loky.ProcessPoolExecutor(1, initializer=_serve, initargs=(os.getpid(),), env=env)
        pool.submit(int)  # starts it, so that all import at the same time
        return pool

    def submit(self, function: Callable[..., Any], *args: Any) -> Future[Any]:
        busy = {index: self.gpus[index] for index, job in self.latest.items() if not job.done()}
        idle = [index for index in range(self.size) if index not in busy]
        index = min(idle, key=lambda index: list(busy.values()).count(self.gpus[index]))
        try:
            self.latest[index] = self.pools[index].submit(in_session, self.session, function, *args)
        except loky.BrokenProcessPool:
            self.pools[index] = self._start(self.gpus[index])
            return self.submit(function, *args)
        return self.latest[index]

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        return self.submit(function, *args).result()

    def close(self) -> None:
        for pool in self.pools:
            pool.shutdown(kill_workers=True)  # a run is safe to kill at any moment


def _serve(parent: int) -> None:
    def end_with_parent() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # on Ctrl-C, the parent ends its workers
    multiprocessing.set_start_method(None, force=True)  # a DataLoader cannot use loky's
    with hidden_variables(["SLURM_PROCID"]):  # Lightning reads its rank on import
        import_module("rankpool.runs.fit")
