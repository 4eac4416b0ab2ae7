"""The loader: hands out a source's batches, epoch after epoch."""

from __future__ import annotations

import inspect
import linecache
import sys
import zlib
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing, contextmanager
from functools import partial
from itertools import repeat
from operator import itemgetter
from typing import Any, NamedTuple

import torch

from abreast.comm import objects
from abreast.comm.fingerprint import Call
from abreast.data import state as saved_state
from abreast.data.balance import Forecast, Paces, Speeds
from abreast.data.batch import Batch
from abreast.data.carried import Carried
from abreast.data.dealing import Dealer, Dealt
from abreast.data.divided import DividedSource
from abreast.data.dropped import Recount, nothing_left, unforeseen
from abreast.data.lengths import check_limits
from abreast.data.listings import listings_in, require_one_order
from abreast.data.progress import Progress
from abreast.data.seeding import Draw, Seeds, is_seeded_since, upcoming
from abreast.data.source import Place, Source, yes_or_no
from abreast.data.tracker import Beginning, Cursor, Pass, Tracker
from abreast.data.transfer import on_device
from abreast.errors import ConfigError, warn, whole_number
from abreast.order.plan import count_passes
from abreast.order.seeds import Purpose, derive
from abreast.pieces import Loop
from abreast.step.stepper import Stepper

_STATE = Call("saving world.batches")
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


class _Choice(NamedTuple):
    """What a rank would have the next pass be. Rank 0's counts."""

    is_a_look: bool
    variant: int
    draw: Draw | None
    """A new seed, unless the loader keeps the one that it has."""


