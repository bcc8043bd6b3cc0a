import csv
import json
import math
import os
import shutil
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
import torch
import yaml
from PIL import Image

import rankpool
from rankpool.cli import main
from rankpool.data.decode import decode_image
from rankpool.errors import InputError
from rankpool.tasks import MatchingNetwork
from rankpool.tasks.checkpoints import read_checkpoint
from tests.image_folders import TINY_NETWORK, fit, picture, write_classes

CLASSES = ("=1+1", "dog", "猫")
FEW_SHOT = [
    *("--data.n_way=2", "--data.n_query=2", "--data.train_batches=2"),
    *("--data.val_episodes=4", "--data.test_episodes=4", "--model.network_options.width=4"),
]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A run that has been moved, and whose data is gone."""
    place = tmp_path_factory.mktemp("run")
    flags = [*TINY_NETWORK, "--trainer.max_epochs=4", "--optimizer.lr=2e-3"]
    fit(write_classes(place / "data", CLASSES), place / "first", *flags)
    shutil.rmtree(place / "data")
    return (place / "first").rename(place / "moved")


def read_table(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.reader(file))


def scores_of_test(run, root, *flags):
    main(["test", f"--run={run}", f"--data.root={root}", *flags])
    return max((run / "tests").iterdir())


def test_predictions_are_those_of_the_test(run, tmp_path):
    images = write_classes(tmp_path / "new", CLASSES, 20, first=100, size=(21, 13))
    write_classes(images, ["dog"], 5, first=200, channels=1)
    main(["predict", f"--run={run}", "--images", str(images), f"--out={tmp_path / 'out.csv'}"])
    header, *rows = read_table(tmp_path / "out.csv")
    assert header == ["path", "label", "confidence"]
    assert len({label for _, label, _ in rows}) > 1

    (_, *names), *matrix = read_table(scores_of_test(run, images) / "confusion_matrix.csv")
    assert names[0] == "'=1+1"
    counts = Counter((path.split("/")[-2], label) for path, label, _ in rows)
    expected = [[str(counts[true, name]) for name in names] for true in CLASSES]
    assert [row[1:] for row in matrix] == expected
    assert rankpool.load_run(run).predict(images) == [row[1].lstrip("'") for row in rows]


@pytest.mark.parametrize("precision", ["32-true", "64-true", "bf16-mixed"])
def test_the_confidence_is_that_of_the_test_at_the_runs_precision(run, tmp_path, precision):
    run = shutil.copytree(run, tmp_path / "run")
    config = yaml.safe_load((run / "config.yaml").read_text())
    config["trainer"]["precision"] = precision
    (run / "config.yaml").write_text(yaml.safe_dump(config))
    picture("new", 0).save(path := tmp_path / "image.png")
    ((_, label, confidence),) = rankpool.load_run(run).predictions(path)
    (tmp_path / "new" / label).mkdir(parents=True)
    path.rename(tmp_path / "new" / label / path.name)
    scores = json.loads((scores_of_test(run, tmp_path / "new") / "scores.json").read_text())
    assert math.exp(-scores["test"]["loss"]) == pytest.approx(confidence, abs=1e-6)


def test_bad_files_are_reported_together_or_left_without_a_label(run, tmp_path, capsys):
    write_classes(tmp_path, ["a"], 1)
    (tmp_path / "b.png").touch()
    (tmp_path / "a" / "000.png").rename(tmp_path / "a" / "caf\udce9.png")
    flags = ["predict", f"--run={run}", "--images", str(tmp_path), "missing.jpg"]
    with pytest.raises(SystemExit):
        main([*flags, f"--out={tmp_path / 'out.csv'}"])
    message = capsys.readouterr().err
    assert "b.png" in message
    assert "missing.jpg" in message
    assert not (tmp_path / "out.csv").exists()

    main([*flags, "--skip_bad_files"])
    _, good, bad = csv.reader(capsys.readouterr().out.splitlines())
    assert good[0].endswith(r"caf\udce9.png")
    assert good[1].lstrip("'") in CLASSES
    assert bad == [str(tmp_path / "b.png"), "", ""]


def test_images_in_memory_are_labelled_as_their_files_are(run, tmp_path):
    files = sorted(write_classes(tmp_path, CLASSES, 2, size=(21, 13)).glob("*/*"))
    loaded, pixels = rankpool.load_run(run), np.stack([Image.open(path) for path in files])
    expected = [row.confidence for row in loaded.predictions(files)]
    turned = Image.fromarray(pixels[0]).transpose(Image.Transpose.ROTATE_90)
    turned.getexif()[0x0112] = 6
    turned.save(tmp_path / "turned.png", exif=turned.getexif())
    turned = Image.open(tmp_path / "turned.png")
    for images in (
        [Image.open(path) for path in files],
        pixels,
        pixels.astype(np.uint16) * 257,
        torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255,
        np.array(files),
        [turned, files[1], pixels[2], np.dstack([pixels[3], np.full((21, 13), 255, "u1")])],
        pixels[0],
        turned,
    ):
        found = [row.confidence for row in loaded.predictions(images)]
        assert found
        assert found == pytest.approx(expected[: len(found)], abs=1e-6)
    assert turned.size == (21, 13)

    for images, message in [
        ([pixels[0], pixels[1] * 1.0], "image 1: its values are not within 0 to 1"),
        (pixels.astype(int), "int64 has no known scale"),
        (pixels[..., 0], "neither an image nor a batch"),
        (pixels.tolist(), "a path, a PIL image or an array"),
    ]:
        with pytest.raises(InputError, match=message):
            loaded.predict(images)


def test_what_cannot_be_labelled_is_refused(run, tmp_path):
    loaded = rankpool.load_run(run)
    assert loaded.predict([]) == []
    with pytest.raises(InputError, match="no images in"):
        loaded.predict(tmp_path)
    with pytest.raises(InputError, match="for few-shot runs"):
        loaded.predict([], support=tmp_path)
    with pytest.raises(InputError, match="not a run folder"):
        rankpool.load_run(tmp_path)


@pytest.mark.parametrize("context", [False, True])
def test_a_few_shot_run_labels_new_classes_as_an_episode_does(tmp_path, context):
    data, flag = write_classes(tmp_path / "data", "abcdef", 3), f"--model.full_context={context}"
    run = fit(data, tmp_path / "run", *FEW_SHOT, flag, config="folder_few_shot")
    support = write_classes(tmp_path / "support", "xyz", 2)
    queries = write_classes(tmp_path / "queries", "xyz", 2, first=5)
    loaded = rankpool.load_run(run)
    predictions = loaded.predictions(queries, support)

    task = MatchingNetwork.load_from_checkpoint(run / "checkpoints/best.ckpt", weights_only=True)
    files = [*sorted(support.glob("*/*")), *sorted(queries.glob("*/*"))]
    pixels = torch.stack([torch.tensor(decode_image(path, 16, 16, 3)) for path in files])
    places = torch.arange(12)
    expected = task.eval()(
        loaded.spec.normalize(pixels), places[:6].view(1, 3, 2), places[None, 6:]
    )[0].exp()
    assert [row.label for row in predictions] == ["xyz"[index] for index in expected.argmax(1)]
    assert [row.confidence for row in predictions] == pytest.approx(expected.amax(1).tolist())
    with pytest.raises(InputError, match="needs --support"):
        loaded.predict(queries)

    if not context:  # more examples of a class do not make it more likely
        shutil.copytree(support / "x", support / "x" / "again", ignore=lambda *_: ["again"])
        again = [row.confidence for row in loaded.predictions(queries, support)]
        assert again == pytest.approx([row.confidence for row in predictions])


PLUGIN = """
from pathlib import Path
from torch import nn
from rankpool.tasks import Classifier

