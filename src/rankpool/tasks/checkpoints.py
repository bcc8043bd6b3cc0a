"""Reading checkpoints without running their code, and checking that one fits a network."""

import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rankpool.checks import check_format
from rankpool.data.spec import DataSpec
from rankpool.errors import InputError
from rankpool.pooling.awp import PHASE_KEY, AWPool
from rankpool.run_folder import RunFolder

FORMAT = 2

# Callbacks often keep NumPy's numbers and arrays, and loading those runs no code.
_NUMPY: list[Any] = [np.ndarray, np.dtype, np.empty(0).__reduce__()[0], np.int8().__reduce__()[0]]
_NUMPY += {type(np.dtype(code)) for code in "?bhilqBHILQefdU"}


def read_checkpoint(path: Path | str, default: str = "best", own: bool = False) -> dict[str, Any]:
    """Load a Lightning checkpoint, a state dict, or a run folder's `default` checkpoint.

    Args:
        own: This process has written the file, so it may hold any object.
    """
    path = RunFolder.checkpoint_at(path, default)
    if not path.is_file():
        raise InputError(f"There is no checkpoint at {path}")
    try:
        with torch.serialization.safe_globals(_NUMPY):
            checkpoint = torch.load(path, map_location="cpu", weights_only=not own)
        checkpoint = checkpoint if "state_dict" in checkpoint else {"state_dict": dict(checkpoint)}
    except Exception as error:  # torch raises many types for a damaged file
        if isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error):
            names = ", ".join(torch.serialization.get_unsafe_globals_in_checkpoint(path))
            raise InputError(
                f"{path} needs code to load: {names}. If you trust it, pass that to "
                "torch.serialization.add_safe_globals in a plugin."
            ) from error
        raise InputError(f"{path} is damaged, or is not a checkpoint") from error
    check_format(path, checkpoint.get("rankpool", {}).get("format", FORMAT), FORMAT)
    return checkpoint


def saved_spec(checkpoint: Mapping[str, Any]) -> DataSpec | None:
    if "rankpool" not in checkpoint:
        raise InputError("That checkpoint is not a rankpool task's. weights_from takes any.")
    return checkpoint["rankpool"]["spec"] and DataSpec(**checkpoint["rankpool"]["spec"])


def with_phase(checkpoint: Mapping[str, Any], model: nn.Module) -> dict[str, Tensor]:
    """A task's state dict, with the phase that the task recorded for all its layers."""
    state = without_phase(checkpoint["state_dict"])
    for name, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, AWPool) and checkpoint["rankpool"]["pretraining"]:
            state[f"{name}.{PHASE_KEY}"] = torch.tensor(True)
    return state


def without_phase(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {key: value for key, value in state.items() if not key.endswith(f".{PHASE_KEY}")}


def check_fit(saved: Mapping[str, Any], wanted: Mapping[str, Any]) -> None:
    """Refuse saved tensors whose names or shapes are not the network's."""

    def describe(state: Mapping[str, Any], name: str) -> str:
        # A scalar loads into the shape (1,): see `pooling.scalars`.
        return str(tuple(getattr(state[name], "shape", ())) or (1,)) if name in state else "absent"

    names = without_phase({**wanted, **saved})
    differing = [name for name in names if describe(saved, name) != describe(wanted, name)]
    if differing:
        name = differing[0]
        raise InputError(
            f"The checkpoint is from another network: {len(differing)} of {len(names)} tensors "
            f"differ. {name} is {describe(saved, name)} there and {describe(wanted, name)} here."
        )
