"""The gradient of one loop over a batch."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from abreast.answers import Notes
from abreast.comm import readback
from abreast.comm.channel import Channel
from abreast.errors import call_site
from abreast.scope import Loop, Scope
from abreast.train.accumulation import Accumulation
from abreast.train.exchange import Exchange, Gradients, add_gradients, holdings, union, widen
from abreast.train.health import Health
from abreast.train.overlap import Overlap
from abreast.train.parameters import Parameters
from abreast.train.tree import Span, Tree
from abreast.train.weighting import (
    Tally,
    mixed_weightings,
    run_backward,
    run_backward_unread,
    unit_for,
)


class LoopGradient:
    """Weights each piece, and at the end adds the sum over all ranks' pieces to `.grad`.

    By default the pieces add up in `.grad`. With `bitwise`, each is taken out and goes into a
    tree, in a unit that does not depend on which rank had it.
    """

    def __init__(
        self,
        channel: Channel,
        loop: Loop,
        parameters: Parameters,
        exchange: Exchange,
        overlap: Overlap | None,
        health: Health,
        bitwise: bool,
    ) -> None:
        alive = parameters.alive()
        if overlap is not None:
            overlap.begin(alive)
        self._channel, self._loop = channel, loop
        self._exchange, self._health, self._wires = exchange, health, parameters.wires
        # Not a method: a cycle would keep every step's gradient until the collector runs.
        refuse = partial(_refuse_clearing, channel.scope, parameters.names)
        self._accumulation = Accumulation(alive, refuse)
        self._tally = Tally()
        self._bitwise = bitwise
        self._tree = Tree(add_gradients) if bitwise and loop.micro_batch_size else None
        self._counts: list[float] = []
        self._is_counting = False
        self._parts: list[Gradients] = []
        self._overlap, self._is_last = overlap, False

    def begin_piece(self) -> None:
        loop, scope = self._loop, self._channel.scope
        assert loop.piece is not None
        scope.crossed = False
        if self._tally.count is None:
            self._rebase(loop.piece.size / loop.size)
        self._is_last = loop.piece is loop.pieces[-1]

    def hear(self, number: int, gradient: Tensor) -> None:
        if not self._loop.has_effect:
            self._take_effect()
        if not self._is_counting:
            if self._tally.count is not None:
                self._loop.refused = True
                raise mixed_weightings()
            self._tally.has_other = True
        self._accumulation.hear(number, gradient)
        if self._overlap is not None and self._is_last:
            self._overlap.hear(number, self._accumulation.unit)

    def backward(
        self, loss: Tensor, weight: float | Tensor | None, options: dict[str, Any]
    ) -> None:
        run_backward(loss, 1 if weight is None else weight / self._accumulation.unit, **options)

    def backward_counted(self, loss: Tensor, count: float, options: dict[str, Any]) -> None:
        self._count(count)
        accumulation = self._accumulation
        unit = unit_for(self._channel, count, accumulation.unit if accumulation.used else None)
        if unit and self._tree is not None and not self._may_overflow(loss):
            unit = self._loop.micro_batch_size or 1  # The tree's own, which saves a pass.
        if unit:
            self._rebase(unit)
            self._is_counting = True
            try:
                run_backward(loss, count / unit, **options)
            finally:
                self._is_counting = False

    def can_leave_unread(self, loss: Tensor, count: Any) -> bool:
        """Say whether `count` is on the device, and the host can do without its value."""
        return (
            isinstance(count, Tensor)
            and count.numel() == 1
            and readback.runs_ahead(count.device)
            and count.device == self._channel.device
            and not (self._bitwise or self._channel.scope.crossed or self._may_overflow(loss))
        )

    def backward_unread(self, loss: Tensor, count: Tensor, options: dict[str, Any]) -> None:
        self._count(0)
        count = count.detach().reshape(()).to(torch.float64, copy=True)
        self._tally.unread.append(count)
        accumulation = self._accumulation
        if not accumulation.used:
            self._rebase(1.0)
        self._is_counting = True
        try:
            parameters = accumulation.parameters.values()
            run_backward_unread(loss, count / accumulation.unit, parameters, **options)
        finally:
            self._is_counting = False

    def end_piece(self) -> None:
        self._accumulation.check()
        if self._tree is None:
            return
        piece, micro = self._loop.piece, self._loop.micro_batch_size
        assert piece is not None and micro is not None
        # The tree's unit is a full micro-batch, so most pieces need no scaling.
        scale = (piece.size if self._tally.count is None else self._accumulation.unit) / micro
        part = {n: widen(gradient) for n, gradient in self._accumulation.take(more=True).items()}
        if scale != 1:
            part = {
                n: (g * scale).coalesce() if g.is_sparse else g.mul_(scale) for n, g in part.items()
            }
        self._tree.push(Span(piece.number, 1), part)

    def close(self) -> None:
        subtrees = self._tree.subtrees if self._tree else []
        last = self._accumulation.take()
        self._parts = [part for _, part in subtrees] if self._tree else [last]
        note, self._loop.count = self._loop.note, self._tally.count or 0.0
        note["held"] = holdings(self._accumulation.parameters, self._parts)
        self._tally.report(note)
        if self._tree:
            note["tree"] = [tuple(span) for span, _ in subtrees], self._counts
        if self._overlap is not None:
            self._overlap.close(note, last, self._accumulation.unit)
        condensed = self._exchange.prepare(
            self._accumulation.parameters, self._parts, is_ordered=self._tree is not None
        )
        self._health.examine(note, self._parts, self._loop, f"step {self._loop.step}", condensed)

    def combine(self, notes: Notes) -> None:
        loop, accumulation = self._loop, self._accumulation
        self._health.judge(notes)
        total = self._tally.total(self._channel, notes)
        held = union(notes.about("held"))
        parameters, parts, result = accumulation.parameters, self._parts, {}
        shipment = None
        if self._overlap is not None:
            plan = self._exchange.plan(parameters, held)
            shipment = self._overlap.review(notes, plan, is_counted=total is not None)
        if self._tree is None and any(held):
            scale, divisor = accumulation.unit if parts[0] else 0.0, 1 if total is None else total
            result = self._exchange.weighted_sum(
                parameters, parts[0], held, scale, divisor, shipment
            )
        elif any(held):
            spans, counts = zip(*notes.about("tree").by_rank().values(), strict=True)
            # Counts need not be whole numbers, so they too are added in micro-batch order.
            in_order = sum(count for theirs in counts for count in theirs)
            scale = (loop.micro_batch_size or 1) / (in_order or loop.size)
            trees = [[Span(*span) for span in theirs] for theirs in spans]
            result = self._exchange.ordered_sum(parameters, parts, held, trees, scale)
        accumulation.finish(result)

    def give_up(self) -> None:
        self._accumulation.finish({})
        self._exchange.forget()
        if self._overlap is not None:
            self._overlap.close({}, {}, 0.0)

    def _count(self, count: float) -> None:
        self._take_effect()
        if self._tally.has_other:
            self._loop.refused = True
            raise mixed_weightings()
        self._tally.count = (self._tally.count or 0) + count
        self._counts.append(count)

    def _may_overflow(self, loss: Tensor) -> bool:
        dtypes = [tensor.dtype for tensor in (loss, *self._accumulation.parameters.values())]
        return self._health.expects_overflow or torch.float16 in (*dtypes, *self._wires.values())

    def _rebase(self, unit: float) -> None:
        self._accumulation.rebase(unit)
        self._channel.scope.unit = unit

    def _take_effect(self) -> None:
        scope = self._channel.scope
        if self._bitwise and not self._loop.dealt:
            raise scope.refuse(
                f"the backward pass at {call_site()} cannot be bitwise: with world.batches, which "
                "samples meet in a batch depends on the number of processes. Use:\n\n"
                "    loader = world.loader(dataset, batch_size=256, micro_batch_size=32)"
            )
        if self._bitwise and self._tree is None:
            raise scope.refuse(
                f"the backward pass at {call_site()} cannot be bitwise, because the loader has no "
                "micro_batch_size, so its pieces depend on the number of processes. Fix them:\n\n"
                "    loader = world.loader(dataset, batch_size=256, micro_batch_size=32)"
            )
        self._loop.has_effect = True


def _refuse_clearing(scope: Scope, names: Mapping[int, str], number: int) -> None:
    raise scope.refuse(
        f"the gradient of {names[number]} was cleared or changed inside "
        f"`for ... in batch` (seen at {call_site()}). There it holds only some pieces' part, "
        "and a rank with no piece never gets there. Move `zero_grad()` and clipping out:\n\n"
        "    for batch in loader:\n"
        "        for x, y in batch:\n"
        "            loss_fn(model(x), y).backward()\n"
        "        optimizer.step()\n"
        "        optimizer.zero_grad()\n\n"
        "In place of setting `.grad` there, call `torch.autograd.backward(parameters, gradients)`."
    )
