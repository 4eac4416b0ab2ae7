"""The random state in a checkpoint: one for all ranks, unless the user has seeded them apart."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from abreast.comm import objects
from abreast.comm.fingerprint import Call
from abreast.comm.scope import Scope
from abreast.errors import warn
from abreast.runtime import randomness


def collect(scope: Scope, call: Call, own: dict[str, Any]) -> list[dict[str, Any]]:
    """On rank 0, return the common state, or else each rank's."""
    states = objects.gather(scope.world, call, own, 0)
    return states[:1] if all(_is_same(own, state) for state in states[1:]) else states


def choose(scope: Scope, states: list[dict[str, Any]]) -> dict[str, Any]:
    """Return this rank's share of what `collect` returned."""
    if len(states) == 1:
        return states[0]
    if len(states) != scope.size and scope.rank == 0:
        warn(
            f"the checkpoint's {len(states)} ranks each had random numbers of their own, so with "
            f"{scope.size} the run cannot draw what it would have. Seed all ranks alike."
        )
    if scope.rank < len(states):
        return states[scope.rank]
    return randomness.export_state(scope.device)


def _is_same(one: dict[str, Any], other: dict[str, Any]) -> bool:
    return one.keys() == other.keys() and all(
        value.equal(other[key]) if isinstance(value, Tensor) else value == other[key]
        for key, value in one.items()
    )
