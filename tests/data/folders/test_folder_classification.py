import hashlib
import shutil
import unicodedata

import numpy as np
import pytest
import torch
from PIL import Image

from rankpool.data import ImageFolder, cache
from rankpool.data.folders import reading
from rankpool.errors import InputError
from tests.image_folders import picture, write_classes

SPLITS = ("train", "val", "test")


def loaded(root, **options):
    data = ImageFolder(root=str(root), **options)
    data.setup()
    return data


def contents(data, split):
    images = getattr(data.splits, split)
    (pixels,) = images.read([torch.arange(len(images))], torch.device("cpu"))
    return pixels, images.labels


def counts(data):
    size = len(data.spec.classes)
    return [getattr(data.splits, s).labels.bincount(minlength=size).tolist() for s in SPLITS]


def assert_same(actual, expected):
    assert actual.spec == expected.spec
    for split in SPLITS:
        torch.testing.assert_close(contents(actual, split), contents(expected, split))


def scoring(trained, root, **options):
    data = ImageFolder(root=str(root), **options)
    data.load_state_dict(trained.state_dict())
    data.adopt(trained.spec)
    return data


def test_missing_splits_are_stratified_seeded_and_printed_once(tmp_path, capsys):
    write_classes(tmp_path, ["cat"], 20)
    data = loaded(write_classes(tmp_path, ["dog"], 10))
    assert counts(data) == [[14, 7], [2, 1], [4, 2]]
    assert_same(loaded(tmp_path), data)
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert rows.count(["cat", "14", "2", "4"]) == 1
    other = loaded(tmp_path, split_seed=1)
    assert not torch.equal(contents(other, "test")[0], contents(data, "test")[0])


def test_a_messy_folder_gives_what_a_clean_one_does(tmp_path, capsys):
    names = ["café au lait", "train", "猫"]
    clean, messy = write_classes(tmp_path / "clean", names), tmp_path / "messy"
    for name in names:
        folder = messy / unicodedata.normalize("NFD", name)
        folder.mkdir(parents=True)
        for seed in range(10):
            suffix = (".PNG", ".bmp", ".Tiff", ".webp")[seed % 4]
            picture(name, seed).save(folder / f"{seed:03} copy{suffix}", lossless=True)
        for clutter in (".DS_Store", "Thumbs.db", "._000.png", "notes.txt"):
            (folder / clutter).write_text("not an image")
        write_classes(folder, [".ipynb_checkpoints"], 1)
    write_classes(messy, ["__MACOSX", ".hidden"], 1)
    (messy / "猫" / "more").mkdir()
    (messy / "猫" / "009 copy.bmp").rename(messy / "猫" / "more" / "009.bmp")
    (messy / "猫" / "more" / "up").symlink_to(messy)
    (messy / "train").rename(tmp_path / "elsewhere")
    (messy / "train").symlink_to(tmp_path / "elsewhere")
    assert_same(loaded(messy), loaded(clean))
    printed = capsys.readouterr().out
    assert str(messy / "猫" / "notes.txt") in printed
    assert "Thumbs.db" not in printed


def test_class_numbers_follow_the_names_when_a_split_lacks_a_class(tmp_path):
    write_classes(tmp_path / "Train", count=4)
    write_classes(tmp_path / "VALID", ["dog"], 2, first=10)
    write_classes(tmp_path / "test", ["owl"], 3, first=20)
    assert counts(loaded(tmp_path)) == [[4, 4, 4], [0, 2, 0], [0, 0, 3]]


@pytest.mark.parametrize(
    ("size", "channels", "options", "shape"),
    [
        ((20, 24), 1, {}, (1, 20, 24)),
        ((90, 120), 3, {}, (3, 48, 64)),
        ((8, 8), 1, {"channels": 3}, (3, 16, 16)),
        ((20, 24), 3, {"channels": 1, "image_size": (5, 6)}, (1, 5, 6)),
    ],
)
def test_the_shape_comes_from_the_data(tmp_path, size, channels, options, shape):
    write_classes(tmp_path, count=3, size=size, channels=channels)
    data = loaded(tmp_path, **options)
    assert data.spec.shape == shape
    assert_same(loaded(tmp_path, memory_gb=0, **options), data)


