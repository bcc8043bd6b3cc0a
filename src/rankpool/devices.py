"""Choosing a device that works."""

import functools
import re

import torch

from rankpool.errors import InputError


def best_device() -> str:
    """CUDA or the CPU. Never MPS, where channels-last batch norm has given wrong gradients."""
    return "cuda" if torch.cuda.device_count() and not cuda_fault() else "cpu"


def usable_device(name: torch.device | str | None) -> torch.device:
    try:
        return torch.empty(0, device=name or best_device()).device
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).partition("\n")[0]
        raise InputError(f"The device {name} cannot be used: {reason}") from None


@functools.cache
def cuda_fault() -> str | None:
    """Why torch cannot use a GPU that it sees. No memory is taken on any."""
    if not torch.cuda.device_count():
        return None
    try:
        torch.cuda.init()
    except RuntimeError as error:  # such as a driver that is too old
        return str(error).partition(". ")[0]
    built = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    own = torch.cuda.get_device_capability()
    # A binary runs within its major version, and PTX on every later one. ROCm has neither.
    fits = [
        (int(a), int(b)) <= own and (kind == "compute" or int(a) == own[0]) for kind, a, b in built
    ]
    if built and not any(fits):
        return "This torch has no kernels for compute capability {}.{}".format(*own)
    return None


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


def describe_device(device: torch.device) -> str:
    """Its name, and what there is to know of any GPU that is not used."""
    if device.type == "cpu" and (fault := cuda_fault()):
        return f"cpu (the GPU is unusable: {fault})"
    if device.type == "mps":
        return "mps (`rankpool check --device mps` tests its gradients, which have been wrong)"
    return device_name(device)
