"""Small folders of made-up images, and runs on them."""

import zlib

import numpy as np
from PIL import Image

from rankpool.cli import main

QUICK = ["--trainer.logger=false", "--trainer.max_epochs=1", "--trainer.enable_progress_bar=false"]
TINY_NETWORK = ["--model.network=convnet", "--model.network_options={widths: [4], hidden: []}"]


def picture(label, seed, size=(16, 16), channels=3):
    """Noise on a colour that tells the class."""
    colour = np.random.default_rng(zlib.crc32(label.encode())).integers(0, 96, channels)
    noise = np.random.default_rng(zlib.crc32(f"{label} {seed}".encode())).integers(
        0, 160, (*size, channels)
    )
    return Image.fromarray((colour + noise).astype(np.uint8).squeeze())


def write_classes(root, names=("cat", "dog", "owl"), count=10, first=0, **options):
    for name in names:
        (root / name).mkdir(parents=True, exist_ok=True)
        for seed in range(first, first + count):
            picture(name, seed, **options).save(root / name / f"{seed:03}.png")
    return root


def fit(root, run, *flags, config="folder"):
    main(["fit", f"--config={config}", f"--data.root={root}", f"--run_dir={run}", *QUICK, *flags])
    return run
