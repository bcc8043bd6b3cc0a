"""Fine-tune a pretrained ResNet-18 on imbalanced files, with rankpool and with plain timm.

    python scripts/compare_finetune.py [--cifar data] [--seeds 0 1 2] [RANKPOOL FLAGS]

The files are CIFAR-10 images. Training and validation classes shrink from the first to a twentieth
of it, and the test classes are equal. Both sides get the same splits, size, epochs, batch size and
flips, and take turns. A time is that of a whole process, from its imports to its test score, and
rankpool starts each with an empty cache of decoded images.
"""

import argparse
import copy
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MODEL, SIDE, EPOCHS, BATCH = "resnet18.a1_in1k", 64, 4, 32
LARGEST_CLASS, IMBALANCE = {"train": 600, "val": 200}, 20
TEST_CLASS = 100


def write_files(cifar: str, folder: Path, tuning: bool) -> None:
    import torch
    from PIL import Image

    from rankpool.data import CIFAR10

    data = CIFAR10(root=cifar)
    data.prepare_data()
    data.setup()
    for split in ("train", "val", "test"):
        source = getattr(data.splits, "train" if tuning and split == "test" else split)
        for label, name in enumerate(data.splits.classes):
            places = (source.labels == label).nonzero()[:, 0]
            if split == "test":
                places = places[-TEST_CLASS:]
            else:
                places = places[: round(LARGEST_CLASS[split] / IMBALANCE ** (label / 9))]
            (pixels,) = source.read([places], torch.device("cpu"))
            (folder / split / name).mkdir(parents=True)
            for number, image in enumerate(pixels.numpy()):
                Image.fromarray(image).save(folder / split / name / f"{number}.png")


def plain(folder: Path, seed: int, lr: float, backbone_lr: float) -> float:
    """Return the test's balanced accuracy at the epoch with the best one in validation."""
    import timm
    import torch
    from torch.utils.data import DataLoader
    from torchvision import datasets, transforms

    torch.manual_seed(seed)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = timm.create_model(MODEL, pretrained=True, num_classes=10)
    model.to(device, memory_format=torch.channels_last)
    config = timm.data.resolve_model_data_config(model) | {"input_size": (3, SIDE, SIDE)}
    prepare = timm.data.create_transform(**config)
    augment = [transforms.RandomCrop(32, padding=2), transforms.RandomHorizontalFlip(), prepare]
    train = datasets.ImageFolder(folder / "train", transforms.Compose(augment))
    loader = DataLoader(train, BATCH, shuffle=True, drop_last=True)

    counts = torch.tensor(train.targets).bincount().to(device)
    loss = torch.nn.CrossEntropyLoss(weight=counts.sum() / (len(counts) * counts))
    head = list(model.get_classifier().parameters())
    backbone = [p for p in model.parameters() if all(p is not own for own in head)]
    optimizer = torch.optim.AdamW([{"params": backbone, "lr": backbone_lr}, {"params": head}], lr)
    steps = EPOCHS * len(loader)
    schedule = torch.optim.lr_scheduler.OneCycleLR(  # a warm-up, then a cosine
        optimizer, [backbone_lr, lr], steps, pct_start=0.1, cycle_momentum=False
    )

    @torch.no_grad()
    def balanced_accuracy(split: str) -> float:
        model.eval()
        images = datasets.ImageFolder(folder / split, prepare)
        predicted = torch.cat([model(x.to(device)).argmax(1) for x, _ in DataLoader(images, BATCH)])
        labels = torch.tensor(images.targets)
        return (
            (labels.bincount((predicted.cpu() == labels).float()) / labels.bincount()).mean().item()
        )

    best, weights = -1.0, {}
    for _ in range(EPOCHS):
        model.train()
        for images, labels in loader:
            optimizer.zero_grad()
            loss(model(images.to(device)), labels.to(device)).backward()
            optimizer.step()
            schedule.step()
        if (score := balanced_accuracy("val")) > best:
            best, weights = score, copy.deepcopy(model.state_dict())
    model.load_state_dict(weights)
    torch.save(weights, folder.parent / "plain.pt")
    return balanced_accuracy("test")


def run_plain(folder: Path, seed: int, flags: list[str]) -> float:
    command = [sys.executable, *sys.argv, f"--plain={folder}", f"--seeds={seed}"]
    return float(subprocess.check_output(command).split()[-1])


def run_rankpool(folder: Path, seed: int, flags: list[str]) -> float:
    with tempfile.TemporaryDirectory() as scratch:
        run = Path(scratch, "run")
        command = [
            *(sys.executable, "-m", "rankpool", "fit", "--config=finetune"),
            *(f"--data.root={folder}", f"--data.image_size={SIDE}", "--data.flip=true"),
            *(f"--trainer.max_epochs={EPOCHS}", f"--seed_everything={seed}"),
            *("--trainer.logger=false", f"--run_dir={run}", *flags),
        ]
        subprocess.check_output(command, env=os.environ | {"RANKPOOL_CACHE": scratch})
        return json.loads((run / "result.json").read_text())["test"]["balanced_accuracy"]


SIDES = {"timm": run_plain, "rankpool": run_rankpool}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0], allow_abbrev=False)
    add = parser.add_argument
    add("--cifar", default="data", help="the folder that holds CIFAR-10, or receives it")
    add("--seeds", nargs="+", type=int, default=[0, 1, 2])
    add("--sides", nargs="+", choices=SIDES, default=list(SIDES))
    add("--tuning", action="store_true", help="score spare training images, and no test image")
    add("--rates", nargs=2, type=float, default=[5e-3, 5e-4], help="timm's head and backbone")
    add("--plain", type=Path, help=argparse.SUPPRESS)
    args, flags = parser.parse_known_args()
    if args.plain:
        return print(plain(args.plain, args.seeds[0], *args.rates))

    def show(side: str, seed: object, score: float, seconds: float, cpu: float) -> None:
        print(f"{side:<9}{seed:>5}{100 * score:>22.1f}{seconds:>9.1f}{cpu:>9.1f}", flush=True)

    def clocks() -> tuple[float, float]:
        return time.perf_counter(), os.times().children_user + os.times().children_system

    rows: dict[str, list[tuple[float, ...]]] = {side: [] for side in args.sides}
    with tempfile.TemporaryDirectory() as scratch:
        write_files(args.cifar, folder := Path(scratch, "images"), args.tuning)
        import timm

        timm.create_model(MODEL, pretrained=True)  # so that neither side pays for the download
        print(f"{'':<9}{'seed':>5}{'balanced accuracy, %':>22}{'time, s':>9}{'CPU, s':>9}")
        for seed in args.seeds:
            for side in args.sides:
                before, score = clocks(), SIDES[side](folder, seed, flags)
                rows[side].append((score, *(b - a for a, b in zip(before, clocks(), strict=True))))
                show(side, seed, *rows[side][-1])
    for side, own in rows.items():
        show(side, "mean", *map(statistics.mean, zip(*own, strict=True)))


if __name__ == "__main__":
    main()
