"""Time what a user waits for besides the training steps, and follow a run's memory. Unix only.

    python scripts/benchmark_waits.py [flags of rankpool fit]

It does a whole `fashion_mnist_small` run, with W&B offline.
"""

import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from lightning.pytorch import Callback, LightningModule, Trainer

RANKPOOL = ["-m", "rankpool"]


class Probe(Callback):
    """Leaves the time of the first step, and the peak memory after each epoch, in probe.json."""

    def __init__(self) -> None:
        self.first_step: float | None = None
        self.peaks: list[int] = []

    def on_train_start(self, *_: object) -> None:
        self.start = time.time()

    def on_train_batch_end(self, *_: object) -> None:
        self.first_step = self.first_step or time.time()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        self.peaks.append(peak >> (20 if sys.platform == "darwin" else 10))

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        found = {name: getattr(self, name) for name in ("start", "first_step", "peaks")}
        found["end"] = time.time()
        Path(trainer.default_root_dir, "probe.json").write_text(json.dumps(found))


def seconds(*args: str) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, *args], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


def main() -> None:
    os.environ["WANDB_MODE"] = "offline"
    commands = {
        "rankpool --help": [*RANKPOOL, "--help"],
        "import torch": ["-c", "import torch"],
        "rankpool pools": [*RANKPOOL, "pools"],
    }
    rounds = [{name: seconds(*args) for name, args in commands.items()} for _ in range(3)]
    for name in commands:
        print(f"{name}: {median(times[name] for times in rounds):.2f} s")

    with tempfile.TemporaryDirectory() as folder:
        fit = [*RANKPOOL, "fit", "--config=fashion_mnist_small", *sys.argv[1:]]
        probed = [f"--plugins={__file__}", f"--trainer.callbacks+={Path(__file__).stem}.Probe"]
        started = time.time()
        total = seconds(*fit, *probed, f"--run_dir={folder}")
        probe, result = (
            json.loads(Path(folder, f"{name}.json").read_text()) for name in ("probe", "result")
        )
    between = probe["end"] - probe["start"] - sum(result["time"]["epoch_seconds"])
    print(f"command to first step: {probe['first_step'] - started:.1f} s")
    print(f"validation, checkpoints and logging: {between:.1f} s, {between / total:.1%} of the run")
    print(f"testing, figures and exit: {started + total - probe['end']:.1f} s")
    print(f"whole run: {total:.1f} s")
    print("peak memory after each epoch, MiB:", *probe["peaks"])


if __name__ == "__main__":
    main()
