"""The loader: hands out a source's batches, and keeps its place among them."""

from __future__ import annotations

import copy
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple

from abreast.comm.channel import Channel
from abreast.comm.fingerprint import Call
from abreast.data.batch import Batch
from abreast.data.generators import Generators
from abreast.data.progress import Progress
from abreast.data.source import Dealer, Dealt, Place, Source
from abreast.data.transfer import on_device
from abreast.errors import ConfigError, warn, whole_number
from abreast.events import Events
from abreast.order.plan import count_passes

_NAME = "`for batch in loader`"
_SAME_LOADER = "Every rank must build the same loader over the whole dataset; abreast divides it."
_SAME_ORDER = """\
A sampler or a stream must give every rank the same samples in the same order; abreast divides
them. If it divides them by rank itself, or shuffles from the clock, use:

    for batch in world.batches(DataLoader(dataset, ...)):"""


def same_order(name: str, digest: int | None) -> Call:
    """Return a call that ranks agree on if they saw the same samples."""
    return Call(
        name, (("the samples", "none left" if digest is None else f"{digest:08x}"),), _SAME_ORDER
    )


class _Cursor(NamedTuple):
    place: Place
    step: int
    is_spent: bool = False
    """Whether an iteration was given up here, so that the next one starts the next epoch."""

    def next_epoch(self) -> _Cursor:
        return _Cursor(Place(self.place.seed, self.place.epoch + 1), self.step)


