"""Run the stock `training_step` on each of this rank's pieces, and weight its backward pass."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from torch import Tensor

from abreast.comm.differentiable import upstream
from abreast.data.batch import Batch
from abreast.integrations.starting import counting_advice
from abreast.integrations.transformers.cutting import Plan, Shares


class Work(NamedTuple):
    loss: float
    operations: int
    tokens: int


class Step:
    """One batch. `stock` has the methods of `trainer` that the mixin hides."""

    def __init__(self, trainer: Any, stock: Any, batch: Batch, plan: Plan) -> None:
        self._trainer, self._stock, self._batch, self._plan = trainer, stock, batch, plan
        self._world = trainer.world
        self._items: Any = None
        """The `num_items_in_batch` of the piece at hand."""
        self._labels, self._weight = 0, 1.0
        if plan.is_stock:
            counts = batch.gather(self._count_items)
            self._items = None if counts[0] is None else sum(counts)
        else:
            self._shares = Shares(plan, batch.gather(self._describe))

    def run(self, model: Any) -> Work:
        """Return the whole batch's figures on every rank."""
        trainer, own = self._trainer, []
        trainer.current_gradient_accumulation_steps = self._plan.passes(self._batch.size)
        trainer.accelerator.run_backward = self._backward
        try:
            with counting_advice(self._plan.remedy(self._world.size)):
                for piece in self._batch:
                    own.append(self._run_piece(model, piece))
        finally:
            trainer.accelerator.run_backward = self._world.backward
        own = [work._replace(loss=float(work.loss)) for work in own]  # This waits for the device.
        pieces = (work for theirs in self._world.gather(own) for work in theirs)
        losses, operations, tokens = zip(*pieces, strict=True)
        # Exactly, so that the order of the pieces does not matter.
        loss = math.fsum(losses) if all(map(math.isfinite, losses)) else sum(losses)
        return Work(loss, sum(operations), sum(tokens))

    def _run_piece(self, model: Any, piece: Any) -> Work:
        if not self._plan.is_stock:
            # With its own count, a piece's loss is a mean, whether the model uses that or not.
            self._labels, items = self._describe(piece)[2], self._count_items(piece)
            self._items = None if items is None else items.float().clamp(min=1).requires_grad_()
        operations, tokens = int(self._stock.floating_point_ops(piece)), self._count_tokens(piece)
        loss = self._stock.training_step(model, piece, self._items)
        return Work(self._weight and self._weight * loss, operations, tokens)

    def _backward(self, loss: Tensor) -> None:
        if self._plan.is_stock:
            self._world.backward(loss, weight=1)
            return
        batch, shares = self._batch, self._shares
        # Many models accept `num_items_in_batch`, and then ignore it.
        nodes = upstream(loss.grad_fn) if loss.grad_fn and self._items is not None else ()
        if any(getattr(node, "variable", None) is self._items for node in nodes):
            self._weight = shares.of_sum(self._labels)
        else:
            self._weight = shares.of_mean(batch.piece_number, self._labels)
        if shares.follow_samples and self._weight:
            # A plain backward pass, in which a mean over other things is noticed.
            (loss * (self._weight * batch.size / batch.piece_size)).backward()
        else:
            self._world.backward(loss, weight=self._weight)

    def _count_items(self, piece: Any) -> Any:
        return self._stock._get_num_items_in_batch([piece], self._world.device)

    def _describe(self, piece: Any) -> tuple[int, int, int]:
        """Return the piece's number, its samples, and what a mean over it is taken to be over."""
        number, size = self._batch.piece_number, self._batch.piece_size
        labels = piece.get("shift_labels", piece.get("labels"))
        if not isinstance(labels, Tensor):
            return number, size, size
        if self._trainer._loss_shifts_labels and "shift_labels" not in piece:
            labels = labels[..., 1:]
        return number, size, int((labels != -100).sum())

    def _count_tokens(self, piece: Any) -> int:
        state = self._trainer.state
        before = state.num_input_tokens_seen
        self._stock._track_num_input_tokens(piece)
        tokens, state.num_input_tokens_seen = state.num_input_tokens_seen - before, before
        return int(tokens)
