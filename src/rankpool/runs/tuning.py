"""Process-wide settings that speed training up. Programs call this; a library must not."""

import ctypes
import functools
import gc
import os
import platform

# From glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4


@functools.cache
def tune_process() -> None:
    """Call this after importing Lightning."""
    # glibc returns large blocks to the system when they are freed, so every step would fault in
    # the pages of all its activations again.
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
    # Lightning turns this on for the sake of forked CUDA workers, which are not used here. With
    # it, a run on the CPU looks for NVIDIA's library in every optimizer step.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "0"
    gc.freeze()  # spares the collector the objects that the imports made
