"""Process-wide settings that speed training up. Programs call this; a library must not."""

import ctypes
import functools
import gc
import platform

# From glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4


@functools.cache
def tune_process() -> None:
    """Keep freed memory for the next step, and spare the garbage collector the imports.

    glibc returns large blocks to the system when they are freed, so every step would fault in
    the pages of all its activations again.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
    gc.freeze()
