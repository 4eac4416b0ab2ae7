"""Notice ranks that use torch but join no group, and so are separate jobs."""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from abreast.launch import link

SECONDS_TO_JOIN = 60
_SECONDS_BETWEEN_LOOKS = 0.5


def describe(size: int, has_ended: bool) -> str:
    finding = (
        f"no rank joined a process group, so these were {size} separate jobs."
        if has_ended
        else f"no rank has joined a process group in {SECONDS_TO_JOIN} s, so as yet these are "
        f"{size} separate jobs."
    )
    return (
        f"{finding}\nTo train one model, the script must call `abreast.init()` or "
        "`torch.distributed.init_process_group()`, or give its trainer a distributed strategy."
    )


@contextmanager
def watching() -> Iterator[None]:
    """Around a rank's script: tell the supervisor if it stays alone for long, or to the end."""
    ended, joined = threading.Event(), threading.Event()

    def is_alone() -> bool:
        # `init_process_group` installs an exception hook, which outlasts a short-lived group.
        has_hook = str(getattr(sys.excepthook, "__module__", "")).startswith("torch.distributed")
        c10d = sys.modules.get("torch.distributed")
        if has_hook or getattr(c10d, "is_initialized", bool)():
            joined.set()
        return "torch" in sys.modules and not joined.is_set()

    def watch() -> None:
        waited = 0.0
        while not joined.is_set() and not ended.wait(_SECONDS_BETWEEN_LOOKS):
            was_early = waited < SECONDS_TO_JOIN
            waited += _SECONDS_BETWEEN_LOOKS if is_alone() else 0
            if was_early and waited >= SECONDS_TO_JOIN:
                link.tell("alone", False)

    threading.Thread(target=watch, name="abreast solitude", daemon=True).start()
    try:
        yield
    finally:
        ended.set()
        if is_alone():
            link.tell("alone", True)