def test_every_bad_file_is_reported_at_once_or_skipped_on_request(tmp_path, capsys):
    train, test = write_classes(tmp_path / "train"), tmp_path / "test"
    write_classes(test, ["cat", "fox"], 2, first=50)
    shutil.copy(train / "cat" / "000.png", test / "cat" / "copy.png")
    (train / "dog" / "empty.jpg").touch()
    (train / "dog" / "phone.HEIC").write_text("heic")
    (train / "owl" / "gone.png").symlink_to(tmp_path / "nowhere")
    bad = [
        *("train/cat/000.png", "test/cat/copy.png", "test/fox/050.png", "test/fox/051.png"),
        *("train/dog/empty.jpg", "train/dog/phone.HEIC", "train/owl/gone.png"),
    ]
    with pytest.raises(InputError) as refusal:
        loaded(tmp_path)
    assert counts(loaded(tmp_path, skip_bad_files=True)) == [[8, 9, 9], [1, 1, 1], [3, 0, 0]]
    for text in (str(refusal.value), capsys.readouterr().out):
        assert [name for name in bad if str(tmp_path / name) not in text] == []


def test_identical_files_never_straddle_a_split_that_is_made(tmp_path):
    for path in list(write_classes(tmp_path).glob("*/*.png")):
        Image.open(path).save(path.with_name(f"copy of {path.stem}.bmp"))
    data = loaded(tmp_path)
    train, val, test = ({x.numpy().tobytes() for x in contents(data, s)[0]} for s in SPLITS)
    assert (len(train), len(val), len(test), len(train | val | test)) == (21, 3, 6, 30)


@pytest.mark.parametrize(
    ("folders", "count", "message"),
    [
        ([], 3, "does not exist"),
        (["."], 3, "no class folders"),
        (["train", "test"], 3, "no class folders"),
        (["cat"], 3, "only 'cat'"),
        (["cat", "dog"], 2, "too few images"),
        (["test/cat", "test/dog"], 3, "no train folder"),
        (["train/cat", "val/cat", "validation/cat"], 3, "two val folders"),
        (["train/cat", "dog"], 3, "could be a split or a class"),
    ],
)
def test_a_layout_that_cannot_train_is_refused(tmp_path, folders, count, message):
    with pytest.raises(InputError, match=message):
        loaded(write_classes(tmp_path / "root", folders, count))


def test_files_are_decoded_once_until_one_changes(tmp_path, monkeypatch):
    first = loaded(write_classes(tmp_path))
    cache._latest.clear()
    with monkeypatch.context() as patch:
        patch.setattr(reading, "decode_and_identify", None)
        assert_same(loaded(tmp_path), first)
    for path in tmp_path.glob("cat/*"):
        picture("new", path.stem).save(path)
    assert loaded(tmp_path).spec.mean != first.spec.mean


def test_workers_stream_the_batches_that_memory_gives(tmp_path):
    write_classes(tmp_path, count=80)
    options = {"crop_padding": 2, "batch_size": 50, "workers": 2}
    held, streamed = (
        loaded(tmp_path, **options),
        loaded(tmp_path, memory_gb=0, disk_gb=0, **options),
    )
    assert isinstance(streamed.splits.train, reading.FileImages)
    state = torch.get_rng_state()
    torch.testing.assert_close(list(streamed.loader("train")), list(held.loader("train")))
    assert torch.equal(torch.get_rng_state(), state)

    (tmp_path / "cat" / "000.png").unlink()
    with pytest.raises(InputError, match=r"000\.png: No such file"):
        [list(streamed.loader(split)) for split in SPLITS]


def test_a_trained_network_is_tested_on_what_it_has_not_seen(tmp_path):
    trained = loaded(write_classes(tmp_path / "a"))
    moved = (tmp_path / "a").rename(tmp_path / "b")
    assert_same(scoring(trained, moved), trained)

    write_classes(moved, ["cat"], 5, first=100)
    assert counts(scoring(trained, moved)) == [[7, 7, 7], [1, 1, 1], [7, 2, 2]]

    new = write_classes(tmp_path / "new", ["owl"], 4, size=(30, 9), channels=1)
    data = scoring(trained, new)
    assert data.spec == trained.spec
    assert counts(data)[2] == [0, 0, 4]

    with pytest.raises(InputError, match="'fox', which training lacks"):
        scoring(trained, write_classes(new, ["fox"], 1))
    shutil.copytree(moved, tmp_path / "leak" / "test")
    with pytest.raises(InputError, match=r"has learnt from \(24\)"):
        scoring(trained, tmp_path / "leak")


