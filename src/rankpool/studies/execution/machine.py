"""How many runs a machine does at once, and where each one goes."""

import os
from dataclasses import dataclass

import loky

# One small run leaves a GPU idle while Python launches its next step. Not tuned on a GPU.
WORKERS_PER_GPU = 4
# A worker that has loaded torch, Lightning and a data set holds about half of this.
BYTES_PER_WORKER = 2 * 2**30


@dataclass(frozen=True)
class Machine:
    """`gpus` are names for CUDA_VISIBLE_DEVICES, and `memory` is the host's, in bytes."""

    cores: int
    memory: int
    gpus: tuple[str, ...] = ()

    @classmethod
    def here(cls) -> "Machine":
        import torch

        count = torch.cuda.device_count()
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        names = [name.strip() for name in visible.split(",")] if visible else range(count)
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        return cls(loky.cpu_count(), memory, tuple(map(str, names[:count])))

    def threads(self, runs: int) -> int:
        """One thread a run is the most efficient, so it gets more only if cores would be idle."""
        return 1 if self.gpus else max(1, self.cores // runs)

    def places(self, threads: int, workers: int | None = None) -> list[str | None]:
        """The GPU of each worker, or None. No GPU gets a second worker before all have one."""
        if workers is None:
            workers = max(1, min(self.cores // threads, self.memory // BYTES_PER_WORKER))
            if self.gpus:
                each = min(WORKERS_PER_GPU, max(1, workers // len(self.gpus)))
                workers = each * len(self.gpus)
        return [self.gpus[i % len(self.gpus)] if self.gpus else None for i in range(workers)]
