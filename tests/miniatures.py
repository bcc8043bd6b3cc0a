"""Small made-up data sets in the real ones' file formats."""

import gzip
import pickle
import shutil
import struct

import numpy as np
from PIL import Image
from scipy.io import savemat

# Flags that make the `omniglot` experiment fit the miniature.
OMNIGLOT_FLAGS = [
    "--data.split_sizes=[8,5,5]",
    "--data.n_way=4",
    "--data.batch_size=2",
    "--data.train_batches=3",
    "--data.val_episodes=9",
    "--data.test_episodes=11",
]


def labelled_images(count, side, channels, seed):
    """Noise whose brightness tells the class, as (count, channels, side, side) and labels."""
    labels = np.arange(count) % 10
    noise = np.random.default_rng(seed).integers(0, 60, (count, channels, side, side))
    return (noise + 20 * labels[:, None, None, None]).astype(np.uint8), labels


def write_fashion_mnist(root):
    folder = root / "FashionMNIST" / "raw"
    folder.mkdir(parents=True)
    for part, count in {"train": 60, "t10k": 21}.items():
        pixels, labels = labelled_images(count, 28, 1, seed=count)
        files = {
            f"{part}-images-idx3-ubyte": struct.pack(">4I", 0x803, count, 28, 28)
            + pixels.tobytes(),
            f"{part}-labels-idx1-ubyte": struct.pack(">2I", 0x801, count) + bytes(labels.tolist()),
        }
        for name, content in files.items():
            (folder / f"{name}.gz").write_bytes(gzip.compress(content))


def write_cifar10(root):
    folder = root / "cifar-10-batches-py"
    folder.mkdir(parents=True)
    for seed, name in enumerate([*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"]):
        pixels, labels = labelled_images(10, 32, 3, seed)
        batch = {"data": pixels.reshape(10, -1), "labels": labels.tolist()}
        (folder / name).write_bytes(pickle.dumps(batch, protocol=4))


def write_omniglot(root):
    rng = np.random.default_rng(0)
    for part, alphabet in {"background": "Alpha", "evaluation": "Beta"}.items():
        for character in range(1, 10):
            folder = root / "omniglot-py" / f"images_{part}" / alphabet / f"character{character:02}"
            folder.mkdir(parents=True)
            shape = rng.random((7, 7)) < 0.5
            for drawing in range(4):
                strokes = np.kron(shape ^ (rng.random((7, 7)) < 0.1), np.ones((15, 15), bool))
                Image.fromarray(strokes).save(folder / f"{character:04}_{drawing:02}.png")


def write_downloads(folder, unpacked):
    """What the servers of CIFAR-100, SVHN and STL-10 hold, with 60 training and 21 test images."""
    cifar, stl = unpacked / "cifar-100-python", unpacked / "stl10_binary"
    cifar.mkdir(parents=True)
    stl.mkdir()
    for part, count in {"train": 60, "test": 21}.items():
        pixels, labels = labelled_images(count, 32, 3, seed=count)
        batch = {"data": pixels.reshape(count, -1), "fine_labels": labels.tolist()}
        (cifar / part).write_bytes(pickle.dumps(batch))
        digits = np.where(labels == 0, 10, labels)[:, None]
        savemat(folder / f"{part}_32x32.mat", {"X": pixels.transpose(2, 3, 1, 0), "y": digits})
        pixels, labels = labelled_images(count, 96, 3, seed=count)
        (stl / f"{part}_X.bin").write_bytes(pixels.swapaxes(2, 3).tobytes())
        (stl / f"{part}_y.bin").write_bytes(bytes((labels + 1).tolist()))
    (cifar / "meta").write_bytes(pickle.dumps({"fine_label_names": [f"c{n}" for n in range(100)]}))
    (stl / "unlabeled_X.bin").touch()
    (stl / "class_names.txt").write_text("\n".join("abcdefghij"))
    for path in (cifar, stl):
        shutil.make_archive(folder / path.name, "gztar", unpacked, path.name)


def write_all(root):
    write_fashion_mnist(root)
    write_cifar10(root)
    write_omniglot(root)
    return root
