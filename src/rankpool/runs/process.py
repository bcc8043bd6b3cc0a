"""Making the process fast and quiet while a run lasts, and leaving it as it was."""

import ctypes
import gc
import logging
import os
import platform
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from lightning.pytorch.utilities.seed import isolate_rng

# Lightning's tips and greetings. Profilers and callbacks report through loggers of their own.
_CHATTY = (
    *(f"{package}.utilities.rank_zero" for package in ("lightning.pytorch", "pytorch_lightning")),
    *("lightning.fabric", "lightning.pytorch.accelerators", "lightning.pytorch.trainer"),
)
_EXPECTED = (
    r".*is smaller than the logging interval",  # everything is logged once an epoch
    r"It is recommended to use `self\.log",  # the values are summed over devices already
    r"You called `self\.log\(.*but have no logger",
    r"Using `DistributedSampler` with the dataloaders",  # there is none
    r".*isinstance\(treespec, LeafSpec\)",  # Lightning's use of torch
    r"Found \d+ module\(s\) in eval mode",  # a frozen backbone's
    r"Training ended before epoch",  # a run refuses that
)
# glibc returns large blocks to the system when they are freed, so every step would fault in the
# pages of all its activations again. By number in malloc.h: our value, and glibc's usual one.
_MALLOC_OPTIONS = {-4: (0, 2**16), -3: (2**25, 2**25), -1: (2**31 - 1, 2**26)}


@contextmanager
def run_conditions() -> Iterator[None]:
    with ExitStack() as stack, warnings.catch_warnings(), isolate_rng(include_cuda=False):
        for pattern in _EXPECTED:
            warnings.filterwarnings("ignore", pattern)
        for logger in map(logging.getLogger, _CHATTY):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.WARNING)
        if platform.libc_ver()[0] == "glibc":
            for option, (ours, usual) in _MALLOC_OPTIONS.items():
                ctypes.CDLL(None).mallopt(option, ours)
                stack.callback(ctypes.CDLL(None).mallopt, option, usual)
        # Lightning turns this on for the sake of forked CUDA workers, which are not used here.
        # With it, a run on the CPU looks for NVIDIA's library in every optimizer step.
        os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "0"
        gc.freeze()  # spares the collector the objects that the imports made
        stack.callback(gc.unfreeze)
        yield