Path(__file__).with_suffix(".imported").touch()

def net(num_classes):
    return nn.Sequential(nn.MaxPool2d(8), nn.Flatten(), nn.Linear(12, num_classes))

class Contrary(Classifier):
    def forward(self, images):
        return (-self.network(images)).log_softmax(-1)
"""


@pytest.mark.parametrize("task", ["rankpool.tasks.Classifier", "own_code.Contrary"])
def test_code_that_a_run_names_is_imported_only_on_request(tmp_path, monkeypatch, task):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.chdir(tmp_path)
    (plugin := tmp_path / "own_code.py").write_text(PLUGIN)
    write_classes(tmp_path / "data" / "train")
    images = write_classes(tmp_path / "data" / "test", first=50)
    run = fit(
        tmp_path / "data", tmp_path / "run", f"--model={task}", "--model.network=own_code.net"
    )
    del sys.modules["own_code"]
    plugin.with_suffix(".imported").unlink()

    with pytest.raises(InputError, match=f"--plugins {plugin} "):
        rankpool.load_run(run)
    assert not plugin.with_suffix(".imported").exists()
    predictions = rankpool.load_run(run, plugins=[plugin]).predictions(images)
    del sys.modules["own_code"]
    correct = sum(f"/{row.label}/" in row.path for row in predictions)
    assert correct / 30 == json.loads((run / "result.json").read_text())["test"]["accuracy"]


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("route", ["network", "pickle"])
def test_a_checkpoint_cannot_call_anything(run, tmp_path, route):
    checkpoint, made = read_checkpoint(run), tmp_path / "made"
    if route == "network":
        changes = {"network": "os.mkdir", "network_options": {"path": str(made)}}
        checkpoint["hyper_parameters"] |= changes
    else:
        checkpoint["extra"] = MakesFolder(made)
    torch.save(checkpoint, tmp_path / "other.ckpt")
    with pytest.raises(InputError, match="needs code"):
        rankpool.load_run(run, checkpoint=tmp_path / "other.ckpt").predict([])
    assert not made.exists()


def test_prediction_does_not_import_wandb(run, tmp_path):
    code = (
        "import sys; from rankpool.cli import main; main(sys.argv[1:]);"
        "assert 'wandb' not in sys.modules"
    )
    flags = ["predict", "--run", run, "--images", write_classes(tmp_path, count=1)]
    output = subprocess.check_output([sys.executable, "-c", code, *flags])
    assert len(output.splitlines()) == 4
