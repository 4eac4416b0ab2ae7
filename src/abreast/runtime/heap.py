"""Tell the C library how much of the memory that a step frees it is to keep."""

from __future__ import annotations

import ctypes
import os
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def keep_freed_memory() -> None:
    """Let glibc keep up to 1 GB of free heap, unless the user has tuned it.

    `zero_grad` frees the whole gradient at once. That is enough for glibc to shrink the heap, and
    the next backward pass then pays a page fault for every 4 KB of it.
    """
    _tune(kept=2**30, mapped_from=32 * 2**20)


def return_freed_memory() -> None:
    """Have glibc map each large block by itself, unless the user has tuned it.

    A sharded model's gathered blocks come and go among slices that stay, and so fragment the heap.
    """
    _tune(kept=2**27, mapped_from=4 * 2**20)


def _tune(*, kept: int, mapped_from: int) -> None:
    """Setting either stops both from adapting. 32 MB is the most that `mapped_from` adapts to."""
    is_tuned = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    if platform.libc_ver()[0] == "glibc" and not is_tuned:
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_TRIM_THRESHOLD, kept)
        mallopt(_M_MMAP_THRESHOLD, mapped_from)
