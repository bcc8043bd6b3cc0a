"""Reading checkpoints, and checking that one belongs to a network."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from rankpool.data.spec import DataSpec
from rankpool.errors import InputError, require_readable_format
from rankpool.pooling.awp import awp_layers

FORMAT = 1


def read_checkpoint(path: Path | str, default: str = "best") -> dict[str, Any]:
    """Load a checkpoint file, or a run folder's `default` one, without running pickled code."""
    path = Path(path).expanduser()
    if path.is_dir():
        path = path / "checkpoints" / f"{default}.ckpt"
    if not path.is_file():
        raise InputError(f"There is no checkpoint at {path}")
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
        version = checkpoint["rankpool"]["format"]
    except Exception as error:  # torch raises many types for a damaged file
        raise InputError(f"{path} is damaged, or is not a rankpool checkpoint") from error
    require_readable_format(path, version, FORMAT)
    return checkpoint


def saved_spec(checkpoint: Mapping[str, Any]) -> DataSpec:
    return DataSpec(**checkpoint["rankpool"]["spec"])


def restore_phase(model: nn.Module, checkpoint: Mapping[str, Any]) -> None:
    for layer in awp_layers(model):
        layer.pretraining = checkpoint["rankpool"]["pretraining"]


def check_fit(saved: Mapping[str, Tensor], wanted: Mapping[str, Tensor]) -> None:
    """Refuse saved tensors whose names or shapes are not the network's."""

    def describe(state: Mapping[str, Tensor], name: str) -> str:
        return str(tuple(state[name].shape)) if name in state else "absent"

    names = dict.fromkeys([*wanted, *saved])
    differing = [name for name in names if describe(saved, name) != describe(wanted, name)]
    if differing:
        name = differing[0]
        raise InputError(
            f"The checkpoint is from another network: {len(differing)} of {len(names)} tensors "
            f"differ. {name} is {describe(saved, name)} there and {describe(wanted, name)} here."
        )
