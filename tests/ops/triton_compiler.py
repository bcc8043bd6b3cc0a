"""Compiles the kernels that a call would launch, for a GPU that need not be there.

It runs in a process of its own, since Triton decides on import whether it interprets or compiles.
"""

from types import SimpleNamespace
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
    launches: list | None = None
    utils = SimpleNamespace(
        load_binary=lambda name, binary, *_: (name, hash(binary), 0, 0, 1024),
        get_device_properties=lambda device: {"max_shared_mem": 2**16},
        unload_module=lambda module: None,
    )

    def launcher_cls(self, source, metadata):
        return lambda *arguments: self.launches.append(arguments)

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


def repeated_launches():
    """The grid, binary and arguments that reach the driver, for a call, its repeat, and two more.

    The third has unaligned memory. Each comes with how often Triton bound the arguments so far.
    """
    import triton

    from rankpool.ops.triton import unrolled

    triton.runtime.driver.set_active(AbsentDriver(89, launches := []))
    x, table, window = torch.empty(64), torch.empty(4), make_window(2, 2)
    run = unrolled.plan_forward(describe(1, 64, (4, 4), window, True, x.dtype, x.device, 1))
    found = []
    with mock.patch.object(unrolled._forward, "run", wraps=unrolled._forward.run) as binding:
        for start in (0, 4, 1, 8):
            run(x[start:], None, table, x)
            *grid, _, binary = launches[-1][:5]
            arguments = [a.storage_offset() if torch.is_tensor(a) else a for a in launches[-1][9:]]
            found.append((grid, binary, arguments, binding.call_count))
    return found
