"""A set of ranks, and the standard collectives among them: checked, counted and watched.

Each collective takes a `Call`, whose fingerprint the ranks compare in a *round* before any uses
the data. None in its place means that they have just agreed on this collective, and saves that.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import chain
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor

from abreast.comm import codec, fingerprint
from abreast.comm.backends import (
    Backend,
    HostBackend,
    Message,
    Op,
    Order,
    Parts,
    any_flag,
    copy_scaled,
    fold,
    only,
)
from abreast.comm.backends.distributed import Accelerator, LinkBroke
from abreast.comm.backends.shared import SharedMemory
from abreast.comm.backends.stream import Stream
from abreast.comm.failure import Failure, on_all_ranks
from abreast.comm.fingerprint import CALLER, ONLOOKER, Account, Call, Disagreement
from abreast.comm.forecast import Collective, Forecast
from abreast.comm.gathered import Gathered
from abreast.comm.signature import Signer
from abreast.comm.watchdog.heartbeat import Heartbeat
from abreast.errors import call_site
from abreast.order.plan import share

_Result = TypeVar("_Result")
_Value = TypeVar("_Value")

_FIRST = range(1)
_FAILED = Call("an exception")


class _Told(Exception):
    """The other ranks have learnt of this rank's exception."""


class Group:
    """Without a backend it is a group of one, whose calls come straight back.

    Without an `accelerator`, tensors on a device are staged through the host. Without a `stream`,
    there is nothing to gain from summing in the background.
    """

    def __init__(
        self,
        backend: HostBackend | None = None,
        *,
        heartbeat: Heartbeat | None = None,
        secret: bytes = b"",
        stream: Stream | None = None,
        accelerator: Accelerator | None = None,
    ) -> None:
        self.rank, self.size = (backend.rank, backend.size) if backend else (0, 1)
        self.ranks: Sequence[int] = range(self.size)
        """Their numbers in the group that this one is part of."""
        self.heartbeat = heartbeat or Heartbeat()
        self.signer = Signer(None if backend is None or backend.is_private else secret)
        self.stream, self._accelerator = accelerator or stream, accelerator
        self.arena = backend if isinstance(backend, SharedMemory) and not self.stream else None
        """The backend, if all ranks share memory. That lets small sums ride in a round."""
        self.bucket_bytes = (accelerator or backend or Backend).bucket_bytes
        self.before_round: list[Callable[[], None]] = []
        """For sharded models, whose transfers must be through before any other call."""
        self._host: Any = backend
        self._forecast = Forecast(accelerator) if accelerator else None
        self._tag = 0
        self._failure: Failure | None = None
        self._dumps_constant = lru_cache(maxsize=8)(self.signer.dumps)

    def subgroup(self, ranks: Sequence[int], tag: int) -> Group:
        """Return a group of some ranks, this one among them. It costs nothing to make.

        It works while all other ranks wait in `agree_looking_on`. Fingerprints tell it
        from a subgroup with another `tag`.
        """
        if len(ranks) == 1:
            return ALONE
        if len(ranks) < self.size:
            return _Subgroup(self, ranks, tag)
        if tag == self._tag:
            return self
        tagged = copy.copy(self)
        tagged._tag = tag
        return tagged

    def stays_on(self, device: torch.device) -> bool:
        """Say whether tensors on `device` travel without the host."""
        return self._accelerator is not None and self._accelerator.carries(device)

    # Rounds, which also gather small things from all ranks

    def barrier(self, call: Call) -> None:
        if self.size > 1:
            self._messages(call, b"", 0.0, CALLER, False)

    def agree(self, call: Call, value: Any = None, amount: float = 0.0) -> Gathered[Any]:
        """Return every rank's small object, and the sum of `amount`. Equal ones travel once."""
        if self.size == 1:
            return Gathered([value], [_FIRST], amount)
        payload = self.signer.dumps(value)
        return self._read(self._messages(call, payload, amount, CALLER, False), payload, value)

    def agree_looking_on(
        self, call: Call, value: _Value, amount: float, before: Callable[[], None] | None = None
    ) -> Gathered[_Value]:
        """Like `agree`, but follow subgroups' rounds until all ranks are here.

        That spares a process group for each subgroup. `before` is called ahead of each round.
        A value that can be hashed is pickled only once.
        """
        if self.size == 1:
            return Gathered([value], [_FIRST], amount)
        try:
            payload = self._dumps_constant(value)
        except TypeError:  # It cannot be hashed.
            payload = self.signer.dumps(value)
        while True:
            if before:
                before()
            messages = self._messages(call, payload, amount, ONLOOKER, False)
            if len(messages) == 1 and messages[0].payload is payload:
                return Gathered([value], [self.ranks], messages[0].amount)
            if all(fingerprint.role(message.fingerprint) == ONLOOKER for message in messages):
                return self._read(messages, payload, value, ONLOOKER)

    def all_gather_bytes(
        self, call: Call, payload: bytes, flag: bool = False
    ) -> tuple[list[bytes], bool]:
        """Return each rank's payload, whatever their lengths, and whether any set `flag`."""
        if self.size == 1:
            return [payload], flag
        messages = self._messages(call, payload, 0.0, CALLER, flag)
        each = (message.payload for message in messages for _ in range(message.senders))
        by_rank = dict(zip(self._host.order, each, strict=True))
        return [by_rank[rank] for rank in self.ranks], any_flag(messages)

    def fail_together(self, error: Exception) -> NoReturn:
        """Raise `error`, and make the other ranks raise it from whichever round is their next."""
        before = self.heartbeat.disagreements
        try:
            self.tell_failure(error)
        finally:
            self.heartbeat.disagreements = before + 1
        raise on_all_ranks(error)

    def tell_failure(self, error: Exception) -> bool:
        """Make the other ranks raise `error`, or return True if all have come here to tell one."""
        self._failure = Failure.of(error)
        try:
            self.barrier(_FAILED)  # It fits no other call.
        except _Told:
            return False
        finally:
            self._failure = None
        return True

    # Collectives on contiguous tensors

    def all_reduce(
        self,
        call: Call | None,
        source: Tensor,
        target: Tensor,
        op: Op = "sum",
        scale: float = 1.0,
        flag: bool = False,
    ) -> bool:
        """Fill `target` with `op` over every rank's `scale * source`, with the same bits on all.

        Return whether any rank set `flag`, which travels with the fingerprint.
        """
        if self.size == 1:
            copy_scaled(source, scale, target)
        elif (
            call is not None
            and source.is_cpu
            and not (self._accelerator and self.stays_on(source.device))
        ):
            return self._round(call, CALLER, flag, self._host.all_reduce, source, target, op, scale)  # type: ignore[no-any-return]
        else:
            if call is not None:
                flag = any_flag(self._messages(call, b"", 0.0, CALLER, flag))
            tensors = [[source], [target]]
            self._move(
                None, lambda b, t: b.reduce(t[0][0], t[1][0], op, scale), tensors, written=[1]
            )
        return flag

    def all_reduce_in_order(self, terms: Sequence[Tensor], target: Tensor, order: Order) -> None:
        """Fill the row `target`, which may be the first term, with the sum of all ranks' terms."""
        tensors = [terms, [target]]
        self._move(None, lambda b, t: b.reduce_in_order(t[0], t[1][0], order), tensors, written=[1])

    def reduce_scatter(
        self, call: Call | None, terms: Sequence[Tensor], target: Tensor, order: Order | None = None
    ) -> Tensor:
        """Fill this rank's slice of the row `target` with the sum of all terms, and return it.

        By default each rank brings one term, and they are added in rank order.
        """
        if self.size == 1:
            if order is not None:
                order.combine(list(terms))
            return target.copy_(terms[0])
        chosen = order or Order((1,) * self.size, lambda rows: fold(rows, "sum", rows[0]))
        tensors = [terms, [target]]
        self._move(call, lambda b, t: b.reduce_scatter(t[0], t[1][0], chosen), tensors, written=[1])
        own = share(len(target), rank=self.rank, ranks=self.size)
        return target[own.start : own.stop]

    def all_gather(self, call: Call | None, parts: Parts) -> None:
        """Copy, for each rank r, its tensors `parts[r]` into the same tensors on all the others."""
        others = [rank for rank in range(self.size) if rank != self.rank]
        self._move(call, lambda backend, t: backend.all_gather(t), parts, written=others)

    def broadcast(self, call: Call | None, tensors: Sequence[Tensor], src: int = 0) -> None:
        """Copy the tensors of rank `src` into the same tensors on all the others."""
        self.all_gather(call, only(src, tensors, self.size))

    def all_to_all(self, call: Call | None, sends: Parts, receives: Parts) -> None:
        """Fill `receives[r]` with what rank r has in its `sends` for this rank.

        Every rank must pass at least one tensor, which says on which device they all are.
        """
        n = self.size
        for target, source in zip(receives[self.rank], sends[self.rank], strict=True):
            if target is not source:
                target.copy_(source)
        both = [*sends, *receives]
        self._move(call, lambda b, t: b.all_to_all(t[:n], t[n:]), both, written=range(n, 2 * n))

    def gather(self, call: Call | None, own: Tensor, into: Sequence[Tensor], dst: int = 0) -> None:
        """On rank `dst`, fill `into` with each rank's tensor. Elsewhere it is not used."""
        receives = [[t] for t in into] if self.rank == dst else only(dst, (), self.size)
        self.all_to_all(call, only(dst, [own], self.size), receives)

    def scatter(
        self, call: Call | None, shares: Sequence[Tensor], own: Tensor, src: int = 0
    ) -> None:
        """Fill `own` with this rank's entry of the `shares` that rank `src` has."""
        sends = [[t] for t in shares] if self.rank == src else only(src, (), self.size)
        self.all_to_all(call, sends, only(src, [own], self.size))

    def repeatable(self, call: Call, row: Tensor, gathers: bool, flag: bool) -> tuple[Tensor, bool]:
        """Sum a row on the accelerator in place, or gather a table: if steady, with no round.

        Return also whether any rank set `flag`.
        """
        forecast = self._forecast
        assert forecast is not None
        collective = Collective(call, gathers, len(row), row.dtype, flag)
        if forecast.expects(collective):
            self.heartbeat.call = call
            return self.watched(forecast.follow, row), flag
        forecast.depart()
        messages = self._messages(call, b"", 0.0, CALLER, flag, is_repeatable=True)
        flags = {fingerprint.flag(message.fingerprint) for message in messages}
        return self.watched(forecast.record, collective, row, len(flags) == 1), any(flags)

    def depart_from_forecast(self) -> None:
        """Say that no `repeatable` collective comes before the next round."""
        if self._forecast is not None:
            self._forecast.depart()

    def start_all_reduce(self, row: Tensor) -> None:
        """Begin to replace `row` by its sum over ranks, on the stream. It is ready after `wait`."""
        assert self.stream is not None
        self.stream.started += 1
        self.stream.start(row)

    def wait(self) -> None:
        """Return when the sums that were started can be used."""
        assert self.stream is not None
        self.watched(self.stream.wait)
        self.stream.started = self.stream.started_elsewhere = 0

    def watched(self, operation: Callable[..., _Result], *arguments: Any) -> _Result:
        """Run what waits for other ranks and needs no fingerprint, under the watchdog's eye."""
        return self._round(None, CALLER, False, operation, *arguments)

    # What they are made of

    def _move(
        self,
        call: Call | None,
        operation: Callable[[Backend, Parts], object],
        parts: Parts,
        written: Sequence[int],
    ) -> None:
        """Run `operation` on the backend that can carry `parts`, or on the host with copies."""
        if self.size == 1:
            return
        if call is not None:
            self.barrier(call)
        tensors, device = list(chain(*parts)), self._accelerator
        if not tensors:
            return
        if device is not None and all(device.carries(tensor.device) for tensor in tensors):
            # It needs its work in one order on all ranks.
            device.catch_up(device.started_elsewhere)
            self.watched(operation, device, parts)
        elif all(tensor.is_cpu for tensor in tensors):
            self.watched(operation, self._host, parts)
        else:
            copies = {id(tensor): tensor.detach().cpu() for tensor in tensors}
            self.watched(operation, self._host, [[copies[id(t)] for t in part] for part in parts])
            for tensor in chain(*(parts[number] for number in written)):
                tensor.detach().copy_(copies[id(tensor)])

    def _messages(
        self,
        call: Call,
        payload: bytes,
        amount: float,
        role: int,
        flag: bool,
        is_repeatable: bool = False,
    ) -> list[Message]:
        messages: list[Message] = self._round(
            call, role, flag, self._host.agree, payload, amount, is_repeatable=is_repeatable
        )
        if self._accelerator is not None:
            counts = (fingerprint.started(message.fingerprint) for message in messages)
            self._accelerator.started_elsewhere = max(counts)
        return messages

    def _read(
        self, messages: list[Message], own: bytes, value: Any, role: int = CALLER
    ) -> Gathered[Any]:
        """Return what the ranks in `role` sent. This rank's payload, `own`, stands for `value`."""
        values, senders, total, end = [], [], 0.0, 0
        for count, theirs, payload, amount in messages:
            end += count
            if fingerprint.role(theirs) == role:
                values.append(value if payload == own else self.signer.loads(payload))
                senders.append(self._host.order[end - count : end])
                total += amount
        return Gathered(values, senders, total)

    def _round(
        self,
        call: Call | None,
        role: int,
        flag: bool,
        operation: Callable[..., _Result],
        *rest: Any,
        is_repeatable: bool = False,
    ) -> _Result:
        """Run `operation`, whose first argument is the fingerprint of `call` if there is one."""
        if self.before_round and call is not None:
            self.before_round[0]()
        heartbeat, forecast = self.heartbeat, call and self._forecast
        if forecast and not is_repeatable:
            forecast.end_series()
        number = heartbeat.enter(call)
        try:
            try:
                if call is None:
                    result = operation(*rest)
                else:
                    own = fingerprint.pack(
                        number, fingerprint.digest(call), heartbeat.batches, self._tag, self.size,
                        role, flag, self._accelerator.started if self._accelerator else 0,
                    )  # fmt: skip
                    result = operation(own, *rest)
            except Disagreement:
                assert call is not None
                self._disagree(number, call)
        except LinkBroke as error:
            raise heartbeat.explain(error) from None
        heartbeat.finished = number
        if forecast:
            forecast.followed = 0
        if heartbeat.round_ended:
            heartbeat.round_ended.emit(number)
        return result

    def _disagree(self, number: int, call: Call) -> NoReturn:
        """Find out what each rank was doing, and raise."""
        heartbeat, forecast = self.heartbeat, self._forecast
        own = Account(call, call_site(), heartbeat.batches, self._tag, self._failure, number)
        if forecast:
            own = own._replace(followed=forecast.followed, started=forecast.accelerator.started)
        payload = self.signer.dumps(own)
        messages = self._host.agree(fingerprint.neutral(self._host.size), payload, 0.0)
        accounts = self._read(messages, payload, own).by_rank()
        # A rank that has followed a forecast for longer has counted more collectives.
        numbers = [account.number for account in accounts.values()]
        heartbeat.entered = heartbeat.finished = max(numbers)
        heartbeat.disagreements += 1
        if forecast:
            accounts = forecast.recover(accounts)
        if self._failure is not None:
            raise _Told
        for rank, account in accounts.items():
            if account.failure is not None:
                account.failure.raise_from(rank, f"while the others went on to {call.name}")
        raise on_all_ranks(fingerprint.explain(min(numbers), accounts)) from None


class _Subgroup(Group):
    """The other ranks can follow only rounds. So it has those, and `all_reduce` by way of one."""

    def __init__(self, whole: Group, ranks: Sequence[int], tag: int) -> None:
        vars(self).update(vars(whole))
        self.rank, self.size, self.ranks, self._tag = (
            ranks.index(whole.rank),
            len(ranks),
            ranks,
            tag,
        )
        self.stream = self.arena = self._accelerator = None

    def all_reduce(
        self,
        call: Call | None,
        source: Tensor,
        target: Tensor,
        op: Op = "sum",
        scale: float = 1.0,
        flag: bool = False,
    ) -> bool:
        own = codec.raw(source * scale if scale != 1 else source).tobytes()
        payloads, flag = self.all_gather_bytes(call or self.heartbeat.call, own, flag)
        parts = [codec.from_raw(payload, source.dtype, source.shape) for payload in payloads]
        fold(parts, op, parts[0])
        target.copy_(parts[0])
        return flag


ALONE = Group()
"""The group of one."""
