"""`rankpool check`: a report on this machine, to read or to paste into a bug report."""

import argparse
import platform
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version

from rankpool import __version__
from rankpool.errors import InputError


def check(args: list[str]) -> None:
    about = (
        "Hold the kernels to the definition and replay to the ordinary path, and time the layer's "
        "forward + backward beside max pooling. The status is 1 if anything differs."
    )
    parser = argparse.ArgumentParser("rankpool check", description=about)
    parser.add_argument("--device", help="such as cpu or cuda:1; by default the one that fit takes")
    name = parser.parse_args(args).device

    import torch

    from rankpool.devices import describe_device, usable_device
    from rankpool.diagnosis import diagnose
    from rankpool.ops import default_backend
    from rankpool.runs.process import run_conditions

    device, versions = usable_device(name), [f"Python {platform.python_version()}"]
    for package in ("torch", "triton", "numba", "lightning"):
        with suppress(PackageNotFoundError):
            versions.append(f"{package} {version(package)}")
    threads = f"{torch.get_num_threads()} threads, {torch.backends.cpu.get_cpu_capability()}"
    print(f"rankpool {__version__} with {', '.join(versions)}")
    print(f"system    {platform.platform()}, {threads}")
    print(f"device    {describe_device(device)}")
    print(f"back end  {default_backend(device)}\n", flush=True)
    faults = 0
    with run_conditions():
        for subject, text, is_fault in diagnose(device):
            print(f"{'FAILED' if is_fault else 'ok':<8}{subject:<29}{text}", flush=True)
            faults += is_fault
    if faults:
        raise InputError(f"{faults} check(s) failed.")
