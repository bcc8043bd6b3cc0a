import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn

import rankpool
from rankpool.cli import main
from rankpool.errors import InputError
from rankpool.inference import inspect
from tests.helpers import refusal

RUNS = Path(__file__).parents[1] / "stored/format1/runs"


@pytest.fixture
def image(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (12, 10, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(tmp_path / "$a_.png")
    return tmp_path / "$a_.png"


def test_a_format_1_run_is_drawn(image, tmp_path, capsys):
    main(["inspect", f"--run={RUNS}/awp/seed0", f"--images={image}", f"--out={tmp_path}/out"])
    written = list(map(Path, capsys.readouterr().out.splitlines()))
    assert [path.name for path in written] == ["weights.png", "image1_$a_.png"]
    assert all(Image.open(path).format == "PNG" for path in written)


def test_the_network_gets_what_predict_gives_it(image):
    run, seen = rankpool.load_run(RUNS / "awp/seed0", device="cpu"), []
    run.model.network.pool2.register_forward_hook(lambda *call: seen.append(call[2].clone()))
    run.predict(image)
    ((_, prepared),) = inspect._prepare(run, [image])
    assert torch.equal(inspect.pooled_maps(run, prepared)["pool2"].output, seen[0][0])


def test_rivals_have_the_layers_window_and_channels_span_the_positions():
    weights = torch.eye(9)[[0] * 18 + [8, 4]]
    stem = rankpool.create_pool("awp", 20, 3, 2, 1, sharing="channel", init=weights)
    network = nn.Sequential(stem, nn.ReLU(inplace=True), rankpool.create_pool("global_max"))
    run, x = rankpool.load_run(RUNS / "awp/seed0", device="cpu"), torch.randn(20, 9, 8)
    run.model.network = network.requires_grad_(False)
    first, last = inspect.pooled_maps(run, x).values()
    mean = F.avg_pool2d(x, 3, 2, 1, count_include_pad=False)
    torch.testing.assert_close(first, (x, stem(x), F.max_pool2d(x, 3, 2, 1), mean))
    torch.testing.assert_close(last.average.flatten(), stem(x).relu().mean((1, 2)))
    inspect._draw_maps(figure := inspect.Figure(), first, stem.weights)
    titles = [axes.get_title() for axes in figure.axes[:8]]
    assert titles[-2:] == ["channel 19\nposition 1.00", "channel 18\nposition 2.00"]


def test_bad_input_is_refused_before_anything_is_written(image, tmp_path, capsys):
    (tmp_path / "broken.png").write_text("no image")
    (tmp_path / "many").mkdir()
    for number in range(17):
        shutil.copy(image, tmp_path / f"many/{number}.png")
    for said, *flags in [
        ("broken.png", "--images", image, tmp_path / "broken.png"),
        ("no such file", "--images", tmp_path / "absent.png"),
        ("17 images", "--images", tmp_path / "many"),
        ("is a file", "--out", image),
        ("no checkpoint", "--ckpt_path", tmp_path / "absent.ckpt"),
    ]:
        usual = ["--run", RUNS / "awp/seed0", "--out", tmp_path / "out"]
        assert said in refusal(capsys, "inspect", *usual, *flags)
    run = rankpool.load_run(RUNS / "awp/seed0")
    for said, layer in [
        ("no learned values", rankpool.create_pool("max")),
        ("no layer", nn.ReLU()),
    ]:
        run.model.network = nn.Sequential(layer)
        with pytest.raises(InputError, match=said):
            inspect.inspect_run(run, tmp_path / "out")
    assert not (tmp_path / "out").exists()
