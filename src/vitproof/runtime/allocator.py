"""Tuning of glibc's allocator for models that run on the CPU."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

# Parameter numbers of mallopt, from malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_MMAP_MAX = -4


@contextmanager
def retain_freed_memory() -> Iterator[None]:
    """Keep freed memory in the process for the duration of the context. Does nothing without glibc.

    By default glibc returns freed activations to the kernel, which zeroes the pages again for the next forward pass.
    That takes about 15% of a training step.
    """
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, -1)
    try:
        yield
    finally:
        # The values that glibc's dynamic thresholds reach in a program that frees large blocks.
        libc.mallopt(_M_MMAP_MAX, 1 << 16)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 64 << 20)
        libc.malloc_trim(0)
