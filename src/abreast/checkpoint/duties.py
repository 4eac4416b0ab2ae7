"""Which of a script's checkpointers saves at a batch, if it has several. Nothing here communicates.

Savers come in the order in which they were made.
"""

from __future__ import annotations

from collections.abc import Sequence
from enum import Enum

from torch.optim import Optimizer

from abreast.checkpoint.saver import Saver
from abreast.checkpoint.schedule import Chance
from abreast.data.loader import Loader


class Duty(Enum):
    NONE = "none"
    WAIT = "wait"
    """For the last checkpoint, which is enough."""
    SAVE = "save"
    SAVE_ASIDE = "save aside"
    """Under a name, which a bare `restore()` passes over."""


def chances(savers: Sequence[Saver], loader: Loader) -> dict[Saver, Chance]:
    """Return those whose run could go on from just before the next batch of `loader`."""
    holders = [saver for saver in savers if saver.state.name_of(loader) is not None]
    if holders:
        found = {
            saver: chance
            for saver in holders
            if (chance := saver.schedule.chance_as_leader(loader))
            and not any(_has_succeeded(later, saver) for later in holders[holders.index(saver) :])
        }
        if found:  # One with no loader saves where the others do.
            chance = next(iter(found.values()))
            found |= {s: chance for s in savers if not s.state.has_loader and _is_active(s)}
        return found
    if any(saver.schedule.is_in_training() for saver in savers):
        return {}  # This is an evaluation, in the midst of a step's code.
    is_led = any(saver.state.loaders() for saver in savers)
    return {
        saver: chance
        for saver in savers
        if _is_active(saver)
        and (chance := saver.schedule.chance_as_follower(loader, is_only_resort=not is_led))
    }


def fullest(savers: Sequence[Saver]) -> list[Saver]:
    """Leave out each one whose entries another saves in the same directory."""
    ranked = sorted(savers, key=lambda saver: len(saver.state.names))
    return [
        saver
        for position, saver in enumerate(ranked)
        if not any(
            other.directory == saver.directory and {*other.state.names} >= {*saver.state.names}
            for other in ranked[position + 1 :]
        )
    ]


def takes_over(new: Saver, earlier: Saver) -> bool:
    """As when a notebook's cell is run again."""
    has_same_place = _have_same_place(new, earlier) and new.keep == earlier.keep
    return has_same_place and new.schedule.every is not None


def are_siblings(one: Saver, other: Saver) -> bool:
    return _have_same_place(one, other) and one.keep != other.keep


def only_reads(saver: Saver, savers: Sequence[Saver]) -> bool:
    """Say whether it only loaded the weights from which another checkpointer's run starts."""
    if not saver.has_restored or saver.has_saved or saver.schedule.every is not None:
        return False
    return any(
        (saver.has_borrowed and not other.has_borrowed)
        or (other.began_afresh and {*other.state.names} >= {*saver.state.names})
        for other in savers
        if other is not saver and other.state.shares_parameters(saver.state)
    )


def on_a_signal(saver: Saver, savers: Sequence[Saver]) -> Duty:
    """Return what `saver` must do if its state has moved. Rank 0's answer counts."""
    if only_reads(saver, savers):
        return Duty.NONE
    if saver.is_safe():
        return Duty.WAIT
    if _goes_on_from_own_save(saver, savers):
        return Duty.SAVE_ASIDE if saver.schedule.has_been_stepped() else Duty.WAIT
    return Duty.SAVE


def _goes_on_from_own_save(saver: Saver, savers: Sequence[Saver]) -> bool:
    """Say whether the script saves between passes over a loader whose place nobody saves.

    So does an RL loop, which makes a loader in each iteration. From a batch it could not go on: it
    would begin the pass again, with weights that have had some of it.
    """
    is_placeless = not any(other.state.has_loader for other in savers)
    is_by_hand = saver.schedule.every is None and saver.saves_between_passes
    return is_placeless and is_by_hand and saver.state.has_optimizer


def is_starting(saver: Saver, optimizer: Optimizer) -> bool:
    """Say whether the script counts on its periodic saves, and it has made none yet."""
    is_wanted = saver.state.things() is not None or saver.state.has(optimizer)
    return is_wanted and saver.schedule.every is not None and not saver.has_saved_by_itself


def _have_same_place(one: Saver, other: Saver) -> bool:
    return one.directory == other.directory and {*one.state.names} == {*other.state.names}


def _is_active(saver: Saver) -> bool:
    return saver.schedule.has_been_stepped() or not saver.state.has_optimizer


def _has_succeeded(later: Saver, earlier: Saver) -> bool:
    """Say whether training has gone over to another model, as in a sweep with one loader."""
    is_idle = earlier.state.has_optimizer and earlier.schedule.stepped_at <= later.schedule.made_at
    return is_idle and later.schedule.stepped_at > later.schedule.made_at
