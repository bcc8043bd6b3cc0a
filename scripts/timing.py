"""Interleaved timing for the benchmarks, so that rivals meet the same machine."""

import platform
import random
import statistics
import time
from collections.abc import Callable, Hashable, Mapping
from pathlib import Path
from typing import NamedTuple, TypeVar

import torch

Key = TypeVar("Key", bound=Hashable)


class Timing(NamedTuple):
    """Milliseconds per call."""

    median: float
    lower_quartile: float
    upper_quartile: float


def time_interleaved(
    steps: Mapping[Key, Callable[[], object]],
    device: torch.device | str = "cpu",
    seconds: float = 0.5,
    least_rounds: int = 5,
) -> dict[Key, Timing]:
    """Time the steps in turn, round after round, for about `seconds` after warming them up.

    The order is shuffled and every turn begins with an untimed call, so that no step pays for what
    another left in the caches and the allocator. Quick steps are timed several calls at once.
    """
    synchronize = torch.get_device_module(torch.device(device)).synchronize

    def per_call(step: Callable[[], object], calls: int) -> float:
        step()
        synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            step()
        synchronize()
        return (time.perf_counter() - start) * 1e3 / calls

    calls = {key: max(1, round(1 / per_call(step, 1))) for key, step in steps.items()}
    times: dict[Key, list[float]] = {key: [] for key in steps}
    shuffler = random.Random(0)
    deadline, rounds = time.perf_counter() + seconds, 0
    while rounds < max(least_rounds, 2) or time.perf_counter() < deadline:
        rounds += 1
        for key in shuffler.sample(list(steps), len(steps)):
            times[key].append(per_call(steps[key], calls[key]))
    quartiles = {key: statistics.quantiles(times[key], method="inclusive") for key in steps}
    return {key: Timing(median, lower, upper) for key, (lower, median, upper) in quartiles.items()}


def describe_machine(device: torch.device | str = "cpu") -> str:
    """The hardware and the version of torch, for a table's caption."""
    if torch.device(device).type == "cuda":
        return f"{torch.cuda.get_device_name(device)}, torch {torch.__version__}"
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.partition(": ")[2] for line in lines if line.startswith("model name")]
    name = names[0] if names else platform.machine()
    return f"{name}, {torch.get_num_threads()} threads, torch {torch.__version__}"
