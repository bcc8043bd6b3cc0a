"""Compiles the kernels that a call would launch, for a GPU that need not be there.

It runs in a process of its own, since Triton decides on import whether it interprets or compiles.
"""

from typing import NamedTuple
from unittest import mock

import torch

from rankpool.ops.geometry import make_window
from rankpool.ops.problem import describe


class Kernel(NamedTuple):
    key: str
    ptx: str
    shared_bytes: int


class AbsentDriver(NamedTuple):
    architecture: int

    def get_current_device(self):
        return self.architecture  # Triton keeps a compiler per device

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        from triton.backends.compiler import GPUTarget

        return GPUTarget("cuda", self.architecture, 32)


def compile_call(
    shape,
    window,
    architecture=90,
    channels_last=False,
    dtype=torch.float32,
    per_channel=False,
    ordered=False,
):
    """The forward and the backward kernel, specialised by Triton's own launch code."""
    import triton

    from rankpool.ops import triton as backend
    from rankpool.ops.triton.tiles import Launch

    triton.runtime.driver.set_active(AbsentDriver(architecture))
    kernels = {}

    def compile_only(launch, *tensors):
        arguments = (*tensors, *launch.arguments)
        kernel = launch.kernel.warmup(*arguments, grid=launch.grid, num_warps=launch.warps)
        kernels[kernel.hash] = Kernel(kernel.hash, kernel.asm["ptx"], kernel.metadata.shared)

    batch, channels, *size = shape
    window, sets = make_window(len(size), *window), channels if per_channel else 1
    device = torch.device("cpu")
    problem = describe(batch, channels, tuple(size), window, channels_last, dtype, device, sets)
    x = torch.empty(16, dtype=dtype)  # only its type and its alignment matter
    table = torch.empty(1, dtype=torch.promote_types(dtype, torch.float32))
    order = x if ordered else None
    with mock.patch.object(Launch, "__call__", compile_only):
        backend.forward(problem, x, order, table, x)
        backend.backward(problem, x, order, table, x, x, table)
    return list(kernels.values())
