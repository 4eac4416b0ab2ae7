"""Spare a starting rank the garbage collector's full passes.

Importing torch and its compiler sets off five, which find next to nothing and take a ninth of the
time to the first step. The young generations, where a training step's cycles die, go on as usual.
"""

from __future__ import annotations

import gc
from time import process_time

_CPU_SECONDS = 10.0
_NEVER = 2**30


def put_off_full_collections() -> None:
    """Make none in this process's first seconds of work. Thresholds that a script sets are kept."""
    usual = gc.get_threshold()
    gc.set_threshold(*usual[:2], _NEVER)

    def resume(phase: str, info: object) -> None:
        if phase == "stop" and process_time() > _CPU_SECONDS:
            gc.callbacks.remove(resume)
            *young, oldest = gc.get_threshold()
            if oldest == _NEVER:
                gc.set_threshold(young[0], young[1], usual[2])

    gc.callbacks.append(resume)
