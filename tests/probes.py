"""Classes that tests put into a run's config."""

import os
import signal
from pathlib import Path

import numpy as np
import torch
from lightning.pytorch import Callback, LightningDataModule
from lightning.pytorch.strategies import DDPStrategy
from sklearn.datasets import load_digits
from torch.utils.data import DataLoader, TensorDataset, random_split

CODE = ["--plugins=tests.probes"]  # lets a run that names these be resumed or tested
STOP = "--trainer.callbacks+=tests.probes.Stop"
WATCH = "--trainer.callbacks+=tests.probes.Watch"


class Crash(Exception):
    pass


class Stop(Callback):
    """Ends the run in the second batch of an epoch. STOP_AT holds the epoch and the means."""

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        epoch, _, means = os.environ.get("STOP_AT", "").partition(" ")
        if (str(trainer.current_epoch), batch_idx) != (epoch, 1):
            return
        if means == "crash":
            raise Crash
        trainer.strategy.checkpoint_io.wait()  # so that the test knows which epochs are saved
        if trainer.is_global_zero:
            os.kill(os.getpid(), getattr(signal, means))


class Watch(Callback):
    """Saves what each rank saw and held, as rank<N>.pt in WATCH_FOLDER."""

    def __init__(self):
        self.seen = {"images": [], "weights": [], "first_weights": None}

    def on_train_start(self, trainer, pl_module):
        self.seen["first_weights"] = {k: v.clone() for k, v in pl_module.state_dict().items()}

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        self.seen["images"].append(batch.images.clone())

    def on_train_batch_end(self, trainer, pl_module, outputs, batch, batch_idx):
        self.seen["weights"].append({k: v.clone() for k, v in pl_module.state_dict().items()})

    def on_train_end(self, trainer, pl_module):
        torch.save(self.seen, Path(os.environ["WATCH_FOLDER"], f"rank{trainer.global_rank}.pt"))


class SharedCard(DDPStrategy):
    """Two ranks on the first GPU, which gloo allows and NCCL does not."""

    def __init__(self):
        super().__init__(
            parallel_devices=[torch.device("cuda", 0)] * 2, process_group_backend="gloo"
        )


class KeepsNumPy(Callback):
    def state_dict(self):
        return {"mean": np.float32(0.5), "counts": np.arange(3)}

    def load_state_dict(self, state):
        assert state["counts"].sum() == 3


class PlainDigits(LightningDataModule):
    """A DataModule as any tutorial has it."""

    def __init__(self, batch_size=64):
        super().__init__()
        self.batch_size = batch_size

    def setup(self, stage):
        digits = load_digits()
        images = torch.tensor(digits.images, dtype=torch.float32)[:, None] / 16
        both, fixed = TensorDataset(images, torch.tensor(digits.target)), torch.Generator()
        self.parts = random_split(both, [1297, 200, 300], fixed.manual_seed(0))

    def train_dataloader(self):
        return DataLoader(self.parts[0], batch_size=self.batch_size, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.parts[1], batch_size=self.batch_size)

    def test_dataloader(self):
        return DataLoader(self.parts[2], batch_size=self.batch_size)
