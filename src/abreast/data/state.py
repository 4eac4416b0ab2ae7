"""A loader's `state_dict`: write it, see that it fits, and read it. Keys are only ever added."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any, NamedTuple

from abreast.data.carried import Carried
from abreast.data.divided import DividedSource
from abreast.data.seeding import Draw
from abreast.data.source import Place, Source
from abreast.data.tracker import Beginning, Cursor
from abreast.errors import ConfigError

_REQUIRED = {"seed", "epoch", "position", "bookmark", "step", "source"}
_AFRESH = "again, or leave it out of the state to start its epoch afresh."


class Draft(NamedTuple):
    cursor: Cursor
    source: Source
    habits: dict[str, Any]
    carried: dict[str, Any]
    draws: bool
    rank: int

    @property
    def is_by_rank(self) -> bool:
        """Only `world.batches` has anything that differs by rank, and the state has this rank's."""
        return isinstance(self.source, DividedSource)

    def make(self) -> dict[str, Any]:
        cursor, source, carried, rank = self.cursor, self.source, self.carried, self.rank
        state = {
            **cursor.place._asdict(),
            "step": cursor.step,
            "source": source.identity(),
            "drawn": list(cursor.draw or ()) if self.draws else None,
            "begun": cursor.beginning is not None,
            **self.habits,
            "earlier_seeds": cursor.beginning.earlier_seeds if cursor.beginning else [],
            "carried": {rank if self.is_by_rank else 0: carried} if carried else {},
        }
        if isinstance(source, DividedSource):
            state["batch_sizes"] = {rank: source.own_batch_size()}
        return copy.deepcopy(state)


def check(state: Mapping[str, Any], source: Source, carried: Carried, rank: int) -> None:
    if not isinstance(state, Mapping) or not set(state) >= _REQUIRED:
        raise ConfigError("this is not the state of an abreast loader.")
    for name, now in source.identity().items():
        then = state["source"].get(name)
        if then != now and name != "ranks":
            what = "dataset length" if name == "length" else name
            raise ConfigError(f"the loader was saved with {what} {then!r}, but has {now!r}.")
        if then != now and state["position"]:
            raise ConfigError(
                f"world.batches was saved in mid-epoch with {then} processes, and cannot go on "
                f"exactly with {now}, since your own code divides the data. Use {then} {_AFRESH}"
            )
    if isinstance(source, DividedSource) and state["position"]:
        then, now = state.get("batch_sizes", {}).get(rank), source.own_batch_size()
        if then not in (None, now) and now is not None:
            raise ConfigError(
                f"world.batches was saved in mid-epoch with batch size {then}, and with {now} it "
                f"would skip or repeat samples, since it counts batches. Use {then} {_AFRESH}"
            )
    if not carried.fits(carried_of(state, carried, rank)):
        raise ConfigError(
            "the loader was saved with another number of random generators in its sampler or "
            "stream, such as a `generator=`, so the order would be another. Build it as it was."
        )


def carried_of(state: Mapping[str, Any], carried: Carried, rank: int) -> dict[str, Any]:
    """Return what this rank's samplers had at the start of the saved epoch."""
    if "carried" not in state:
        return carried.from_torch_generators(state.get("generators", []))
    by_rank = state["carried"]
    found: dict[str, Any] = copy.deepcopy(by_rank.get(rank, by_rank.get(0, {})))
    return found


def cursor_of(state: Mapping[str, Any], source: Source, carried: dict[str, Any]) -> Cursor:
    known = {name: copy.deepcopy(state[name]) for name in Place._fields if name in state}
    place = Place(**known)._replace(samples=state.get("samples"))
    if "carried" not in state and type(source.dataset).__module__.startswith("datasets."):
        # The first format trusted every stream's state, and these drop their shuffle buffer.
        place = place._replace(bookmark=None)
    draw = Draw(*state["drawn"]) if state.get("drawn") else None
    has_begun = state.get("begun", place.position > 0)
    earlier = [(tuple(caller), seed) for caller, seed in state.get("earlier_seeds", ())]
    return Cursor(place, state["step"], draw, Beginning(carried, earlier) if has_begun else None)
