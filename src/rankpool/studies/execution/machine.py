"""How many runs a machine does at once, and where each one goes."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import loky
import psutil

# One small run leaves a GPU idle while Python launches its next step. Not tuned on a GPU.
WORKERS_PER_GPU = 4
# A worker that has loaded torch, Lightning and a data set holds about half of this.
BYTES_PER_WORKER = 2 * 2**30
_OWN_CGROUPS, _CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


@dataclass(frozen=True)
class Machine:
    """`gpus` are names for CUDA_VISIBLE_DEVICES, and `memory` is the bytes that we may use."""

    cores: int
    memory: int
    gpus: tuple[str, ...] = ()

    @classmethod
    def here(cls) -> "Machine":
        import torch

        from rankpool.devices import best_device

        count = torch.cuda.device_count() if best_device() == "cuda" else 0
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        names = [name.strip() for name in visible.split(",")] if visible else range(count)
        memory = min([psutil.virtual_memory().total, *_cgroup_limits(), *_slurm_limits()])
        return cls(loky.cpu_count(), memory, tuple(map(str, names[:count])))

    def threads(self, runs: int) -> int:
        """One thread a run is the most efficient, so it gets more only if cores would be idle."""
        return 1 if self.gpus else max(1, self.cores // runs)

    def places(self, threads: int, workers: int | None = None) -> list[str | None]:
        """The GPU of each worker, or None. No GPU gets a second worker before all have one."""
        if workers is None:
            fitting = max(1, self.memory // BYTES_PER_WORKER)
            workers = max(1, min(self.cores // threads, fitting))
            if self.gpus:
                each = min(WORKERS_PER_GPU, max(1, workers // len(self.gpus)))
                workers = min(each * len(self.gpus), fitting)
        return [self.gpus[i % len(self.gpus)] if self.gpus else None for i in range(workers)]


def _cgroup_limits() -> Iterator[int]:
    """Those of our group and of each above it. In a container, only the top one may be visible."""
    for line in _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else ():
        _, controllers, name = line.split(":", 2)
        if not controllers:  # version 2
            root, file = _CGROUP_ROOT, "memory.max"
        elif "memory" in controllers.split(","):
            root, file = _CGROUP_ROOT / controllers, "memory.limit_in_bytes"
        else:
            continue
        group = Path(name.lstrip("/"))
        for folder in (group, *group.parents):
            with suppress(OSError, ValueError):  # no limit: no file, or "max"
                yield int((root / folder / file).read_text())


def _slurm_limits() -> Iterator[int]:
    """Not every cluster enforces them with a cgroup. Zero stands for all of a node's memory."""

    def number(name: str) -> int:
        text = os.environ.get(f"SLURM_{name}", "")
        return int(text) if text.isdecimal() else 0

    per_cpu = number("MEM_PER_CPU") * number("CPUS_ON_NODE")
    per_gpu = number("MEM_PER_GPU") * number("GPUS_ON_NODE")
    return (
        mebibytes * 2**20 for mebibytes in (number("MEM_PER_NODE"), per_cpu, per_gpu) if mebibytes
    )
