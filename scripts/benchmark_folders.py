"""Time reading a folder of images, beside torchvision's ImageFolder and a DataLoader.

    python scripts/benchmark_folders.py [--root FOLDER] [--photos] [COUNT ...]

The images are made up: 32x32 PNGs or, with --photos, 1600x1200 JPEGs that are read at 224x224.
Each row is measured in a process of its own.
An epoch is the training batches alone, with no network. Memory is the growth of the main
process's peak beyond its imports, on Linux.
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

# Each "again" follows the row that fills its cache.
CASES = ("memory, first", "memory, again", "streamed, first", "streamed, again", "torchvision")


def write_images(folder: Path, count: int, photos: bool) -> None:
    rng = np.random.default_rng(0)
    for index in range(count):
        path = folder / f"class{index % 10}" / f"{index}.{'jpg' if photos else 'png'}"
        pixels = rng.integers(0, 64, (32, 32, 3), dtype=np.uint8)
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).resize((1600, 1200) if photos else (32, 32)).save(
                path, compress_level=1
            )


def peak_mb() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def measure(case: str, folder: str, side: int) -> None:
    from torch.utils.data import DataLoader
    from torchvision import datasets, transforms

    from rankpool.data import ImageFolder

    before, start = peak_mb(), time.perf_counter()
    if case == "torchvision":
        steps = [transforms.Resize((side, side)), transforms.ToTensor()]
        images = datasets.ImageFolder(folder, transforms.Compose(steps))
        loader = DataLoader(images, 128, shuffle=True, num_workers=len(os.sched_getaffinity(0)))
    else:
        data = ImageFolder(
            root=folder, image_size=side, memory_gb=4 if case.startswith("memory") else 0
        )
        data.setup()
        loader = data.train_dataloader()
    ready = time.perf_counter()
    count = sum(len(batch[0]) for batch in loader)
    rate = count / (time.perf_counter() - ready)
    print(f"{ready - start:9.2f} {rate:15,.0f} {peak_mb() - before:10.0f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("counts", nargs="*", type=int, default=[10_000, 100_000])
    parser.add_argument("--root", help="where to keep the images; by default they are deleted")
    parser.add_argument("--photos", action="store_true")
    parser.add_argument("--case", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.case:
        return measure(args.case, args.root, 224 if args.photos else 32)

    print(
        f"{'images':>8}  {'case':<16} {'set-up, s':>9} {'epoch, images/s':>15} {'memory, MB':>10}"
    )
    with tempfile.TemporaryDirectory() as scratch:
        for count in args.counts:
            folder = Path(args.root or scratch, f"{count}-photos" if args.photos else str(count))
            write_images(folder, count, args.photos)
            for case in CASES:
                output = subprocess.check_output(
                    [sys.executable, *sys.argv, f"--case={case}", f"--root={folder}"],
                    env=os.environ | {"RANKPOOL_CACHE": scratch},
                    text=True,
                )
                print(f"{count:>8,}  {case:<16} {output.splitlines()[-1]}", flush=True)


if __name__ == "__main__":
    main()
