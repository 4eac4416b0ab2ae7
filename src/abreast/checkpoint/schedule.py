"""When one checkpointer saves by itself. Nothing here communicates.

Every answer is the same on all ranks, but for those that read the clock.
"""

from __future__ import annotations

import time
from datetime import timedelta
from enum import Enum
from weakref import WeakKeyDictionary

from abreast.checkpoint.state import State
from abreast.comm.scope import Scope
from abreast.data.loader import Loader
from abreast.errors import ConfigError, call_site

_NO_BATCH = """\
`every` saves just before a loader hands out a batch, so it would never save here. Take each \
batch straight from a loader in the state, not from a list or from itertools.cycle:

    train = world.loader(dataset, 256, steps=10_000)  # or world.batches(your_data_loader)
    saver = world.checkpointer(directory, {..., "train": train}, every=500)
    for batch in train:
        ...

Or leave out `every`, and call `saver.save()` yourself."""


Mark = tuple[int, WeakKeyDictionary[Loader, int]]
"""The optimizer steps that a state has had, and the steps of its loaders."""


class Chance(Enum):
    """Whether a run could go on from just before a batch."""

    SURE = "sure"
    IF_IT_TRAINS = "if it trains"
    """The batch may belong to an evaluation, in the midst of the code that ends an epoch."""


class Schedule:
    def __init__(self, scope: Scope, state: State, every: int | timedelta | None) -> None:
        self._scope, self._state, self.every = scope, state, every
        self._work_when_made = scope.gradients + scope.optimizer_steps
        self.made_at = self.stepped_at = scope.optimizer_steps
        """The steps of all optimizers when it was made, and at the last on its parameters."""
        self._steps = 0
        self._stray_steps, self._stray_since, self._stray_place = 0, 0.0, self.progress()[1:]
        self.restart(self.mark())

    @property
    def optimizer_steps(self) -> int:
        """Those that have begun on the state's parameters."""
        return self._steps

    def progress(self) -> tuple[int, ...]:
        """Return counts that change when the state's parameters are stepped or its loaders move."""
        return self._steps, *(loader.tracker.saved.step for loader in self._state.loaders())

    def mark(self) -> Mark:
        steps = {loader: loader.tracker.saved.step for loader in self._state.loaders()}
        return self._steps, WeakKeyDictionary(steps)

    def restart(self, mark: Mark) -> None:
        """Count the interval from a checkpoint that was taken at `mark`."""
        self._steps_when_saved, self._loaders_when_saved = mark
        self.restart_clock()

    def add_loaders(self) -> None:
        """Count from now for those that have come into the state since the last checkpoint."""
        for loader, step in self.mark()[1].items():
            self._loaders_when_saved.setdefault(loader, step)

    def restart_clock(self) -> None:
        self._time_when_saved = time.monotonic()

    def is_due_by_steps(self, loader: Loader) -> bool:
        if not isinstance(every := self.every, int):
            return False
        if (then := self._loaders_when_saved.get(loader)) is None:
            return self._steps - self._steps_when_saved >= every
        return loader.tracker.saved.step // every != then // every

    def is_due_by_time(self) -> bool:
        if not isinstance(self.every, timedelta):
            return False
        return time.monotonic() - self._time_when_saved >= self.every.total_seconds()

    # Which batches are chances to save.

    def leader(self) -> Loader | None:
        """Return the state's loader that sets the run's epochs now."""
        loaders = self._state.loaders()
        trained = [loader for loader in loaders if loader.tracker.has_trained]
        under_way = [loader for loader in trained if loader.tracker.is_iterating]
        had_steps = [loader for loader in loaders if loader.tracker.saved.step]
        return next(iter(under_way or trained or had_steps or loaders), None)

    def is_in_training(self) -> bool:
        trackers = (loader.tracker for loader in self._state.loaders())
        return any(tracker.has_trained and tracker.is_iterating for tracker in trackers)

    def is_in_a_step_around(self, loader: Loader) -> bool:
        """Say whether `loader` is read while the state's own has a batch out."""
        leader = self.leader()
        if leader is None or leader is loader:
            return False
        return leader.tracker.is_iterating and not leader.tracker.pass_is_a_look

    def chance_as_leader(self, loader: Loader) -> Chance | None:
        tracker, loaders = loader.tracker, self._state.loaders()
        if tracker.has_trained:
            return _chance_in(loader) if loader is self.leader() else None
        only_predicts = not any(other.tracker.trains for other in loaders)
        return Chance.SURE if only_predicts and loaders[:1] == [loader] else None

    def chance_as_follower(self, loader: Loader, *, is_only_resort: bool) -> Chance | None:
        """For a loader in no state, which may have taken the place of one in this state."""
        if self._scope.gradients + self._scope.optimizer_steps == self._work_when_made:
            return Chance.SURE if is_only_resort else None
        return _chance_in(loader) if self.has_been_stepped() or not self._state.has_loader else None

    def has_been_stepped(self) -> bool:
        """Say whether an optimizer has moved the state since its last checkpoint."""
        return self._steps != self._steps_when_saved

    # Optimizer steps.

    def count_step(self) -> None:
        self._steps += 1
        self.stepped_at = self._scope.optimizer_steps

    def count_batch(self) -> None:
        """A loader that trains hands out a batch."""
        self._stray_steps = 0

    def count_stray_step(self, *, has_seen_a_batch: bool) -> None:
        """Refuse steps with no loader under way, once they have cost the run a save.

        A few are in order: a warm-up, or the last of a gradient that was accumulated.
        """
        place = self.progress()[1:]
        if place != self._stray_place or not self._stray_steps:
            self._stray_steps, self._stray_since, self._stray_place = 0, time.monotonic(), place
        self._stray_steps += 1
        if isinstance(self.every, timedelta):
            is_overdue = time.monotonic() - self._stray_since > self.every.total_seconds()
            is_overdue &= self._stray_steps > 2
        else:
            is_overdue = self.every is not None and self._stray_steps > max(self.every, 2)
        if is_overdue or not (has_seen_a_batch or self._state.has_loader):
            raise ConfigError(
                f"optimizer.step() at {call_site()} trains the state of a checkpointer with "
                f"every={self.every}, but no loader of abreast's is under way. {_NO_BATCH}"
            )


def _chance_in(loader: Loader) -> Chance | None:
    if loader.tracker.pass_has_trained:
        return Chance.SURE
    return None if loader.tracker.pass_is_a_look else Chance.IF_IT_TRAINS
