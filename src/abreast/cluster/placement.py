"""One process's place in a job, as its launcher describes it."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Placement:
    """Who this process is, and where the ranks meet.

    A local number is None where the launcher does not give it: the ranks count it once they
    have connected. `address` and `port` are None in a world of one. `warnings` are for the
    caller to show.
    """

    launcher: str
    rank: int
    size: int
    local_rank: int | None
    local_size: int | None
    address: str | None
    port: int | None
    warnings: tuple[str, ...] = ()
