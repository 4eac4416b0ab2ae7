"""Make checkpoints of a restore point, on one rank, or say why it is no state that the run had."""

from __future__ import annotations

import pickle
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from abreast.checkpoint import by_rank, layout
from abreast.checkpoint.finite import are_finite
from abreast.checkpoint.point import GRADIENTS, RANDOM, Key, Member, Point, Unfit
from abreast.checkpoint.points import Others, can_travel, is_by_rank
from abreast.checkpoint.staging import Stage
from abreast.data.meter import joined


class Assembled(NamedTuple):
    entries: dict[str, Any]
    remarks: list[str]
    """What its meters lack."""


class Assembly:
    def __init__(
        self, point: Point, others: Others | None, rank: int, only_on_main: Collection[Key]
    ) -> None:
        point.verify()
        if others is None:
            raise Unfit("the ranks had not yet compared their states, which takes two steps")
        self.point, self._others, self._rank = point, others, rank
        self._reports = others.reports.by_rank()
        self._values: dict[Key, dict[int, Any]] = {}
        for key, digest in point.digests:
            what = "their random state" if key == RANDOM else repr(key[1])
            if key in others.apart and is_by_rank(point, key):
                is_current = others.is_exact or (key, digest) in self._reports[rank].digests
                is_known = len(others.values.get(key, ())) == len(self._reports)
                if not (is_current and is_known and can_travel(point, key)):
                    raise Unfit(f"the ranks differ in {what}, and it does not know the others'")
                self._values[key] = {r: pickle.loads(v) for r, v in others.values[key].items()}
            elif rank and (key in others.apart or key in only_on_main):
                raise Unfit(f"a checkpoint holds rank 0's {what}, and its own may be another")

    def checkpoint(self, number: int) -> Assembled:
        """Return what the checkpointer of this number saves. It may share the live tensors."""
        point, member, remarks = self.point, self.point.members[number], list[str]()
        states = {name: self._state(key, member, remarks) for name, key in member.keys.items()}
        apart = {n: k for n, k in member.keys.items() if k in self._values and k in point.frozen}
        differing = {
            rank: by_rank.as_saved(
                {n: self._values[k][rank] for n, k in apart.items() if k not in point.loaders}
            )
            for rank in (range(1, len(self._reports)) if apart else ())
        }
        random = self._values.get(RANDOM) or {0: point.thaw(RANDOM).state}
        waiting = number, GRADIENTS
        states[layout.OWN] = {
            "in_epoch": True,
            "leader": member.leader,
            "random": [random[rank] for rank in sorted(random)],
            "by_rank": {rank: theirs for rank, theirs in differing.items() if theirs},
            "gradients": point.thaw(waiting).state if waiting in point.frozen else {},
            **member.saver.describe(),
        }
        staged = Stage().prepare(states, copy=False)
        staged.entries[layout.OWN]["types"] = staged.types
        return Assembled(staged.entries, remarks)

    def _state(self, key: Key, member: Member, remarks: list[str]) -> Any:
        point, values = self.point, self._values.get(key)
        if key in point.meters:
            return self._meter(key, remarks)
        if draft := point.loaders.get(key):
            state = draft.make()
            if draft.is_by_rank:
                carried = values or dict.fromkeys(self._reports, draft.carried)
                state["carried"] = {rank: theirs for rank, theirs in carried.items() if theirs}
            return state
        if values is not None:
            return values[0]
        state, tensors = point.thaw(key)
        watched = {p.data_ptr() for p in member.saver.watched_parameters() if p.requires_grad}
        excused = {p.data_ptr() for p in member.saver.state.parameters()} - watched
        learned = (
            t for t, at, is_one in tensors if at in watched or (is_one and at not in excused)
        )
        if not are_finite(learned):
            raise Unfit(f"the parameters were not finite at step {point.step}")
        return state

    def _meter(self, key: Key, remarks: list[str]) -> Mapping[Any, Any]:
        own, is_exact = self.point.meters[key], self._others.is_exact
        sums = {
            rank: then if is_exact else now
            for rank, report in self._reports.items()
            for theirs, then, now in report.meters
            if theirs == key
        }
        told = sums.get(self._rank)
        if told is None or told.resets != own.resets:  # All ranks reset a meter together.
            sums, told = {}, own._replace(added=0)
        if own.added != told.added:
            remarks.append(f"{key[1]!r} lacks what the other ranks added after the last loop")
        sums[self._rank] = own
        if late := sum(theirs.late for theirs in sums.values()):
            remarks.append(f"{key[1]!r} lacks {late} values that were still on a device")
        return joined(sums[rank] for rank in sorted(sums))
