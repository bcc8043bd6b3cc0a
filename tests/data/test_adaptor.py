import hashlib
import json

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import ChainDataset, Subset
from torchvision import datasets
from torchvision.transforms import v2

import rankpool
from rankpool.cli import main
from rankpool.data import ArrayFile, TensorImages, TorchDatasets
from rankpool.data.splits import SPLITS
from rankpool.errors import InputError
from tests.data.test_batches import attach
from tests.helpers import fit, refusal, resolved

PIXELS = np.random.default_rng(0).integers(0, 256, (40, 9, 12, 3), dtype=np.uint8)
LABELS = np.arange(40) % 2
TO_FLOATS = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]


def pairs(images=PIXELS, labels=LABELS):
    return list(zip(images, labels, strict=False))


def ready(*sets, **options):
    return attach(TorchDatasets(*sets, training_seed=0, **options))


def identity(data):
    return data.spec, [data.fingerprint(split) for split in SPLITS]


@pytest.fixture
def arrays(tmp_path):
    def read(options=None, **content):
        np.savez(tmp_path / "set.npz", **content)
        return attach(ArrayFile(root=tmp_path / "set.npz", **options or {}))

    return read


@pytest.mark.parametrize(
    "items",
    [
        pairs(map(Image.fromarray, PIXELS)),
        pairs(Image.fromarray(image).convert("RGBA") for image in PIXELS),
        pairs(torch.from_numpy(PIXELS).permute(0, 3, 1, 2) / 255, torch.from_numpy(LABELS)),
        [{"image": image, "label": str(label)} for image, label in pairs()],
        [(*pair, "a path") for pair in pairs()],
    ],
    ids=["PIL", "RGBA", "tensors", "dicts", "triples"],
)
def test_every_form_of_an_item_gives_the_same_data(items):
    assert identity(ready(items)) == identity(ready(pairs()))


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("pixels", [PIXELS, PIXELS * np.uint16(200)], ids=["bytes", "deep"])
def test_streaming_gives_the_batches_of_memory(pixels, workers, monkeypatch):
    monkeypatch.setattr("rankpool.data.base.CPU_CHUNK", 3000)  # several chunks
    options = {"batch_size": 4, "flip": True}
    held = ready(pairs(pixels), **options)
    streamed = ready(pairs(pixels), memory_gb=0, workers=workers, **options)
    assert not isinstance(streamed.splits.train, TensorImages)
    assert identity(streamed) == identity(held)
    before = torch.get_rng_state()
    torch.testing.assert_close(list(streamed.loader("train")), list(held.loader("train")))
    assert torch.equal(torch.get_rng_state(), before)


def test_images_of_several_sizes_and_modes_need_only_a_size():
    items = pairs(
        Image.fromarray(image[: 6 + n % 3]).convert("RGB" if n else "L")
        for n, image in enumerate(PIXELS)
    )
    with pytest.raises(InputError, match=r"several sizes.*image_size"):
        ready(items)
    assert ready(items, image_size=5).splits.test.shape == (5, 5, 3)


@pytest.fixture
def folders(tmp_path):
    """torchvision numbers the classes of each folder anew."""
    for name, (image, label) in enumerate(pairs(labels=np.arange(40) % 3)):
        folder = tmp_path / ("test" if name > 30 and label else "train") / "abc"[label]
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / f"{name}.png")
    return tmp_path


def test_labels_are_matched_by_the_names_of_their_classes(folders):
    train, test = (datasets.ImageFolder(folders / split) for split in ("train", "test"))
    splits = ready(Subset(train, range(30)), None, test).splits
    assert (splits.classes, splits.test.labels.unique().tolist()) == (("a", "b", "c"), [1, 2])


def test_a_datasets_own_transform_must_not_draw_or_be_hidden_from_predict(folders):
    def with_transform(*steps):
        return ready(datasets.ImageFolder(folders / "train", v2.Compose([*steps])))

    assert with_transform(*TO_FLOATS).spec.normalizes
    assert not with_transform(*TO_FLOATS, v2.Normalize([0.4] * 3, [0.3] * 3)).spec.normalizes
    with pytest.raises(InputError, match=r"another image each time.*data.transform"):
        with_transform(v2.RandomRotation(90))


