"""Entries in which the ranks differ, such as a dict with each rank's own running total."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from torch.nn import Module
from torch.optim import Optimizer

from abreast.checkpoint import digests
from abreast.checkpoint.staging import Stage, rehearse
from abreast.checkpoint.stand_ins import revive
from abreast.comm import objects
from abreast.comm.fingerprint import Call
from abreast.comm.scope import Scope
from abreast.data.loader import Loader
from abreast.errors import CheckpointError, warn

Differing = dict[int, dict[str, tuple[Any, Any]]]
"""For a rank, each entry in which it differs from rank 0: the state as saved, and its types."""


def collect(
    scope: Scope, call: Call, things: Mapping[str, Any], states: Mapping[str, Any]
) -> Differing:
    """Return them on rank 0. Models, optimizers and loaders are the same on all ranks."""
    keys = [k for k, thing in things.items() if not isinstance(thing, (Module, Optimizer, Loader))]
    if scope.size == 1 or not keys:
        return {}
    own = {}
    for key in keys:
        with suppress(CheckpointError):  # On rank 0, staging raises it again, for all.
            is_dict = states[key] is things[key]
            own[key] = digests.of_state(rehearse({key: states[key]})), is_dict or _keys(states[key])
    main = objects.all_gather(scope.world, call, own)[0]
    # A `state_dict` with other keys than rank 0's is one that has gathered everything there.
    differing = {
        key: states[key]
        for key in own.keys() & main.keys()
        if own[key][0] != main[key][0] and own[key][1] == main[key][1]
    }
    sent = as_saved(differing)
    return {
        rank: theirs
        for rank, theirs in enumerate(objects.gather(scope.world, call, sent, 0))
        if theirs
    }


def as_saved(states: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    staged = Stage().prepare(states, copy=False)
    return {key: (state, staged.types.get(key)) for key, state in staged.entries.items()}


def choose(scope: Scope, saved: dict[str, Any], differing: Differing, ranks: int) -> None:
    """Put this rank's own into `saved`, if there are as many `ranks` as saved them."""
    if ranks == scope.size:
        own = differing.get(scope.rank, {})
        saved.update((key, revive(*own[key])) for key in own.keys() & saved.keys())
        return
    keys = sorted({key for theirs in differing.values() for key in theirs} & saved.keys())
    if keys and scope.rank == 0:
        warn(
            f"the checkpoint's {ranks} ranks each had their own {keys}, so with {scope.size} all "
            "get rank 0's. Keep the same values on every rank, such as those of world.sum."
        )


def _keys(state: Any) -> list[str] | None:
    return sorted(map(repr, state)) if isinstance(state, Mapping) else None
