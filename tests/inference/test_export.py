import json

import numpy as np
import pytest
import torch
from PIL import Image

import rankpool
from rankpool.cli import main
from rankpool.errors import InputError
from rankpool.inference import export
from tests.image_folders import TINY_NETWORK, fit, write_classes


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    place = tmp_path_factory.mktemp("export")
    return fit(write_classes(place / "data"), place / "run", *TINY_NETWORK)


def run_onnx(path, images):
    session = pytest.importorskip("onnxruntime").InferenceSession(path)
    about = session.get_modelmeta().custom_metadata_map["rankpool"]
    assert session.get_inputs()[0].shape == ["batch", 3, 16, 16]
    return session.run(["log_probs"], {"images": images})[0], json.loads(about)


def run_pt2(path, images):
    extra = {"rankpool.json": ""}
    program = torch.export.load(path, extra_files=extra)
    assert not [node for node in program.graph.nodes if "rankpool" in str(node.target)]
    return program.module()(torch.from_numpy(images)).numpy(), json.loads(extra["rankpool.json"])


@pytest.mark.parametrize(("name", "execute"), [("m.onnx", run_onnx), ("m.pt2", run_pt2)])
def test_the_exported_file_gives_the_runs_predictions(run, tmp_path, name, execute):
    if name.endswith(".onnx"):
        pytest.importorskip("onnxscript")
    main(["export", f"--run={run}", f"--out={tmp_path / name}"])
    assert [path.name for path in tmp_path.iterdir()] == [name]
    predictions = rankpool.load_run(run).predictions(run.parent / "data")
    pixels = np.stack([Image.open(row.path) for row in predictions])
    log_probs, about = execute(tmp_path / name, pixels.transpose(0, 3, 1, 2) / np.float32(255))
    labels = [about["classes"][index] for index in log_probs.argmax(1)]
    assert labels == [row.label for row in predictions]
    confidences = [row.confidence for row in predictions]
    np.testing.assert_allclose(np.exp(log_probs.max(1)), confidences, atol=1e-5)


def test_onnx_keeps_a_small_constant_that_guards_a_logarithm(run, tmp_path):
    class Guarded(torch.nn.Module):
        def forward(self, x):
            return (x.mean((2, 3)).mul(0) + 1e-11).log()

    pytest.importorskip("onnxscript")
    loaded = rankpool.load_run(run)
    loaded.model.network = Guarded()
    assert export.export_run(loaded, tmp_path / "m.onnx") < 1e-5


def test_a_few_shot_run_exports_its_encoder(tmp_path):
    flags = ["--data.n_way=2", "--data.n_query=1", "--data.train_batches=1", *TINY_NETWORK]
    data = write_classes(tmp_path / "data", "abcdef", 2)
    loaded = rankpool.load_run(fit(data, tmp_path / "run", *flags, config="folder_few_shot"))
    export.export_run(loaded, tmp_path / "m.pt2")
    pixels = torch.randint(256, (3, 16, 16, 3), dtype=torch.uint8)
    embeddings, about = run_pt2(tmp_path / "m.pt2", (pixels.permute(0, 3, 1, 2) / 255).numpy())
    assert about["output"] == "embeddings"
    np.testing.assert_allclose(
        embeddings, loaded.model.embed(loaded.spec.normalize(pixels)), atol=1e-5
    )


def test_a_file_that_disagrees_is_not_written(run, tmp_path, monkeypatch):
    monkeypatch.setattr(export, "_as_pt2", lambda *_: (b"new", lambda x: torch.zeros(len(x), 3)))
    (path := tmp_path / "m.pt2").write_text("earlier")
    with pytest.raises(InputError, match="differ from the run's"):
        export.export_run(rankpool.load_run(run), path)
    assert path.read_text() == "earlier"
    with pytest.raises(InputError, match=r"must end in \.onnx or \.pt2"):
        export.export_run(rankpool.load_run(run), tmp_path / "m.pt")


def test_a_deep_run_predicts_and_exports_at_its_own_scale(tmp_path):
    files = sorted(write_classes(tmp_path / "data", channels=1).glob("*/*.png"))
    counts = np.stack([Image.open(path) for path in files]).astype(np.uint16) + 1000
    for path, values in zip(files, counts, strict=True):
        Image.fromarray(values).save(path)
    run = rankpool.load_run(fit(tmp_path / "data", tmp_path / "run", *TINY_NETWORK), device="cpu")
    export.export_run(run, tmp_path / "m.pt2")
    log_probs, _ = run_pt2(tmp_path / "m.pt2", counts[:, None] / np.float32(65535))
    confidences = [prediction.confidence for prediction in run.predictions(files)]
    np.testing.assert_allclose(np.exp(log_probs.max(1)), confidences, atol=1e-4)
    assert np.ptp(confidences) > 1e-3
