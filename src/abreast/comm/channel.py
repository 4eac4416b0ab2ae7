"""Carry one call between the ranks that take part in it: stamped, checked and watched."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from abreast.answers import Answers, Notes
from abreast.comm import codec, fingerprint
from abreast.comm.accelerator import Accelerator
from abreast.comm.fingerprint import CALLER, CLOSING, Account, Call, Disagreement
from abreast.comm.lane import Lane
from abreast.comm.seal import Seal
from abreast.comm.transport import Combiner, Op, Run, Transport, copy_scaled, fold
from abreast.comm.transport.distributed import LinkBroke
from abreast.comm.watch.pulse import Pulse
from abreast.errors import ConfigError, call_site, name_ranks
from abreast.events import Event
from abreast.scope import Scope

_Result = TypeVar("_Result")

_ALONE = range(1)
_ON_DEVICE = Call("a collective on the device")


class Starter(Protocol):
    """Starts sums on the lane as a backward pass goes, so at different moments on each rank."""

    @property
    def started(self) -> int:
        """How many it has started."""

    def catch_up(self, started: int) -> None:
        """Start sums, ready or not, until there are this many."""


class _Unsendable(str):
    """Travels in place of an object that could not be pickled, so that all ranks raise."""


class Channel:
    """A world of one has no transport, and its calls come straight back.

    Without an `accelerator`, tensors on `device` are staged through the host. Without a `lane`,
    there is nothing to gain from summing gradients in the background.
    """

    def __init__(
        self,
        scope: Scope,
        device: torch.device,
        *,
        rank: int = 0,
        size: int = 1,
        transport: Transport | None = None,
        pulse: Pulse | None = None,
        secret: bytes = b"",
        lane: Lane | None = None,
        accelerator: Accelerator | None = None,
    ) -> None:
        self.scope, self.device, self.pulse = scope, device, pulse or Pulse()
        self._rank, self._size, self._everyone = rank, size, range(size)
        self._transport: Any = transport
        self._seal = Seal(None if transport is None or transport.is_private else secret)
        self.lane, self._accelerator = lane, accelerator
        self.overlap: Starter | None = None
        self.round_began: Event[[int, Call | None]] = Event()
        """This rank enters the round of this number. With no call, it goes on with the last."""
        self.round_ended: Event[[int]] = Event()
        carrier = accelerator or transport
        self.bucket_bytes = carrier.bucket_bytes if carrier else 0

    @property
    def rank(self) -> int:
        return 0 if self.scope.alone else self._rank

    @property
    def size(self) -> int:
        return 1 if self.scope.alone else self._size

    def company(self) -> Sequence[int]:
        """Return the ranks that a call made now spans: in the loop, those that share the pass."""
        scope = self.scope
        if scope.alone:
            return _ALONE
        if scope.loop is not None and scope.loop.piece is not None:
            return scope.loop.piece.sharers
        return self._everyone

    def stays_on_device(self, device: torch.device) -> bool:
        """Say whether a call made now can carry tensors on `device` without the host."""
        accelerator, is_everyone = self._accelerator, len(self.company()) == self._size
        return accelerator is not None and is_everyone and accelerator.carries(device)

    def enter(self, name: str, *, spans_pass: bool = False) -> None:
        """Raise if the collective `name` cannot be called from here, in a world of one too."""
        scope = self.scope
        if scope.loop is not None and not spans_pass:
            scope.require_no_loop(name)
        if scope.unfinished is not None:
            scope.settle()
        if scope.taking_turns and not scope.alone:
            raise ConfigError(
                f"{name} at {call_site()} is inside `with world.main_first():`, where rank 0 and "
                "the others never are at the same time. Move it below the block."
            )

    def exchange(self, call: Call, payload: bytes | memoryview = b"") -> list[bytes | memoryview]:
        """Return the payload of each rank in the company."""
        company = self.company()
        if len(company) == 1:
            return [payload]
        payloads = self._round(call, self._transport.exchange, payload, None)[1]
        return [payload if rank == self._rank else payloads[rank] for rank in company]

    def gather(
        self, call: Call, value: Any, *, dst: int | None = None, users: bool = False
    ) -> list[Any]:
        """Return the object of each rank in the company, or an empty list off `dst`.

        This rank's own is not copied. With `users`, the object is the user's, and even a world
        of one makes sure that it could have been sent.
        """
        company = self.company()
        if len(company) == 1 and not (users and self._size == 1 and not self.scope.alone):
            return [value]
        try:
            payload = self._seal.close(value)
        except Exception as error:
            value = _Unsendable(f"{type(error).__name__}: {error}")
            payload = self._seal.close(value)
        values = {self.rank: value}
        if len(company) > 1:
            payloads = self._round(call, self._transport.exchange, payload, dst)[1]
            values = {
                r: value if r == self._rank else self._seal.open(payloads[r]) for r in company
            }
        for rank, sent in values.items():
            if isinstance(sent, _Unsendable):
                raise ConfigError(
                    f"{call.name} at {call_site()} cannot send what {name_ranks([rank])} has, "
                    f"because it cannot be pickled ({sent})."
                )
        return list(values.values()) if dst in (None, self.rank) else []

    def survey(self, call: Call, value: Any = None, amount: float = 0.0) -> Answers[Any]:
        """Like `gather`, for what is asked at every step: ranks that agree add no work."""
        if len(self.company()) == 1:
            return Answers([((self.rank,), value)], amount)
        payload = self._seal.close(value)
        runs = self._round(call, self._transport.survey, payload, amount)
        return self._read(runs, CALLER, payload, value)

    def reduce(
        self,
        call: Call | None,
        source: Tensor,
        target: Tensor,
        op: Op = "sum",
        scale: float = 1.0,
        wants_gradient: bool = False,
    ) -> bool:
        """Fill `target` with `op` over the company's `scale * source`. Both are contiguous.

        `call` is None if all ranks have agreed on this one before. Return whether any rank
        `wants_gradient`.
        """
        company = self.company()
        if len(company) == 1:
            copy_scaled(source, scale, target)
            return wants_gradient
        if len(company) < self._size:
            # The other ranks look on from the end of the loop, and can follow only an exchange.
            assert call is not None
            payload = codec.raw(source * scale if scale != 1 else source)
            stamps, payloads = self._round(
                call, self._transport.exchange, payload, None, wants_gradient=wants_gradient
            )
            payloads[self._rank] = payload
            parts = [codec.from_raw(payloads[r], source.dtype, source.shape) for r in company]
            fold(parts, op, parts[0])
            target.copy_(parts[0])
        elif self._accelerator and self._accelerator.carries(source.device):
            work = partial(self._accelerator.reduce, source, target, op, scale)
            stamps = self._on_device(call, work, wants_gradient)
        else:
            reduce = self._transport.reduce if source.is_cpu else self._reduce_staged
            stamps = self._round(
                call, reduce, source, target, op, scale, wants_gradient=wants_gradient
            )
        return any(map(fingerprint.wants_gradient, stamps))

    def combine(
        self, rows: Sequence[Tensor], counts: tuple[int, ...], target: Tensor, function: Combiner
    ) -> None:
        """Do `Transport.combine` among all ranks, on the host wherever the tensors are."""
        staged = target.cpu()
        arguments = [row.cpu() for row in rows], counts, staged, function
        self._round(None, lambda _: self._transport.combine(*arguments))
        if staged is not target:
            target.copy_(staged)

    def spread(self, call: Call | None, parts: Sequence[Sequence[Tensor]]) -> None:
        """Copy, for each rank r, its tensors `parts[r]` into the same tensors on all the others.

        They are contiguous, and all ranks pass the same shapes and dtypes.
        """
        tensors = [tensor for theirs in parts for tensor in theirs]
        if self.size == 1 or not tensors:
            return
        accelerator = self._accelerator
        if accelerator and all(accelerator.carries(tensor.device) for tensor in tensors):
            self._on_device(call, partial(accelerator.spread, parts))
        elif all(tensor.is_cpu for tensor in tensors):
            self._round(call, self._transport.spread, parts)
        else:
            staged = [[tensor.detach().cpu() for tensor in theirs] for theirs in parts]
            self.spread(call, staged)
            for tensor, copy in zip(tensors, chain(*staged), strict=True):
                tensor.detach().copy_(copy)

    def finish_lane(self) -> None:
        """Wait for the sums that were started on the lane."""
        lane = self.lane
        assert lane is not None
        self._round(None, lambda _: lane.finish())

    def close_loop(self, call: Call, note: dict[str, Any], amount: float = 0.0) -> Notes:
        """Wait for all ranks at the end of a loop, and return their notes.

        Until then this rank looks on at the calls that the others make inside the loop. That
        spares a process group for every set of ranks that may come to share a forward pass.
        """
        if self.size == 1:
            return Answers([(_ALONE, note)], amount)
        payload = self._seal.close_note(note)
        while True:
            runs = self._round(call, self._transport.survey, payload, amount, role=CLOSING)
            if all(fingerprint.role(run.stamp) == CLOSING for run in runs):
                return self._read(runs, CLOSING, payload, note)

    def _read(self, runs: list[Run], role: int, own: bytes, value: Any) -> Answers[Any]:
        """Return what the ranks in `role` said. This rank's payload, `own`, stands for `value`."""
        groups, total, end = [], 0.0, 0
        for length, stamp, payload, amount in runs:
            end += length
            if fingerprint.role(stamp) == role:
                theirs = value if payload == own else self._seal.open(payload)
                groups.append((self._transport.order[end - length : end], theirs))
                total += amount
        return Answers(groups, total)

    def _round(
        self,
        call: Call | None,
        operation: Callable[..., _Result],
        *arguments: Any,
        role: int = CALLER,
        wants_gradient: bool = False,
    ) -> _Result:
        scope, pulse = self.scope, self.pulse
        number = pulse.enter(call)
        self.round_began.emit(number, call)
        piece = scope.loop.piece if scope.loop is not None else None
        forward_pass, ranks = (piece.number, len(piece.sharers)) if piece else (0, self._size)
        stamp = call and fingerprint.pack_stamp(
            number, fingerprint.digest(call), scope.batches, forward_pass, ranks, role,
            wants_gradient,
        )  # fmt: skip
        try:
            try:
                result = operation(stamp, *arguments)
            except Disagreement:
                assert call is not None
                account = Account(call, call_site(), scope.batches, forward_pass)
                accounts = self._compare(account)
                pulse.finished = number
                if scope.loop is not None:
                    scope.loop.refused = True
                raise fingerprint.explain(number, accounts) from None
        except LinkBroke as error:
            raise pulse.explain(error) from None
        pulse.finished = number
        self.round_ended.emit(number)
        return result

    def _compare(self, own: Account) -> dict[int, Account]:
        stamp = fingerprint.neutral(self._size)
        _, payloads = self._transport.exchange(stamp, self._seal.close(own), None)
        return {r: own if r == self._rank else self._seal.open(p) for r, p in enumerate(payloads)}

    def _reduce_staged(
        self, stamp: bytes | None, source: Tensor, target: Tensor, op: Op, scale: float
    ) -> Any:
        staged = source.cpu()
        stamps = self._transport.reduce(stamp, staged, staged, op, scale)
        target.copy_(staged)
        return stamps

    def _on_device(
        self, call: Call | None, work: Callable[[], None], wants_gradient: bool = False
    ) -> list[bytes]:
        """Queue `work` on the accelerator, and return the stamps."""
        overlap = self.overlap

        def queue(stamp: bytes | None) -> list[bytes]:
            # Stamps stay on the host, so checking them never waits for the device.
            started = b"%d" % (overlap.started if overlap else 0)
            runs = [] if stamp is None else self._transport.survey(stamp, started, 0.0)
            if overlap:  # The backend needs its work in one order on all ranks.
                overlap.catch_up(max(int(run.payload) for run in runs))
            work()
            return [run.stamp for run in runs]

        call = call or (_ON_DEVICE if overlap else None)
        return self._round(call, queue, wants_gradient=wants_gradient)
