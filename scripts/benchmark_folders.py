"""Time five epochs of a folder that is not held in memory, beside torchvision's ImageFolder.

    python scripts/benchmark_folders.py [--photos] [COUNT ...]

The images are made up, and deleted afterwards: 32x32 PNGs or, with --photos, 1600x1200 JPEGs that
are scaled and cropped to 224x224. Each row is a process of its own, which serves the training
batches to no network. Its rate counts the set-up too, from an empty cache unless it says "cached".
Memory is the main process's peak, with its imports, on Linux.
"""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

CASES = ("torchvision", "rankpool", "rankpool, cached")
EPOCHS, BATCH, CLASSES = 5, 128, 10


def write_images(folder: Path, count: int, photos: bool) -> None:
    """`count` training images, and one of each class for validation and for the test."""
    rng = np.random.default_rng(0)
    for split, total in {"train": count, "val": CLASSES, "test": CLASSES}.items():
        for index in range(total):
            path = (
                folder / split / f"class{index % CLASSES}" / f"{index}.{'jpg' if photos else 'png'}"
            )
            path.parent.mkdir(parents=True, exist_ok=True)
            image = Image.fromarray(rng.integers(0, 64, (32, 32, 3), dtype=np.uint8))
            image.resize((1600, 1200) if photos else (32, 32)).save(path, compress_level=1)


def measure(case: str, folder: Path, side: int) -> None:
    from torch.utils.data import DataLoader
    from torchvision import datasets, transforms

    from rankpool.data import ImageFolder

    start = time.perf_counter()
    if case == "torchvision":
        steps = [transforms.Resize(side), transforms.CenterCrop(side), transforms.ToTensor()]
        images = datasets.ImageFolder(folder / "train", transforms.Compose(steps))
        workers = min(8, len(os.sched_getaffinity(0)))
        loader = DataLoader(images, BATCH, True, num_workers=workers, persistent_workers=True)
    else:
        data = ImageFolder(
            root=str(folder), image_size=side, resize="crop", batch_size=BATCH, memory_gb=0
        )
        data.setup()
        loader = data.train_dataloader()
    ready = time.perf_counter()
    count = sum(len(batch[0]) for _ in range(EPOCHS) for batch in loader)
    end, peak = time.perf_counter(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(f"{ready - start:10.1f}{end - ready:11.1f}{count / (end - start):10,.0f}{peak:12.0f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("counts", nargs="*", type=int, default=[20_000, 200_000])
    parser.add_argument("--photos", action="store_true")
    parser.add_argument("--case", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.case:
        return measure(args.case[0], Path(args.case[1]), 224 if args.photos else 32)

    print(f"{'images':>8}{'':18} set-up, s  epochs, s  images/s  memory, MB  cache, MB")
    for count in args.counts:
        with tempfile.TemporaryDirectory() as scratch:
            folder, cache = Path(scratch, "images"), Path(scratch, "cache")
            write_images(folder, count, args.photos)
            for case in CASES:
                output = subprocess.check_output(
                    [sys.executable, *sys.argv, "--case", case, folder],
                    env=os.environ | {"RANKPOOL_CACHE": str(cache)},
                    text=True,
                )
                disk = sum(path.stat().st_size for path in cache.rglob("*")) / 1e6
                print(f"{count:>8,}  {case:<16}{output.splitlines()[-1]}{disk:11.0f}", flush=True)


if __name__ == "__main__":
    main()
