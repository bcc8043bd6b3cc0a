import json
import math

import numpy as np
import pytest
import torch
from lightning.pytorch import Trainer
from PIL import Image

import rankpool
from rankpool.cli import main
from rankpool.data import CIFAR10, DataSpec, Digits, ImageFolder
from rankpool.data.splits import print_once
from rankpool.errors import InputError
from rankpool.inference.export import export_run
from rankpool.networks.pretrained import pretrained_input
from rankpool.tasks import Classifier
from rankpool.tasks.checkpoints import read_checkpoint
from tests.image_folders import fit, picture, write_classes
from tests.inference.test_export import run_pt2

timm = pytest.importorskip("timm")

NETWORK, PRETRAINED = "timm/test_resnet.r160_in1k", {"pretrained": True}
FLAGS = [f"--model.network={NETWORK}", "--model.pool=original"]


@pytest.fixture(autouse=True)
def no_download(monkeypatch):
    monkeypatch.setattr("timm.models._builder.load_pretrained", lambda *_, **__: None)


def suited(data, network=NETWORK):
    data.suit(network, PRETRAINED)
    data.setup()
    return data


def test_only_a_pretrained_model_has_an_input_of_its_own():
    assert pretrained_input(NETWORK, PRETRAINED)[1:3] == ((160, 160), 0.95)
    assert pretrained_input("timm/test_vit", PRETRAINED | {"img_size": 32}).size == (32, 32)
    own = pretrained_input("torchvision/resnet50.IMAGENET1K_V2", PRETRAINED)
    assert own[1:4] == ((224, 224), 224 / 232, (0.485, 0.456, 0.406))
    assert pretrained_input(NETWORK, {}) is None
    assert pretrained_input("my_net.Net", PRETRAINED) is None


@pytest.mark.parametrize(
    ("size", "stored"), [((300, 200), (168, 168)), ((200, 300), (168, 168)), ((24, 32), (24, 24))]
)
def test_files_reach_the_network_as_timm_would_bring_them(tmp_path, capsys, size, stored):
    for split in ("train", "val", "test"):
        for name in "ab":
            (tmp_path / split / name).mkdir(parents=True)
            image = picture(name, split, (size[0] // 4, size[1] // 4) if size[0] < 50 else (9, 9))
            image.resize(size[::-1]).save(tmp_path / split / name / "0.png")
    print_once.__wrapped__.cache_clear()
    data = suited(ImageFolder(root=str(tmp_path), normalization="model"))
    assert "input is 160x160" in capsys.readouterr().out
    assert data.splits.train.shape[:2] == stored
    config = timm.data.resolve_data_config(timm.get_pretrained_cfg(NETWORK[5:]).to_dict())
    expected = timm.data.create_transform(**config)(Image.open(tmp_path / "val/a/0.png"))
    ((images, _),) = data.loader("val")
    assert images.is_contiguous(memory_format=torch.channels_last)
    assert (images[0] - expected).abs().mean() < 0.03 * expected.std()


def test_the_users_settings_come_before_the_models(tmp_path):
    write_classes(tmp_path, size=(20, 40))
    spec = suited(ImageFolder(root=str(tmp_path), image_size=32)).spec
    assert (spec.shape, spec.resize, spec.crop_fraction) == ((3, 32, 32), "crop", 0.95)
    spec = suited(ImageFolder(root=str(tmp_path), resize="pad")).spec
    assert (spec.height, spec.stored, spec.crop_fraction) == (160, (40, 40), 1)
    with pytest.raises(InputError, match="needs a pretrained"):
        suited(ImageFolder(root=str(tmp_path), normalization="model"), "convnet")


@pytest.mark.parametrize(
    ("resize", "rows", "columns"), [("crop", 16, 16), ("pad", 8, 8), ("stretch", 16, 8)]
)
def test_a_square_stays_one_unless_it_is_stretched(resize, rows, columns):
    pixels = torch.zeros(1, 8, 16, 1, dtype=torch.uint8)
    pixels[:, 2:6, 6:10] = 255
    spec = DataSpec(32, 32, (0.0,), (1.0,), (), resize=resize, stored=(8, 16))
    white = spec.normalize(pixels)[0, 0] > 0.5
    assert (white.any(1).sum(), white.any(0).sum()) == (rows, columns)
    assert torch.equal(white, white.flip(0, 1))


def test_data_in_memory_is_enlarged_batch_by_batch_in_a_plain_trainer(data_root):
    data, task = CIFAR10(root=str(data_root), batch_size=2), Classifier(NETWORK, PRETRAINED)
    Trainer(fast_dev_run=True, logger=False, enable_progress_bar=False).fit(task, data)
    assert data.splits.train.shape == (32, 32, 3)
    assert task.spec.shape == next(iter(data.loader("train"))).images.shape[1:] == (3, 160, 160)
    with pytest.raises(InputError, match="32x32 with 3 channel"):
        Digits().adopt(task.spec)


def test_test_predict_and_export_prepare_images_as_validation_did(tmp_path):
    root = write_classes(tmp_path / "images", count=3, size=(12, 20))
    flags = [*FLAGS, "--data.image_size=32", "--trainer.max_epochs=3"]
    folder = fit(root, tmp_path / "run", *flags, config="finetune")
    run, data = rankpool.load_run(folder), suited(ImageFolder(root=str(root), memory_gb=0))
    main(["test", f"--run={folder}"])
    (scores,) = folder.glob("tests/*/scores.json")
    assert json.loads(scores.read_text())["test"]["loss"] == pytest.approx(
        run.result["test"]["loss"]
    )

    pixels = np.stack([Image.open(path) for path in data.splits.val.paths])[:, :, 4:16]
    export_run(run, tmp_path / "m.pt2")
    log_probs, about = run_pt2(tmp_path / "m.pt2", pixels.transpose(0, 3, 1, 2) / np.float32(255))
    assert (about["shape"], about["resize"]) == ([3, 12, 12], "crop")
    assert -log_probs.diagonal().mean() == pytest.approx(run.result["val"]["loss"], abs=1e-5)
    found = [math.log(row.confidence) for row in run.predictions(data.splits.val.paths)]
    assert found == pytest.approx(log_probs.max(1), abs=1e-5)


def test_a_run_from_before_framing_goes_on_stretching(tmp_path):
    root = write_classes(tmp_path / "images", count=3, size=(20, 32))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ImageFolder, "suit", lambda *_: None)
        run = fit(root, tmp_path / "run", *FLAGS, "--model.network_options.pretrained=true")
    for path in run.glob("checkpoints/*"):
        checkpoint = read_checkpoint(path)
        for key in ("resize", "crop_fraction", "stored"):
            del checkpoint["rankpool"]["spec"][key]
        torch.save(checkpoint, path)
    main(["fit", f"--resume={run}", "--trainer.max_epochs=2"])
    spec = read_checkpoint(run, "last")["rankpool"]["spec"]
    assert (spec["height"], spec["width"], spec["resize"]) == (20, 32, "stretch")