class Loader:
    """An iterable of `Batch`, made by `world.loader` or `world.batches`."""

    def __init__(
        self,
        channel: Channel,
        events: Events,
        source: Source,
        *,
        seed: int,
        micro_batch_size: int | None = None,
        steps: int | None = None,
        progress: bool | None = None,
    ) -> None:
        self._channel, self._events, self._source = channel, events, source
        self._micro_batch_size, self._steps = micro_batch_size, steps
        self._progress = Progress(channel, progress)
        self._cursor = _Cursor(Place(seed, 0), 0)
        self._generators = Generators(source.generators)
        self._loads = self._iterations = 0
        self._ended_at = 0
        """How many batches all loaders had done when this one's last iteration ended."""
        self._has_warned = False

    @property
    def dataset(self) -> Any:
        """What it reads. For `world.batches`, this rank's iterable or that one's dataset."""
        return self._source.dataset

    @property
    def batch_size(self) -> int | None:
        """The samples in a full batch, on all ranks together, if that is known beforehand."""
        return self._source.batch_size

    @property
    def epoch(self) -> int:
        """The epoch under way, or the next once one has run to its end."""
        return self._cursor.place.epoch

    @property
    def step(self) -> int:
        """All batches done. One is done when a loop over it ends or the next is asked for."""
        return self._cursor.step

    def __len__(self) -> int:
        length = self._source.count_batches() if self._steps is None else self._steps
        if length is None:
            raise TypeError("this loader has no length, since what it reads has none")
        return length

    def __bool__(self) -> bool:
        return True

    def set_epoch(self, epoch: int) -> None:
        """Make the next iteration run `epoch`. A loaded place in that epoch is kept."""
        epoch = whole_number("epoch", epoch, least=0)
        if epoch != self.epoch or self._cursor.is_spent:
            self._cursor = _Cursor(Place(self._cursor.place.seed, epoch), self.step)

    def state_dict(self) -> dict[str, Any]:
        """Return the place after the last batch done. It is the same on every rank."""
        return self._state_at(self._cursor)

    def check_state_dict(self, state: Mapping[str, Any]) -> None:
        """Raise a `ConfigError` that names the difference, if `state` does not fit."""
        if not isinstance(state, Mapping) or not {*Place._fields, "step", "source"} <= set(state):
            raise ConfigError("this is not the state of an abreast loader.")
        for name, now in self._source.identity().items():
            then = state["source"].get(name)
            if then != now and name != "ranks":
                what = "dataset length" if name == "length" else name
                raise ConfigError(f"the loader was saved with {what} {then!r}, but has {now!r}.")
            if then != now and state["position"]:
                raise ConfigError(
                    f"world.batches was saved in mid-epoch with {then} processes, and cannot go "
                    f"on exactly with {now}, since your own code divides the data. Use {then} "
                    "again, or leave it out of the state to start its epoch afresh."
                )
        if len(state.get("generators", ())) != len(self._generators):
            then = "without" if self._generators else "with"
            raise ConfigError(
                f"the loader was saved {then} a `generator=` in its sampler, and now the order "
                "would be another. Build the sampler as it was."
            )

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a saved place, with the saved seed, at any batch size."""
        self.check_state_dict(state)
        then, now = state["source"].get("ranks"), self._source.identity().get("ranks")
        if then != now and self._channel.rank == 0:
            warn(f"world.batches was saved with {then} processes: with {now} it cannot be exact.")
        place = Place(*(copy.deepcopy(state[name]) for name in Place._fields))
        self._cursor = _Cursor(place, state["step"])
        self._generators.load(place.epoch, state.get("generators", ()))
        self._loads += 1

    def __iter__(self) -> Iterator[Batch]:
        self._channel.enter("for batch in another_loader: ...")
        before = self._cursor
        start = self._cursor = before.next_epoch() if before.is_spent else before
        self._agree(_NAME, start)
        self._warn_of_idle_ranks()
        self._iterations += 1
        try:
            while self._steps is None or self.step < self._steps:
                loads = self._loads
                yield from self._run_epoch()
                if self._steps is None and loads == self._loads:
                    break
        finally:
            self._iterations -= 1
            self._ended_at = self._channel.scope.batches
            self._progress.close()
            if self._cursor is start:  # It was only a peek.
                self._cursor = before
        self._events.loader_ran_out.emit(self)

    def _run_epoch(self) -> Iterator[Batch]:
        channel, source, progress = self._channel, self._source, self._progress
        first = cursor = self._cursor
        loads = self._loads
        dealer = Dealer(channel.rank, channel.size, self._micro_batch_size)
        if self._steps is None:
            done = cursor.place.position // (source.batch_size or 1)
            progress.begin(f"epoch {self.epoch}", done, source.count_batches())
        else:
            progress.begin("step", cursor.step, self._steps)

        def advance(dealt: Dealt, step: int) -> None:
            nonlocal cursor
            if cursor.step == step and loads == self._loads:
                place = Place(first.place.seed, first.place.epoch, dealt.position, dealt.bookmark)
                self._cursor = cursor = _Cursor(place, step + 1, is_spent=True)
                channel.scope.batches += 1
                progress.advance(dealt.size)

        self._generators.begin(cursor.place.epoch)
        self._events.batch_wanted.emit(self)
        with closing(self._read(cursor.place, dealer)) as batches:
            for dealt in batches:
                if source.may_differ:
                    channel.survey(same_order(_NAME, dealt.digest))
                self._events.batch_due.emit(self)
                step = cursor.step
                batch = Batch(
                    channel,
                    self._events,
                    dealt,
                    step=step,
                    micro_batch_size=self._micro_batch_size,
                    on_done=partial(advance, dealt, step),
                )
                self._events.batch_handed.emit(self, batch)
                yield batch
                channel.enter("next(loader)")
                if loads != self._loads:  # Rolled back: go on from the loaded place.
                    return
                advance(dealt, step)
                if cursor.step == self._steps:
                    if source.is_through(dealt.position):
                        self._cursor = cursor.next_epoch()
                    return
                self._events.batch_wanted.emit(self)
        if source.may_differ:
            channel.survey(same_order(_NAME, None))
        if self._steps is not None and cursor is first and not first.place.position:
            raise ConfigError(
                f"the loader cannot reach steps={self._steps}, because epoch {self.epoch} has no "
                "batch. Is the dataset empty or used up, or shorter than a batch with drop_last?"
            )
        self._cursor = cursor.next_epoch()

    def sweep(self, name: str) -> Generator[Dealt, None, None]:
        """For `map`: yield one whole epoch with undivided passes, and leave the place alone."""
        channel, place = self._channel, self._cursor.place
        cursor = _Cursor(Place(place.seed, place.epoch), 0)
        self._agree(name, cursor)
        dealer = Dealer(channel.rank, channel.size, self._micro_batch_size, whole=True)
        progress = self._progress.another()
        progress.begin("map", 0, self._source.count_batches())
        with closing(progress), closing(self._read(cursor.place, dealer)) as batches:
            for dealt in batches:
                yield dealt
                progress.advance(dealt.size)

    def _state_beside(self, first: Loader) -> dict[str, Any]:
        """Return the state to save in a run whose epochs are those of `first`.

        If that went on after this one was left, as `zip` leaves the longer, the rest of this
        one's epoch is not to come.
        """
        ran_out_since = not first._cursor.is_spent and first._ended_at >= self._ended_at
        is_left = self._cursor.is_spent and not self._iterations
        is_over = is_left and (first._iterations or ran_out_since)
        return self._state_at(self._cursor.next_epoch() if is_over else self._cursor)

    def _state_at(self, cursor: _Cursor) -> dict[str, Any]:
        place = copy.deepcopy(cursor.place._asdict())
        state = {**place, "step": cursor.step, "source": self._source.identity()}
        if self._generators:
            state["generators"] = self._generators.states(cursor.place.epoch)
        return state

    def _read(self, place: Place, dealer: Dealer) -> Generator[Dealt, None, None]:
        source = self._source
        return on_device(source.read(place, dealer), self._channel.device, source.reads_ahead)

    def _agree(self, name: str, cursor: _Cursor) -> None:
        identity = self._source.identity()
        facts = {
            "len(dataset)": identity.pop("length", None),
            "batch_size": self._source.batch_size,
            "micro_batch_size": self._micro_batch_size,
            **identity,
            "batches": None if self._source.may_differ else self._source.count_batches(),
            "steps": self._steps,
            "seed": cursor.place.seed,
            "epoch": cursor.place.epoch,
            "position": cursor.place.position,
            "step": cursor.step,
        }
        advice = _SAME_ORDER if identity["order"] == "stream" else _SAME_LOADER
        self._channel.survey(Call(name, tuple((k, str(v)) for k, v in facts.items()), advice))

    def _warn_of_idle_ranks(self) -> None:
        size, micro, ranks = self._source.batch_size, self._micro_batch_size, self._channel.size
        pieces = size and (count_passes(size, micro) if micro else size)
        if pieces and pieces < ranks and self._channel.rank == 0 and not self._has_warned:
            self._has_warned = True
            fix = "Lower micro_batch_size" if micro else "Raise batch_size"
            warn(
                f"a full batch of {size} makes only {pieces} pieces, so {ranks - pieces} of "
                f"{ranks} ranks stay idle. {fix}, or start fewer processes."
            )