def test_a_fingerprint_follows_pixels_and_labels_alone(tmp_path):
    def fingerprints():
        data = loaded(tmp_path)
        return {data.fingerprint(split) for split in SPLITS}

    write_classes(tmp_path)
    before = fingerprints()
    for path in tmp_path.glob("*/*.png"):
        Image.open(path).copy().save(path, dpi=(72, 72))
    assert fingerprints() == before
    picture("new", 0).save(tmp_path / "cat" / "000.png")
    assert len(fingerprints() & before) == 2
    (tmp_path / "owl").rename(tmp_path / "wren")
    assert not fingerprints() & before


def write_deep(root, convert):
    for path in write_classes(root, channels=1).glob("*/*.png"):
        Image.fromarray(convert(np.asarray(Image.open(path)))).save(path, "TIFF")
    return root


@pytest.mark.parametrize(
    "convert",
    [
        lambda x: x.astype(np.uint16) + 1000,
        lambda x: x * np.float32(1e-9),
        lambda x: x * np.float32(40) - 3000,
    ],
)
@pytest.mark.parametrize("memory_gb", [0, 2e-5, 1])  # the second would hold bytes, but not floats
def test_deep_images_give_the_batches_that_bytes_do(tmp_path, convert, memory_gb):
    expected = loaded(write_classes(tmp_path / "bytes", channels=1))
    deep = loaded(write_deep(tmp_path / "deep", convert), memory_gb=memory_gb, crop_padding=2)
    assert isinstance(deep.splits.train, reading.FileImages) == (memory_gb < 1)
    (padded,), (plain,) = deep.loader("train"), expected.loader("train")
    assert abs(padded.images.min() - plain.images.min()) < 0.1
    for data in (deep, scoring(deep, tmp_path / "deep")):
        torch.testing.assert_close(
            list(data.loader("test")), list(expected.loader("test")), atol=1e-3, rtol=0
        )


def test_a_checkpoint_of_format_1_keeps_its_splits_and_its_bytes(tmp_path):
    write_deep(tmp_path, lambda x: x.astype(np.uint16) * 200)
    streamed, state = loaded(tmp_path, memory_gb=0), {}
    for split in ("train", "val"):
        paths = getattr(streamed.splits, split).paths
        digests = [hashlib.sha256((tmp_path / path).read_bytes()).digest()[:8] for path in paths]
        state[split] = torch.tensor([int.from_bytes(d, signed=True) for d in digests])
    resumed, scored = ImageFolder(root=str(tmp_path)), ImageFolder(root=str(tmp_path))
    for data in (resumed, scored):
        data.load_state_dict(state)
    resumed.setup()
    scored.adopt(resumed.spec)
    assert not resumed.spec.deep
    assert_same(scored, resumed)
    assert scored.fingerprint("test") == streamed.fingerprint("test")
    with pytest.raises(InputError, match="would now validate or test it"):
        loaded(tmp_path, split_seed=1).load_state_dict(state)


def test_images_that_decode_alike_and_absurd_sizes_are_refused(tmp_path):
    for index in range(20):
        (folder := tmp_path / str(index % 2)).mkdir(exist_ok=True)
        Image.new("L", (16, 16 + index)).save(folder / f"{index}.png")
    with pytest.raises(InputError, match="training images are the same"):
        loaded(tmp_path)
    with pytest.raises(InputError, match="image_size is 100000x100000"):
        loaded(tmp_path, image_size=100_000)


def test_training_does_not_continue_on_a_split_that_leaks(tmp_path):
    state = loaded(write_classes(tmp_path)).state_dict()
    loaded(tmp_path).load_state_dict(state)
    with pytest.raises(InputError, match="would now validate or test it"):
        loaded(tmp_path, split_seed=1).load_state_dict(state)