class Loader:
    """An iterable of `Batch`, made by `world.loader` or `world.batches`."""

    def __init__(
        self,
        stepper: Stepper,
        source: Source,
        seeds: Seeds,
        *,
        seed: int | None,
        micro_batch_size: int | None = None,
        max_tokens: int | None = None,
        balance: bool = False,
        steps: int | None = None,
        progress: bool | None = None,
    ) -> None:
        self._stepper, self._source, self._seeds = stepper, source, seeds
        self._scope = scope = stepper.scope
        self._balances = yes_or_no("balance", balance)
        check_limits(source.lengths, max_tokens, micro_batch_size, self._balances)
        self._micro_batch_size, self._max_tokens, self._steps = micro_batch_size, max_tokens, steps
        self._paces, self._lag = Paces(scope.size, scope.device), 1
        self._progress = Progress(
            scope, None if progress is None else yes_or_no("progress", progress)
        )
        self._draws = seed is None
        self.tracker = Tracker(scope, Cursor(Place(seed or 0, 0), 0), steps is not None)
        self.samplers = [thing for thing in source.orderers if thing is not None]
        self._carried = Carried(*source.orderers)
        self._undone: tuple[Pass, dict[str, Any]] | None = None
        """The last pass if it seemed a look, and what it had made of the samplers."""
        self._generator_at_load: Draw | None = None
        self._has_warned = False
        self._has_one_order = source.identity()["order"] in ("stream", "divided")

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
        self.tracker.has_epochs = True
        self._stepper.on_epoch_read(self, sys._getframe(1))
        return self.tracker.cursor.place.epoch

    @property
    def step(self) -> int:
        """All batches done. One is done when a loop over it ends or the next is asked for."""
        return self.tracker.cursor.step

    def __len__(self) -> int:
        length = self._source.count_batches() if self._steps is None else self._steps
        if length is None:
            raise TypeError("this loader has no length, since what it reads has none")
        return length

    def __bool__(self) -> bool:
        return True

    def set_epoch(self, epoch: int) -> None:
        """Make the next iteration run `epoch`. A loaded place in that epoch is kept."""
        self.tracker.close_looks()
        epoch, cursor = whole_number("epoch", epoch, least=0), self.tracker.cursor
        if epoch != self.epoch or cursor.is_spent:
            self.tracker.move_to(cursor.at_epoch(epoch))

    def state_dict(self) -> dict[str, Any]:
        """Return the place after the last batch done. One that was only fetched ahead is not."""
        return self.draft_state(None).make()

    def state_beside(self, first: Loader) -> dict[str, Any]:
        """Return the state to save in a run whose epochs are those of `first`. A collective."""
        state = self.draft_state(first.tracker).make()
        if isinstance(self._source, DividedSource):
            own = {key: state[key] for key in ("carried", "batch_sizes")}
            for theirs in objects.gather(self._scope.world, _STATE, own, 0):
                for key, by_rank in theirs.items():
                    state[key].update(by_rank)
        return state

    def check_state_dict(self, state: Mapping[str, Any]) -> None:
        """Raise a `ConfigError` that names the difference, if `state` does not fit."""
        saved_state.check(state, self._source, self._carried, self._scope.rank)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a saved place, with the saved seed, at any batch size."""
        self.check_state_dict(state)
        rank = self._scope.rank
        then, now = state["source"].get("ranks"), self._source.identity().get("ranks")
        if then != now and rank == 0:
            warn(f"world.batches was saved with {then} processes: with {now} it cannot be exact.")
        carried = saved_state.carried_of(state, self._carried, rank)
        cursor = saved_state.cursor_of(state, self._source, carried)
        self.tracker.load(cursor, state)
        self._draws, self._generator_at_load = state.get("drawn") is not None, upcoming()
        self._undone = None
        if cursor.beginning is None:
            self._carried.put(carried)
        if cursor.beginning and cursor.beginning.earlier_seeds:
            self._seeds.repeat(cursor.beginning.earlier_seeds)

    def __iter__(self) -> Iterator[Batch]:
        self._scope.enter("for batch in another_loader: ...")
        self._warn_of_idle_ranks()
        tracker, carried = self.tracker, self._take_carried()
        current, twins = self._open()
        try:
            while self._steps is None or tracker.cursor.step < self._steps:
                loads = tracker.loads
                yield from self._run_epoch(current, twins)
                if self._steps is None and loads == tracker.loads:
                    break
        finally:
            tracker.close(current)
            self._progress.close()
            if tracker.cursor is current.before:  # It was only a look.
                self._undone = None if tracker.is_iterating else (current, self._carried.take())
                self._carried.put(carried)
        self._stepper.loader_ran_out(self)

    def read_for_map(self, name: str, seed: int) -> Generator[Dealt, None, None]:
        """Yield one whole epoch with undivided passes, and leave the place alone.

        `seed` is the call's. The pieces' seeds depend on it, and all else if the loader has none.
        """
        scope, tracker = self._scope, self.tracker
        cursor = tracker.cursor.at_epoch(tracker.cursor.place.epoch)._replace(step=0)
        seed, place = self._agree(name, cursor, seed), cursor.place
        if self._draws:
            place = place._replace(seed=seed, first_epoch=place.epoch)
        salt = (Purpose.MAP,) if seed == place.seed else (Purpose.MAP, seed)
        dealer = Dealer(
            scope.rank, scope.size, self._micro_batch_size, self._max_tokens, whole=True
        )
        progress = self._progress.another()
        progress.begin("map", 0, self._source.count_batches())
        with self._aside(seed), closing(progress), closing(self._read(place, dealer)) as batches:
            for dealt in batches:
                pieces = [p._replace(seed=derive(p.seed, *salt)) for p in dealt.pieces if p.size]
                yield dealt._replace(pieces=pieces)
                progress.advance(dealt.size)

    def _open(self) -> tuple[Pass, int]:
        """Agree on where the next pass starts, and with which seed. Also count its twins."""
        tracker, line = self.tracker, _line()
        if twins := tracker.count_twins(line):
            self._agree(_NAME, tracker.cursor, None)
            return tracker.open(line, tracker.pass_is_a_look, tracker.cursor), twins
        tracker.close_looks()
        start = tracker.cursor.next_epoch() if tracker.cursor.is_spent else tracker.cursor
        choice: _Choice = self._agree(_NAME, start, self._choose(start, line))
        if choice.is_a_look:  # It sees a whole epoch, wherever training has come to.
            start = start.at_epoch(start.place.epoch)
        if choice.draw is not None:
            place = start.place._replace(seed=choice.draw.seed, first_epoch=start.place.epoch)
            start = start._replace(place=place, draw=choice.draw)
        elif choice.variant:
            start = start._replace(place=start.place._replace(variant=choice.variant))
        return tracker.open(line, choice.is_a_look, start), 0

    def _choose(self, start: Cursor, line: str) -> _Choice:
        """A loader that trains keeps its seed, so that no look or evaluation changes its epochs.

        A resumed run may make more of those than the unbroken one, or fewer.
        """
        trains, looks, has_grad = self.tracker.trains, self.tracker.looks, torch.is_grad_enabled()
        is_a_look = trains and (line in looks or not has_grad)
        if self._draws and (is_a_look or start.beginning is None):
            is_reseeded = (
                start.draw is not None
                and is_seeded_since(start.draw)
                and upcoming() != self._generator_at_load
            )
            if start.draw is None or is_reseeded or not (trains or self._steps):
                return _Choice(is_a_look, 0, Draw(torch.initial_seed(), self._seeds.draw()))
        times = looks.get(line, 0) + (not has_grad) if is_a_look else 0
        return _Choice(is_a_look, times and derive([*looks, line].index(line), times), None)

    def _begin_epoch(self, current: Pass) -> Cursor:
        start = self.tracker.cursor
        if start.beginning is not None:
            self._carried.put(start.beginning.carried)
        else:
            if start.place.variant:
                self._carried.seed(start.place.key(Purpose.SAMPLER))
            earlier = self._seeds.recent() if self.tracker.trains or not start.step else []
            start = start._replace(beginning=Beginning(self._carried.take(), earlier))
        if start.beginning and start.beginning.earlier_seeds and not current.is_a_look:
            self._seeds.repeat(())
        self.tracker.begin_epoch(current, start)
        return start

    def _run_epoch(self, current: Pass, twins: int) -> Iterator[Batch]:
        scope, source, progress = self._scope, self._source, self._progress
        tracker, stepper, events = self.tracker, self._stepper, self._stepper.events
        first = cursor = self._begin_epoch(current)
        seed, epoch, position, _, _, *keying = first.place
        dealer = Dealer(scope.rank, scope.size, self._micro_batch_size, self._max_tokens)
        if stepper.shards is not None:
            dealer = dealer._replace(in_step=True, in_turn=stepper.shards.bitwise)
        micro_batch_size = None if dealer.is_shared else self._micro_batch_size or 1
        paces = self._paces if self._balances and scope.size == self._paces.ranks > 1 else None
        forecast = None if paces is None else Forecast(paces, self._lag)
        if self._steps is None:
            done = position // (source.batch_size or 1)
            progress.begin(f"epoch {epoch}", done, source.count_batches())
        else:
            progress.begin("step", cursor.step, self._steps)
        loads, shown = tracker.loads, cursor.step

        def show(after: Cursor, size: int) -> None:
            nonlocal shown
            if after.step > shown:
                shown = after.step
                progress.advance(size)

        def on_done(after: Cursor, size: int) -> None:
            if loads == tracker.loads:
                tracker.loop_ended(current, after)
                show(after, size)

        reading, recount = first.place, Recount(source.may_drop)
        if twins:  # They share a place, and must not share an order.
            reading = reading._replace(variant=derive(reading.variant, twins, 0))
            self._carried.seed(reading.key(Purpose.SAMPLER))
        if events.batch_wanted:
            events.batch_wanted.emit(self)
        with closing(self._read(reading, dealer, forecast)) as batches:
            for dealt in batches:
                if recount.is_needed:
                    call = same_order(_NAME, dealt.digest or 0)
                    dealt = recount(scope.world, call, dealt, dealer.is_shared)
                    if not dealt.size:
                        if forecast:
                            forecast.advance()
                        continue
                elif dealt.may_drop:
                    raise unforeseen()
                elif source.may_differ:
                    scope.world.barrier(same_order(_NAME, dealt.digest))
                if cursor is first and self._max_tokens:
                    self._warn_of_idle_ranks(dealt)
                stepper.before_batch(self)
                step = cursor.step
                place = Place(seed, epoch, dealt.position, dealt.bookmark, dealt.samples, *keying)
                cursor = Cursor(place, step + 1, first.draw, first.beginning, True)
                loop = Loop(
                    step,
                    dealt.size,
                    dealt.passes,
                    micro_batch_size,
                    dealt.pieces,
                    dealt.indices is not None,
                    dealt.leader,
                    dealt.is_ragged,
                    dealt.cost,
                    paces,
                )
                batch = Batch(stepper, loop, dealt.indices, partial(on_done, cursor, dealt.size))
                tracker.hand_out(current)
                if events.batch_handed:
                    events.batch_handed.emit(self, batch)
                yield batch
                scope.enter("next(loader)")
                if loads != tracker.loads:  # Rolled back: go on from the loaded place.
                    return
                tracker.leave_behind(current, cursor)
                stepper.after_batch(self)
                show(cursor, dealt.size)
                if forecast:
                    forecast.advance()
                if cursor.step == self._steps:
                    is_through = source.is_through(dealt.position)
                    tracker.end_epoch(current, cursor.next_epoch() if is_through else cursor)
                    return
                if events.batch_wanted:
                    events.batch_wanted.emit(self)
        if source.may_differ:
            scope.world.barrier(same_order(_NAME, None))
        if recount.has_emptied and cursor is first and not position:
            raise nothing_left()
        if self._steps is not None and cursor is first and not position:
            raise ConfigError(
                f"the loader cannot reach steps={self._steps}, because epoch {epoch} has no "
                "batch. Is the dataset empty or used up, or shorter than a batch with drop_last?"
            )
        tracker.end_epoch(current, cursor.next_epoch())

    def _take_carried(self) -> dict[str, Any]:
        """The batch of `next(iter(loader))` may have been put to use after its pass was undone."""
        if self._undone is not None and self.tracker.cursor.step > self._undone[0].before.step:
            self._carried.put(self._undone[1])
        self._undone = None
        return self._carried.take()

    @contextmanager
    def _aside(self, seed: int) -> Iterator[None]:
        """Keep a `map` from changing what samplers give in training."""
        if not self.tracker.is_iterating and not self.tracker.trains:
            yield
            return
        carried = self._take_carried()
        self._carried.seed(seed)
        try:
            yield
        finally:
            self._carried.put(carried)

    def draft_state(self, first: Tracker | None) -> saved_state.Draft:
        """Return what the state is made of, which costs little and never changes."""
        cursor = self.tracker.to_save(first=first)
        carried = cursor.beginning.carried if cursor.beginning else self._take_carried()
        return saved_state.Draft(
            cursor, self._source, self.tracker.habits(), carried, self._draws, self._scope.rank
        )

    def _read(
        self, place: Place, dealer: Dealer, speeds: Iterator[Speeds] | None = None
    ) -> Generator[Dealt, None, None]:
        source = self._source
        batches = source.read(place, dealer, speeds or repeat(None))
        return on_device(batches, self._scope.device, source.reads_ahead)

    def _agree(self, name: str, cursor: Cursor, proposal: Any) -> Any:
        """See that all ranks have the same loader at the same place. Return rank 0's `proposal`."""
        identity = self._source.identity()
        facts = {
            "len(dataset)": identity.pop("length", None),
            "batch_size": self._source.batch_size,
            "micro_batch_size": self._micro_batch_size,
            "lengths": self._source.lengths,
            "max_tokens": self._max_tokens,
            "balance": self._balances,
            **identity,
            "batches": None if self._source.may_differ else self._source.count_batches(),
            "steps": self._steps,
            "seed": None if self._draws else cursor.place.seed,
            "epoch": cursor.place.epoch,
            "position": cursor.place.position,
            "step": cursor.step,
        }
        advice = _SAME_ORDER if identity["order"] == "stream" else _SAME_LOADER
        call = Call(name, tuple((k, str(v)) for k, v in facts.items()), advice)
        group, listings = self._scope.world, {}
        if group.size > 1 and not self._has_one_order:
            listings = listings_in(self._source.dataset)
        gathered = group.agree(
            call, (proposal, listings, self._balances and self._source.prefetched)
        )
        require_one_order(name, gathered.select(itemgetter(1)))
        self._has_one_order |= group.size > 1
        prefetched = max(theirs for _, _, theirs in gathered.values)
        self._lag = prefetched + 2 if prefetched else 1  # One more may be on its way to the device.
        return gathered.values[0][0]

    def _warn_of_idle_ranks(self, first: Dealt | None = None) -> None:
        """With `max_tokens`, only a batch shows how many pieces there are."""
        size, micro, ranks = self._source.batch_size, self._micro_batch_size, self._scope.size
        if self._max_tokens:
            pieces = first.passes if first and first.size == size else None
        else:
            pieces = size and (count_passes(size, micro) if micro else size)
        if pieces and pieces < ranks and self._scope.rank == 0 and not self._has_warned:
            self._has_warned = True
            fix = "Lower micro_batch_size" if micro else "Raise batch_size"
            fix = "Lower max_tokens" if self._max_tokens else fix
            warn(
                f"a full batch of {size} makes only {pieces} pieces, so {ranks - pieces} of "
                f"{ranks} ranks stay idle. {fix}, or start fewer processes."
            )


def _line() -> str:
    """Name the place in the script that iterates, behind any generator such as tqdm's."""
    frame = sys._getframe(1)
    while frame.f_back and (
        frame.f_globals is globals() or frame.f_code.co_flags & inspect.CO_GENERATOR
    ):
        frame = frame.f_back
    code, mode = frame.f_code, "" if torch.is_grad_enabled() else ":no_grad"
    # Its text too, or an edit before a resume could bring another line to this number.
    text = linecache.getline(code.co_filename, frame.f_lineno).strip()
    return f"{code.co_name}:{frame.f_lineno}:{zlib.crc32(text.encode()):08x}{mode}"
