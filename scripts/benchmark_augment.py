"""Time what each augmentation adds to a LeNet step with AWP, on images of CIFAR-10's size.

    python scripts/benchmark_augment.py [--root data] [--seconds 20]

A step is its batch, both passes and the optimizer. Lightning's own time is left out, so a real
run's shares are a little lower.
"""

import argparse
import itertools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from timing import describe_machine, time_interleaved

from rankpool.config.resolve import resolve
from rankpool.runs.building import create_data, create_task
from rankpool.runs.process import run_conditions

RECIPES: dict[str, dict[str, Any]] = {
    "none": {},
    "`mixup`, `cutmix` and `erase`": {"mixup": 0.2, "cutmix": 1.0, "erase": 0.25},
    "`RandAugment`": {"transform": "RandAugment"},
    "`RandAugment` inside `RandomApply`": {
        "transform": {"class_path": "RandomApply", "transforms": ["RandAugment"], "p": 1}
    },
    "`RandomResizedCrop`": {"transform": "RandomResizedCrop"},
    "`TrivialAugmentWide`": {"transform": "TrivialAugmentWide"},
    "`AutoAugment`": {"transform": "AutoAugment"},
}
STEPS = 16  # so many batches are drawn together, and every turn must pay for its own


def training(settings: dict[str, Any]) -> Callable[[], None]:
    config = resolve("cifar10_finetune", {"data": settings})
    task, data = create_task(config), create_data(config)
    task.build_for(data)
    optimizer = torch.optim.Adam(task.parameters(), fused=True)
    batches = itertools.chain.from_iterable(itertools.repeat(data.train_dataloader()))

    def steps() -> None:
        for images, labels in itertools.islice(batches, STEPS):
            optimizer.zero_grad()
            F.cross_entropy(task(images), labels).backward()
            optimizer.step()

    return steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0], allow_abbrev=False)
    parser.add_argument("--root", default="data")
    parser.add_argument("--seconds", type=float, default=20)
    args = parser.parse_args()
    shared = {"root": args.root, "batch_size": 128}
    steps = {name: training(shared | settings) for name, settings in RECIPES.items()}
    with run_conditions():
        times = time_interleaved(steps, seconds=args.seconds)
    print(f"{describe_machine()}\n\n| augmentation | ms a step | added | µs an image |")
    print("| --- | --- | --- | --- |")
    plain = times["none"].median / STEPS
    for name, timing in times.items():
        step = timing.median / STEPS
        added = f"{step / plain - 1:.0%} | {1000 * (step - plain) / shared['batch_size']:.0f}"
        print(f"| {name} | {step:.1f} | {added} |")


if __name__ == "__main__":
    main()
