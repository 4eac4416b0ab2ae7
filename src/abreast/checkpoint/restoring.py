"""Load what a checkpoint holds into the things on every rank, or say why it does not fit."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch.optim import Optimizer

from abreast.checkpoint import digests, entries
from abreast.checkpoint.places import Place
from abreast.checkpoint.state import reach
from abreast.comm import objects
from abreast.comm.fingerprint import Call
from abreast.comm.scope import Scope
from abreast.data.loader import Loader
from abreast.errors import CheckpointError, call_site, name_ranks
from abreast.shard.slices import divide_state

_MOST_DIFFERENCES = 8


def describe_data(things: Mapping[str, Any]) -> dict[str, str]:
    return {key: digests.of_data(t) for key, t in things.items() if isinstance(t, Loader)}


def require_same_data(
    folder: Place | str, own: Mapping[str, Any], seed: int, data: dict[str, str]
) -> None:
    """Refuse a dataset that was drawn from another seed, as by `random_split`.

    Another seed does no harm by itself, since the random state is restored. Nor does other data
    with the same seed, which the script must have meant.
    """
    then, described = own.get("seed", seed), own.get("data", {})
    others = [key for key in data if described.get(key, data[key]) != data[key]]
    if then != seed and others:
        raise CheckpointError(
            f"{folder} was saved by a run with seed {then}. This one has seed {seed}, and the "
            f"loader {others[0]!r} has other samples, as happens with random_split. It would train "
            "on what that run held out. Nothing was changed. Start with that run's seed:\n\n"
            f"    world = abreast.init(seed={then})"
        )


def require_fit(
    scope: Scope,
    call: Call,
    folder: Place | str,
    things: Mapping[str, Any],
    saved: Mapping[str, Any],
    described: Mapping[str, Any],
) -> None:
    found = [
        f"  {key}: {difference}"
        for key, thing in things.items()
        for difference in entries.differences(thing, saved[key], described[key])
    ]
    if more := len(found[_MOST_DIFFERENCES:]):
        found[_MOST_DIFFERENCES:] = [f"  and {more} more"]
    if complaint := _first_complaint(scope, call, "\n".join(found)):
        raise CheckpointError(
            f"{folder} does not fit the state of {complaint[0]} at {call_site()}:\n\n"
            f"{complaint[1]}\n\nNothing was changed. Build the same things as the run that "
            "saved it, or use another directory."
        )


def load(
    scope: Scope, call: Call, folder: Place | str, things: Mapping[str, Any], saved: dict[str, Any]
) -> CheckpointError | None:
    """Empty `saved` into the things. Return the error to raise, if that went only part way."""
    filler, problem, cause = entries.filler_for(things), "", None
    for key in entries.in_loading_order(things):
        try:
            entries.load(things[key], saved.pop(key), filler)
        except Exception as error:
            problem, cause = f"{key} raised {type(error).__name__}: {error}", error
            break
    for optimizer in (thing for thing in reach(things.values()) if isinstance(thing, Optimizer)):
        divide_state(optimizer)
    if not (complaint := _first_complaint(scope, call, problem)):
        return None
    torn = CheckpointError(
        f"{folder} was only partly restored, because on {complaint[0]}, {complaint[1]}\n\n"
        "The run cannot train or save from this mixed state. The checkpoint is unchanged."
    )
    torn.__cause__ = cause
    return torn


def _first_complaint(scope: Scope, call: Call, own: str) -> tuple[str, str] | None:
    """Return the ranks that have it and the complaint, on all ranks, if any has one."""
    complaints = objects.all_gather(scope.world, call, own)
    if (first := next(filter(None, complaints), None)) is None:
        return None
    return name_ranks(r for r, theirs in enumerate(complaints) if theirs == first), first