def test_a_config_names_a_dataset_and_its_run_is_used_as_any_other(folders, capsys):
    flags = [
        *("--config=folder", "--data=TorchDatasets", f"--data.root={folders / 'train'}"),
        *("--data.train=torchvision.datasets.ImageFolder", "--trainer.max_epochs=1"),
    ]
    result = fit(folders / "run", *flags, "--model.network_options.width=2")
    assert list(result["test"]["class_accuracy"]) == ["a", "b", "c"]
    assert "--plugins torchvision.datasets" in refusal(capsys, "test", "--run", folders / "run")
    assert len(rankpool.load_run(folders / "run").predict(folders / "test")) == 6
    with pytest.raises(InputError, match=r"no class 'USPS'.*MODULE.CLASS"):
        resolved("--data=TorchDatasets", "--data.train=USPS")


@pytest.mark.parametrize(
    ("sets", "message"),
    [
        ([ChainDataset([])], "must be a map-style Dataset"),
        ([[]], "at least one item"),
        ([list(PIXELS)], r"Item 0 of the train set .* not an \(image, label\) pair"),
        ([pairs(["a.png"] * 9)], "its image is a str"),
        ([pairs(PIXELS.reshape(40, -1))], r"its image is uint8 \(324,\)"),
        ([pairs(labels=[0, 1, None])], "Item 2 .* its label is None"),
        ([pairs(labels=[0, -1])], "its label is -1"),
        ([pairs(labels=LABELS + 0.5)], "its label is 0.5"),
        ([pairs(labels=np.ones((40, 3), int))], "must be one class"),
        ([pairs(labels=PIXELS)], "must be one class"),
        ([pairs(labels=[1] * 40)], "two or more classes"),
        ([pairs(np.where(PIXELS == 7, np.nan, PIXELS))], "not finite"),
        ([pairs()[:2]], "too few different images"),
        ([pairs()[:30], pairs(PIXELS[30:], LABELS + 1)], "val set has classes .* lacks: 2"),
        ([pairs()[:30], pairs()[30:], pairs()[30:]], "Every image of the val set"),
    ],
)
def test_what_is_not_images_with_labels_is_refused(sets, message):
    with pytest.raises(InputError, match=message):
        ready(*sets)


@pytest.mark.parametrize("given", ["", "val", "test"])
def test_copies_of_an_image_stay_in_one_split(given, arrays):
    content = {"x_train": PIXELS.repeat(3, 0), "y_train": LABELS.repeat(3)}
    if given:
        content |= {f"x_{given}": PIXELS[:10], f"y_{given}": LABELS[:10]}
    data = arrays(**content)
    distinct = [set(data.digests(split)) for split in SPLITS]
    assert sum(map(len, distinct)) == len(set.union(*distinct)) == 40
    assert all(distinct)
    assert not given or len(getattr(data.splits, given)) == 10


@pytest.mark.parametrize(
    ("keys", "pixels", "labels"),
    [
        ("{}_images {}_labels", PIXELS, LABELS[:, None].astype(np.uint8)),
        ("X_{} Y_{}", PIXELS.transpose(0, 3, 1, 2), LABELS.astype(float)),
        ("x_{} y_{}", PIXELS / 255, np.eye(2)[LABELS]),
        ("x_{} y_{}", PIXELS.astype(np.float32), LABELS.astype(bool)),
        ("x_{} y_{}", PIXELS.astype(">i8"), LABELS.astype("S")),
    ],
    ids=["MedMNIST", "channels first", "0 to 1", "whole floats", "wide integers"],
)
def test_arrays_as_people_save_them_give_the_same_data(keys, pixels, labels, arrays):
    parts = {"train": np.s_[:20], "val": np.s_[20:30], "test": np.s_[30:]}
    content = {
        key.format(split): array[part]
        for split, part in parts.items()
        for key, array in zip(keys.split(), (pixels, labels), strict=True)
    }
    assert identity(arrays(**content)) == identity(ready(*(pairs()[p] for p in parts.values())))


