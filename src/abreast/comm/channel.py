"""Carry one call between the ranks that take part in it: stamped, checked and watched."""

from __future__ import annotations

import hmac
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from abreast.comm import codec, fingerprint
from abreast.comm.fingerprint import CALLER, CLOSING, Account, Call, Disagreement
from abreast.comm.transport import Combiner, Op, Transport, copy_scaled, fold
from abreast.comm.transport.distributed import LinkBroke, all_reduce
from abreast.comm.watch.pulse import Pulse
from abreast.errors import ConfigError, RankFailed, call_site, name_ranks
from abreast.events import Event
from abreast.scope import Scope

_Result = TypeVar("_Result")

_ALONE = range(1)
_ACCOUNTS = Call("the comparison of calls")
_SIGNATURE_BYTES = 32
_ACCELERATOR_BUCKET_BYTES = 25 * 2**20


class _Unsendable(str):
    """Travels in place of an object that could not be pickled, so that all ranks raise."""


class Channel:
    """A world of one has no transport, and its calls come straight back.

    `accelerated` says that torch's default group reduces tensors on `device`. Otherwise they
    are staged through the host.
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
        accelerated: bool = False,
    ) -> None:
        self.scope, self.device, self.pulse = scope, device, pulse or Pulse()
        self._rank, self._size, self._everyone = rank, size, range(size)
        self._transport: Any = transport
        self._secret = None if transport is None or transport.is_private else secret
        self._accelerated = accelerated
        self.round_began: Event[[int, Call | None]] = Event()
        """This rank enters the round of this number. With no call, it goes on with the last."""
        self.round_ended: Event[[int]] = Event()
        self.bucket_bytes = (
            transport.bucket_bytes if transport and not accelerated else _ACCELERATOR_BUCKET_BYTES
        )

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
            payload = b"" if value is None else codec.encode(value)
        except Exception as error:
            value = _Unsendable(f"{type(error).__name__}: {error}")
            payload = codec.encode(value)
        values = {self.rank: value}
        if len(company) > 1:
            payloads = self._round(call, self._transport.exchange, self._sign(payload), dst)[1]
            values = {r: value if r == self._rank else self._open(payloads[r]) for r in company}
        for rank, sent in values.items():
            if isinstance(sent, _Unsendable):
                raise ConfigError(
                    f"{call.name} at {call_site()} cannot send what {name_ranks([rank])} has, "
                    f"because it cannot be pickled ({sent})."
                )
        return list(values.values()) if dst in (None, self.rank) else []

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
        else:
            reduce = self._transport.reduce if source.is_cpu else self._reduce_on_device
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
        for sender, tensors in enumerate(parts if self.size > 1 else ()):
            for tensor in tensors:
                row = tensor.view(-1).view(torch.uint8)
                self.reduce(call, row if sender == self.rank else row.zero_(), row, "max")

    def close_loop(self, call: Call, note: dict[str, Any]) -> list[dict[str, Any]]:
        """Wait for all ranks at the end of a loop, and return their notes.

        Until then this rank looks on at the calls that the others make inside the loop. That
        spares a process group for every set of ranks that may come to share a forward pass.
        """
        if self.size == 1:
            return [note]
        payload = self._sign(codec.encode(note))
        while True:
            stamps, payloads = self._round(
                call, self._transport.exchange, payload, None, role=CLOSING
            )
            if all(map(fingerprint.is_closing, stamps)):
                return [note if r == self._rank else self._open(p) for r, p in enumerate(payloads)]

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
        stamp = fingerprint.pack_stamp(0, fingerprint.digest(_ACCOUNTS), 0, 0, self._size, 0, False)
        _, payloads = self._transport.exchange(stamp, self._sign(codec.encode(own)), None)
        return {r: own if r == self._rank else self._open(p) for r, p in enumerate(payloads)}

    def _reduce_on_device(
        self, stamp: bytes | None, source: Tensor, target: Tensor, op: Op, scale: float
    ) -> Any:
        if not self._accelerated or source.device != self.device:
            staged = source.cpu()
            stamps = self._transport.reduce(stamp, staged, staged, op, scale)
            target.copy_(staged)
            return stamps
        # Stamps stay on the host, so checking them never waits for the device.
        stamps = [] if stamp is None else self._transport.exchange(stamp, b"", None)[0]
        copy_scaled(source, scale, target)
        all_reduce(target, op, dist.all_reduce)
        return stamps

    def _sign(self, payload: bytes) -> bytes:
        if self._secret is None or not payload:
            return payload
        return payload + hmac.digest(self._secret, payload, "sha256")

    def _open(self, payload: bytes) -> Any:
        """Unpickle only what a holder of the run's secret wrote: unpickling can run any code."""
        if not payload:
            return None
        if self._secret is not None:
            expected = hmac.digest(self._secret, memoryview(payload)[:-_SIGNATURE_BYTES], "sha256")
            if not hmac.compare_digest(expected, payload[-_SIGNATURE_BYTES:]):
                raise RankFailed(
                    f"a message at {call_site()} was not signed with this run's secret, and was "
                    "not read. Is ABREAST_SECRET the same on every rank?"
                )
        return codec.decode(payload)
