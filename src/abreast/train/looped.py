"""The gradient of one loop over a batch."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from abreast.answers import Notes
from abreast.comm.channel import Channel
from abreast.errors import call_site
from abreast.scope import Loop
from abreast.train.accumulation import Accumulation
from abreast.train.exchange import Exchange, Gradients, add_gradients, holdings, union, widen
from abreast.train.health import Health
from abreast.train.parameters import Parameters
from abreast.train.tree import Span, Tree
from abreast.train.weighting import Tally, is_counted, mixed_weightings, run_backward, unit_for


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
        health: Health,
        bitwise: bool,
    ) -> None:
        self._channel, self._loop, self._names = channel, loop, parameters.names
        self._exchange, self._health = exchange, health
        self._accumulation = Accumulation(parameters.alive(), self._refuse_clearing)
        self._tally = Tally()
        self._bitwise = bitwise
        self._tree = Tree(add_gradients) if bitwise and loop.micro_batch_size else None
        self._counts: list[float] = []
        self._is_counting = False
        self._parts: list[Gradients] = []

    def begin_piece(self) -> None:
        loop, scope = self._loop, self._channel.scope
        assert loop.piece is not None
        scope.crossed = False
        if self._tally.count is None:
            self._rebase(loop.piece.size / loop.size)

    def hear(self, number: int, gradient: Tensor) -> None:
        if not self._loop.has_effect:
            self._take_effect()
        if not self._is_counting:
            if self._tally.count is not None:
                self._loop.refused = True
                raise mixed_weightings()
            self._tally.has_other = True
        self._accumulation.hear(number, gradient)

    def backward(
        self, loss: Tensor, weight: float | Tensor | None, options: dict[str, Any]
    ) -> None:
        run_backward(loss, 1 if weight is None else weight / self._accumulation.unit, **options)

    def backward_counted(self, loss: Tensor, count: float, options: dict[str, Any]) -> None:
        self._take_effect()
        if self._tally.has_other:
            self._loop.refused = True
            raise mixed_weightings()
        accumulation = self._accumulation
        self._tally.count = (self._tally.count or 0) + count
        self._counts.append(count)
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
        self._channel.scope.unit, self._channel.scope.crossed = 1.0, False
        subtrees = self._tree.subtrees if self._tree else []
        last = self._accumulation.take()
        self._parts = [part for _, part in subtrees] if self._tree else [last]
        note, self._loop.count = self._loop.note, self._tally.count or 0.0
        note["held"] = holdings(self._accumulation.parameters, self._parts)
        note["weighting"] = self._tally.report()
        if self._tree:
            note["tree"] = [tuple(span) for span, _ in subtrees], self._counts
        self._health.examine(note, self._parts, self._loop)

    def combine(self, notes: Notes) -> None:
        loop, accumulation = self._loop, self._accumulation
        self._health.judge(notes, f"step {loop.step}")
        total = is_counted(notes.about("weighting").values()) and notes.total
        held = union(notes.about("held"))
        parameters, parts, result = accumulation.parameters, self._parts, {}
        if self._tree is None and any(held):
            scale = accumulation.unit / (total or 1) if parts[0] else 0.0
            result = self._exchange.weighted_sum(parameters, parts[0], held, scale)
        elif any(held):
            spans, counts = zip(*notes.about("tree").by_rank().values(), strict=True)
            # Counts need not be whole numbers, so they too are added in micro-batch order.
            total = total and sum(count for theirs in counts for count in theirs)
            scale = (loop.micro_batch_size or 1) / (total or loop.size)
            trees = [[Span(*span) for span in theirs] for theirs in spans]
            result = self._exchange.ordered_sum(parameters, parts, held, trees, scale)
        accumulation.finish(result)

    def give_up(self) -> None:
        self._channel.scope.unit, self._channel.scope.crossed = 1.0, False
        self._accumulation.finish({})

    def _may_overflow(self, loss: Tensor) -> bool:
        dtypes = [tensor.dtype for tensor in (loss, *self._accumulation.parameters.values())]
        return self._health.expects_overflow or torch.float16 in dtypes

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

    def _refuse_clearing(self, number: int) -> None:
        raise self._channel.scope.refuse(
            f"the gradient of {self._names[number]} was cleared or changed inside "
            f"`for ... in batch` (seen at {call_site()}). There it holds only some pieces' part, "
            "and a rank with no piece never gets there. Move `zero_grad()` and clipping out:\n\n"
            "    for batch in loader:\n"
            "        for x, y in batch:\n"
            "            loss_fn(model(x), y).backward()\n"
            "        optimizer.step()\n"
            "        optimizer.zero_grad()"
        )
