"""A run's network as an ONNX file or a `torch.export` program."""

import copy
import importlib.util
import io
import json
import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from rankpool.errors import InputError
from rankpool.files import write_bytes
from rankpool.inference.run import Run
from rankpool.ops import exporting

FORMAT = 1
SUFFIXES = (".onnx", ".pt2")
# Relative to the largest output. Another order of float32 sums stays far below it.
TOLERANCE = 1e-3
# Neither is the size that the network is traced with.
CHECKED_BATCHES = (1, 5)

Forward = Callable[[Tensor], Tensor]


class _Portable(nn.Module):
    """From stored images (N, C, H, W) in 0..1 to log-probabilities or few-shot embeddings."""

    pixel_mean: Tensor  # ONNX would give a plain `mean` the name of an operator's result
    pixel_std: Tensor

    def __init__(self, run: Run) -> None:
        super().__init__()
        model = run.model.network if run.few_shot else run.model
        self.model = copy.deepcopy(model).to("cpu", torch.float32)
        self.spec = run.spec
        self.register_buffer("pixel_mean", torch.tensor(run.spec.mean).view(-1, 1, 1))
        self.register_buffer("pixel_std", torch.tensor(run.spec.std).view(-1, 1, 1))

    def forward(self, images: Tensor) -> Tensor:
        return self.model((self.spec.framed(images) - self.pixel_mean) / self.pixel_std)


def input_shape(run: Run) -> tuple[int, int, int]:
    """Of one image for the exported file, which does what validation did to stored images."""
    height, width, channels = run.spec.stored_shape
    return channels, height, width


def export_run(run: Run, path: Path | str) -> float:
    """Write a `.onnx` or `.pt2` file that takes any batch size, and runs without rankpool.

    The file is written only if, loaded again, it agrees with the network.

    Returns:
        The largest difference between their outputs.
    """
    path = Path(path).expanduser()
    if path.suffix.lower() not in SUFFIXES:
        raise InputError(f"The file to export to must end in .onnx or .pt2, and {path} does not")
    serialize = _as_onnx if path.suffix.lower() == ".onnx" else _as_pt2
    network, shape = _Portable(run).eval(), input_shape(run)
    about = {
        "format": FORMAT,
        "shape": shape,
        "resize": run.spec.resize,
        "output": "embeddings" if run.few_shot else "log_probs",
        "classes": run.classes,
    }
    with _quiet():
        try:
            program = torch.export.export(
                network, (torch.rand(2, *shape),), dynamic_shapes=({0: Dim.DYNAMIC},)
            )
            content, exported = serialize(program, about)
        except InputError:
            raise
        except Exception as error:  # the tracer, the converter and the runtime have many types
            reason = str(error.__cause__ or error).strip().partition("\n")[0]
            raise InputError(
                f"This network cannot be exported as {path.suffix}: {reason}"
            ) from error
    difference = _largest_difference(network, exported, shape)
    write_bytes(path, content)
    return difference


def _as_pt2(program: ExportedProgram, about: dict[str, object]) -> tuple[bytes, Forward]:
    # Our operator becomes torch's own, so that loading the file needs no rankpool.
    ours: dict[Any, Any] = {exporting.pool: exporting.in_plain_operators}
    file = io.BytesIO()
    extra = {"rankpool.json": json.dumps(about)}
    torch.export.save(program.run_decompositions(ours), file, extra_files=extra)
    return file.getvalue(), torch.export.load(io.BytesIO(file.getvalue())).module()


def _as_onnx(program: ExportedProgram, about: dict[str, object]) -> tuple[bytes, Forward]:
    if not all(map(importlib.util.find_spec, ("onnx", "onnxscript", "onnxruntime"))):
        raise InputError("ONNX export needs more packages: pip install 'rankpool[onnx]'")
    import onnxruntime
    import onnxscript.optimizer

    converted = torch.onnx.export(
        program,
        input_names=["images"],
        output_names=[str(about["output"])],
        dynamic_shapes=({0: "batch"},),
        optimize=False,  # its rewrites take x + 1e-11 for x, which turns log(0) into NaN
        verbose=False,
    )
    assert converted is not None
    onnxscript.optimizer.fold_constants(converted.model)
    onnxscript.optimizer.remove_unused_nodes(converted.model)
    converted.model.metadata_props["rankpool"] = json.dumps(about)
    content = converted.model_proto.SerializeToString()
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    return content, lambda x: torch.from_numpy(session.run(None, {"images": x.numpy()})[0])


@torch.no_grad()
def _largest_difference(network: _Portable, exported: Forward, shape: tuple[int, ...]) -> float:
    generator, largest = torch.Generator().manual_seed(0), 0.0
    for count in CHECKED_BATCHES:
        # Like the training images, which may use a sliver of the range.
        images = network.pixel_mean + network.pixel_std * torch.randn(
            count, *shape, generator=generator
        )
        expected = network(images)
        difference = (exported(images) - expected).abs().max().item()
        if not difference <= TOLERANCE * expected.abs().max().item():
            raise InputError(
                f"The exported network's outputs differ from the run's by up to {difference:.2g}, "
                "so nothing was written."
            )
        largest = max(largest, difference)
    return largest


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporters report on their own internals, which the check makes moot."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"), torch.random.fork_rng(devices=[]):
            yield
    finally:
        logging.disable(before)
