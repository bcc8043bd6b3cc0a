"""The baseline of benchmark_training.py: an experiment as a stock Lightning template trains it.

The same network with `nn.MaxPool2d`, per-image torchvision transforms, a DataLoader, torchmetrics
and the same optimizer, precision and batch size. Prints the seconds of each training epoch.
"""

import argparse
import itertools
import json
import logging
import pkgutil
import time
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from lightning.pytorch import LightningModule, Trainer
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, IterableDataset
from torchmetrics.classification import MulticlassAccuracy
from torchvision import transforms

from rankpool.config.resolve import resolve
from rankpool.config.settings import read_flags
from rankpool.data import FewShotData, ImageData
from rankpool.data.learn2learn import import_learn2learn
from rankpool.runs.fit import Training


class Images(Dataset):
    """Holds arrays and makes a PIL image of each, as torchvision's data sets do."""

    def __init__(self, data: ImageData, turns: int = 1) -> None:
        train: Any = data.splits.train
        self.pixels, self.labels, self.turns = train.pixels.numpy(), train.labels.tolist(), turns
        steps: list[Any] = []
        if data.crop_padding:
            steps.append(transforms.RandomCrop(data.spec.height, padding=data.crop_padding))
        if data.flip:
            steps.append(transforms.RandomHorizontalFlip())
        steps += [transforms.ToTensor(), transforms.Normalize(data.spec.mean, data.spec.std)]
        self.transform = transforms.Compose(steps)

    def __len__(self) -> int:
        return len(self.labels) * self.turns

    def label(self, index: int) -> int:
        return self.labels[index // self.turns] * self.turns + index % self.turns

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        image = Image.fromarray(self.pixels[index // self.turns].squeeze())
        if turn := index % self.turns:
            image = image.rotate(90 * turn)
        return self.transform(image), self.label(index)


class Episodes(IterableDataset):
    """One-shot, one-query episodes from a learn2learn Taskset, loading only the images used."""

    def __init__(self, data: FewShotData) -> None:
        l2l = import_learn2learn().data
        self.images = Images(data, turns=4 if data.quarter_turns else 1)
        labels = {index: self.images.label(index) for index in range(len(self.images))}
        dataset = l2l.MetaDataset(self.images, indices_to_labels=labels)
        self.n_way = data.shape.n_way
        steps = [
            l2l.transforms.FusedNWaysKShots(dataset, n=self.n_way, k=2),
            lambda task: [*task[::2], task[1]],  # a support image per class, and one query
            l2l.transforms.LoadData(dataset),
        ]
        self.taskset = l2l.Taskset(dataset, steps)

    def __iter__(self) -> Iterator[tuple[Tensor, int]]:
        return ((self.taskset.sample()[0], 0) for _ in itertools.count())


class Stock(LightningModule):
    def __init__(self, run: Training) -> None:
        super().__init__()
        self.network = run.task.network.to(memory_format=torch.contiguous_format)
        self.network.flatten = nn.Flatten()
        self.optimizer = run.task.hparams["optimizer"]
        self.accuracy = MulticlassAccuracy(len(run.data.spec.classes), average="micro")
        self.seconds: list[float] = []

    def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        images, labels = batch
        if images.ndim == 5:
            embeddings = self.network(images.flatten(0, 1)).unflatten(0, images.shape[:2])
            logits = (F.normalize(embeddings[:, :-1], dim=-1) @ embeddings[:, -1:].mT)[..., 0]
        else:
            logits = self.network(images)
        loss = F.cross_entropy(logits, labels)
        self.accuracy(logits, labels)
        self.log_dict({"train/loss": loss, "train/acc": self.accuracy}, on_epoch=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        optimizer = pkgutil.resolve_name(self.optimizer["class_path"])
        return optimizer(self.parameters(), **self.optimizer["init_args"])

    def on_train_epoch_start(self) -> None:
        self.started = time.perf_counter()

    def on_train_epoch_end(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        self.seconds.append(time.perf_counter() - self.started)


def train(run: Training, workers: int) -> list[float]:
    data = run.data
    few_shot = isinstance(data, FewShotData)
    loader = DataLoader(
        Episodes(data) if few_shot else Images(data),
        data.batch_size,
        shuffle=not few_shot,
        num_workers=workers,
        persistent_workers=workers > 0,
        pin_memory=torch.cuda.is_available(),
    )
    options = run.config.trainer
    trainer = Trainer(
        devices=1,
        precision=run.trainer.precision,
        benchmark=True,
        max_epochs=options["max_epochs"],
        limit_train_batches=options["limit_train_batches"],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    model = Stock(run)
    trainer.fit(model, loader)
    return model.seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--workers", type=int, nargs="+", default=[0], help="counts to time")
    known, flags = parser.parse_known_args()
    logging.disable(logging.INFO)
    settings, _ = read_flags([*flags, "--model.pool=max"])
    run = Training(resolve(settings.pop("config", None), settings))
    print(json.dumps({workers: train(run, workers) for workers in known.workers}))


if __name__ == "__main__":
    main()
