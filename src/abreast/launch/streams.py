"""Stand in for standard streams that were closed, as by `>&-`."""

from __future__ import annotations

import os
import sys


def open_standard_streams() -> None:
    """Point each closed one at the null device.

    Otherwise the next pipe or socket would take its number, and the ranks would print into that.
    """
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115
