"""Files through which the ranks of a supervisor meet, and which no other user can open.

They are in memory and have no name, so nothing is left of them however the run ends.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import NamedTuple

from abreast.launch import link


class PrivateFiles(NamedTuple):
    """Their descriptors, which each rank inherits."""

    store: int
    counter: int

    @property
    def store_path(self) -> str:
        return f"/proc/self/fd/{self.store}"


@contextmanager
def create() -> Iterator[PrivateFiles | None]:
    """In the supervisor. There are none where the system is not Linux, or has no /proc."""
    with ExitStack() as stack:
        files, descriptors = None, []
        with suppress(AttributeError, OSError):
            for name in PrivateFiles._fields:
                descriptors.append(os.memfd_create(f"abreast {name}"))  # type: ignore[attr-defined,unused-ignore]
                stack.callback(os.close, descriptors[-1])
                os.fchmod(descriptors[-1], 0o600)
            if os.path.exists(PrivateFiles(*descriptors).store_path):
                files = PrivateFiles(*descriptors)
        yield files


def inherited() -> PrivateFiles | None:
    """In a rank. A process that the rank has started has none."""
    numbers = os.environ.get(link.PRIVATE_FILES)
    return PrivateFiles(*map(int, numbers.split())) if numbers and link.is_supervised() else None
