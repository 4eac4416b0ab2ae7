"""The random state in a checkpoint: one for all ranks, unless the user has seeded them apart."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from abreast import randomness
from abreast.comm.channel import Channel
from abreast.comm.fingerprint import Call
from abreast.errors import warn


def collect(channel: Channel, call: Call, own: dict[str, Any]) -> list[dict[str, Any]]:
    """On rank 0, return the common state, or else each rank's."""
    states = channel.gather(call, own, dst=0)
    return states[:1] if all(_is_same(own, state) for state in states[1:]) else states


def choose(channel: Channel, states: list[dict[str, Any]]) -> dict[str, Any]:
    """Return this rank's share of what `collect` returned."""
    if len(states) == 1:
        return states[0]
    if len(states) != channel.size and channel.rank == 0:
        warn(
            f"the checkpoint's {len(states)} ranks each had random numbers of their own, so with "
            f"{channel.size} the run cannot draw what it would have. Seed all ranks alike."
        )
    if channel.rank < len(states):
        return states[channel.rank]
    return randomness.export_state(channel.device)


def _is_same(one: dict[str, Any], other: dict[str, Any]) -> bool:
    return one.keys() == other.keys() and all(
        value.equal(other[key]) if isinstance(value, Tensor) else value == other[key]
        for key, value in one.items()
    )