@pytest.mark.parametrize(
    ("shape", "options", "expected"),
    [
        ((9, 12), {}, (9, 12, 1)),
        ((2, 9, 12), {}, (9, 12, 2)),
        ((9, 9, 13), {}, (9, 9, 13)),
        ((13, 9, 9), {}, (9, 9, 13)),
        ((6, 9, 12), {"channels_first": True}, (9, 12, 6)),
        ((6, 9, 12), {"channels_first": False}, (6, 9, 12)),
    ],
)
def test_any_channels_are_found_first_or_last(shape, options, expected, arrays):
    pixels = np.random.default_rng(0).integers(0, 256, (40, *shape), dtype=np.uint8)
    assert arrays(options, x_train=pixels, y_train=LABELS).splits.train.shape == expected


@pytest.mark.parametrize("dtype", [np.uint16, np.int16, np.float32, np.float64])
def test_deep_arrays_lose_no_level(dtype, arrays):
    levels = np.arange(40 * 64).reshape(40, 8, 8) + 1000
    pixels = (levels * (1 if np.dtype(dtype).kind in "iu" else -1e-5)).astype(dtype)
    data = arrays(x_train=pixels, y_train=LABELS)
    images = torch.cat([batch.images for batch in data.loader("train")])
    assert len(images.unique()) == images.numel()
    assert (images.mean(), images.std()) == pytest.approx((0, 1), abs=1e-3)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"images": PIXELS, "labels": LABELS}, "x_train and y_train. It has: images, labels"),
        ({"x_train": PIXELS, "y_train": LABELS, "x_test": PIXELS}, "test split needs .* x_test"),
        ({"x_train": PIXELS, "train_images": PIXELS, "y_train": LABELS}, "one array of images"),
        ({"x_train": PIXELS, "y_train": LABELS[:9]}, "first axis"),
        ({"x_train": PIXELS, "y_train": LABELS.astype(object)}, "pickles are never loaded"),
        ({"x_train": np.zeros((40, 8, 8, 8)), "y_train": LABELS}, "data.channels_first"),
        ({"x_train": np.zeros((40, 3, 9, 3)), "y_train": LABELS}, "data.channels_first"),
    ],
)
def test_unclear_arrays_are_refused(content, message, arrays):
    with pytest.raises(InputError, match=message):
        arrays(**content)


def test_a_run_on_arrays_scores_another_file_but_not_its_own_images(tmp_path, capsys):
    np.savez(tmp_path / "a.npz", x_train=PIXELS[:30], y_train=LABELS[:30])
    np.savez(tmp_path / "new.npz", x_test=PIXELS[30:], y_test=LABELS[30:])
    np.savez(tmp_path / "old.npz", x_test=PIXELS, y_test=LABELS)
    np.savez(tmp_path / "deep.npz", x_test=PIXELS * 0.3, y_test=LABELS)
    root = f"--data.root={tmp_path / 'a.npz'}"
    assert "--config arrays" in refusal(capsys, "fit", root)
    brief = ["--trainer.max_epochs=1", "--model.network_options.width=2"]
    fit(tmp_path / "run", "--config=arrays", root, *brief)
    test = ["test", f"--run={tmp_path / 'run'}", "--data.root"]
    main([*test, str(tmp_path / "new.npz")])
    (scores,) = tmp_path.glob("run/tests/*/scores.json")
    assert json.loads(scores.read_text())["test"]["count"] == 10
    assert "has learnt from" in refusal(capsys, *test, tmp_path / "old.npz")
    assert "8-bit" in refusal(capsys, *test, tmp_path / "deep.npz")
    assert "whole .npz file" in refusal(capsys, *test, tmp_path)


def test_a_digest_is_of_an_images_shape_and_values():
    """Stored checkpoints hold these."""
    first = hashlib.sha256(b"(9, 12, 3)" + PIXELS[0].tobytes()).digest()[:8]
    assert TensorImages(PIXELS, LABELS).digests()[0] == int.from_bytes(first, signed=True)
