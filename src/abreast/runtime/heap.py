"""Keep the C library from returning a step's gradients to the system at every step."""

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
    is_tuned = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    if platform.libc_ver()[0] == "glibc" and not is_tuned:
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_TRIM_THRESHOLD, 2**30)
        # Setting either stops both from adapting, so give this one the most that it adapts to.
        mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)
