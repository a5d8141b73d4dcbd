"""Settings of the process that makes a report."""

import contextlib
import ctypes
import os

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8  # from glibc's malloc.h


def prepare_for_arrays() -> None:
    """Call it before numpy is imported."""
    # numpy would start a busy thread on every core, next to the job that is being recorded.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # By default each chunk's arrays go back to the kernel, and the next chunk faults them in again.
    # One heap for all threads keeps the memory that is held back small.
    with contextlib.suppress(AttributeError):  # not glibc
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_ARENA_MAX, 1)
        mallopt(_M_MMAP_THRESHOLD, 16 << 20)
        mallopt(_M_TRIM_THRESHOLD, 64 << 20)
