"""A step: one gradient, from its beginning to its end.

    begin        piece            end                         all ranks agree
  ───────► OPEN ───────► IN_PIECE ───► REPORTING ───► REDUCING ───────────────► DONE
             │            │    ▲           │             │
             │            └────┘ piece     │             │
             └────────────┴────────────────┴─────────────┴── abort ──► ABORTED

`for ... in batch` is a step with this rank's pieces, which may be none. A backward pass outside
the loop is a step of one piece, which `no_sync` keeps open.

Autograd adds each piece's gradient in `.grad`. Beside it the step keeps one number, the *gradient
scale*, by which that sum must be multiplied. So weighting needs no pass of its own.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from abreast.comm.fingerprint import Call
from abreast.comm.gathered import Gathered
from abreast.comm.reductions import as_count
from abreast.comm.scope import Scope
from abreast.grad.layout import Gradients, wide
from abreast.grad.reducer import Reducer, Reduction, add_gradients
from abreast.grad.tree import Subtree, Tree
from abreast.model.replicas import Replicas
from abreast.pieces import Loop, Piece
from abreast.runtime import readback
from abreast.shard.shards import Shards, Weighting
from abreast.step import refusals, unread, weighting
from abreast.step.accumulation import Accumulation
from abreast.step.audit import Audit
from abreast.step.health import Health
from abreast.step.report import Report, summarise

_END_OF_LOOP = Call("the end of `for ... in batch`")
_END_OF_PASS = Call("the end of a backward pass")


class State(Enum):
    OPEN = auto()
    """What `.grad` held has been set aside, and no piece has begun."""
    IN_PIECE = auto()
    """The user's code runs, and its backward passes add to `.grad`."""
    REPORTING = auto()
    """This rank is through, and waits for the others' reports."""
    REDUCING = auto()
    DONE = auto()
    """The whole gradient has been added to `.grad`, on every rank."""
    ABORTED = auto()
    """Gradients and buffers are as the step found them."""


@dataclass
class Context:
    """What lasts from one step to the next."""

    scope: Scope
    replicas: Replicas
    reducer: Reducer
    health: Health
    bitwise: bool
    interop_has_gradient: Callable[[], bool] = bool
    """Asks whether a model under DDP or FSDP has got a gradient in this loop."""
    news: Callable[[], object] = bool
    """Asks the checkpoint coordinator what it has to tell the other ranks."""
    shards: Shards | None = None
    """The sharded models, once there is one."""
    point_report: Callable[[], object] | None = None
    on_point_reports: Callable[[Gathered[Any]], object] = bool
    """What the coordinator says of its restore point rides in the report. It gets all ranks'."""
    is_quiet: bool = False
    """Whether a step has ended since the last batch, and no rank had news then."""


class Step:
    """`loop` is None outside the loop. There the step begins only when its first gradient is
    already in `.grad`, so it averages all of `.grad`, unless it `is_counted`. What was there
    before is equal on all ranks, and averaging leaves it so. An `audit` has been started."""

    def __init__(
        self,
        context: Context,
        loop: Loop | None,
        is_counted: bool = False,
        audit: Audit | None = None,
    ) -> None:
        self._audit = audit
        self.is_late = False
        """Whether this is a plain backward pass after a loop, and must be equal on all ranks."""
        self._context, self._scope, self.loop = context, context.scope, loop
        self._group, self._reducer = context.scope.world, context.reducer
        self.is_counted = is_counted
        self._averages_all = loop is None and not is_counted
        self._counts: list[float] = []
        """Each `count=` so far, or 0 for one that only the device knows."""
        self._unread_counts: list[Tensor] = []
        self._unread_factor: Tensor | None = None
        self._is_counting = self._is_uncounted = self.has_gradient = False
        self.has_any_gradient = False
        """Whether any rank had a backward pass. It is known when the step is done."""
        self.is_last = False
        """Whether no later piece will add to the gradient, so that its buckets may leave."""
        self._piece: Piece | None = None
        self._shards = context.shards
        self._tree: Tree[Gradients] | None = None
        if context.bitwise and loop is not None and loop.micro_batch_size:
            self._tree = Tree(add_gradients)
        self.begin()

    def begin(self) -> None:
        scope, replicas, loop = self._scope, self._context.replicas, self.loop
        self._refusals, self._disagreements = (
            scope.heartbeat.refusals,
            scope.heartbeat.disagreements,
        )
        # Not a method: a cycle would keep every step's gradient until the collector runs.
        on_tampering = loop and partial(refusals.tampering, scope, replicas.parameters.names)
        self._accumulation = Accumulation(
            replicas.parameters.alive(),
            sets_aside=not self._averages_all,
            on_tampering=on_tampering,
        )
        if self._reducer.overlap is not None:
            self._reducer.overlap.begin(self._accumulation.parameters)
        if loop is not None:
            if self._shards:
                self._shards.begin(is_routine=self._tree is None)
            if replicas.has_buffers:
                replicas.buffers.remember()
            if loop.timer is not None:
                loop.timer.start()
            self._outer = scope.rows, replicas.parameters.on_gradient
            scope.loop, replicas.parameters.on_gradient = loop, self.on_gradient
        self.state = State.OPEN

    def piece(self, piece: Piece | None) -> None:
        """End the last piece, and begin this one. Outside the loop it is None."""
        if self.state is State.IN_PIECE:
            self._end_piece()
            if self._shards:
                self._shards.next_piece()
        self.state, self._piece = State.IN_PIECE, piece
        if piece is not None and (loop := self.loop) is not None:
            scope, group = self._scope, self._group
            scope.piece, scope.rows, scope.shares_backward = piece, piece.size, False
            if piece.number or len(piece.ranks) != group.size:
                scope.group = group.subgroup(piece.ranks, piece.number)
            # Buckets that leave early would cut in among a sharded model's transfers.
            self.is_last = piece is loop.pieces[-1] and not self._shards
            if self._audit:
                self._audit.piece(piece)
            if not self._counts:
                self._rescale(piece.size / loop.size)

    def end(self) -> bool:
        """Add the whole gradient to `.grad`. Return False if some rank has left the loop early."""
        context, scope, loop = self._context, self._scope, self.loop
        try:
            if self.state is State.IN_PIECE:
                self._end_piece()
            if self._shards:
                self._shards.end()
            self._leave_scope(State.REPORTING)
            if context.replicas.parameters.is_empty() and not (
                context.replicas.has_buffers or self.has_gradient
            ):
                return self._end_without_a_model()

            # Write the report.
            work = self._reduction()
            offer = self._reducer.prepare(work)
            findings = context.health.examine(work, loop)
            statistics, changed = context.replicas.report(loop)
            report = Report(
                offer,
                self.has_gradient,
                bool(self._counts),
                self._is_uncounted,
                bool(self._unread_counts),
                tuple(self._counts) if self._tree else (),
                findings,
                self._audit.report() if self._audit else (),
                _sums(work.terms[0] | work.sent) if self.is_late else (),
                statistics,
                changed,
                bool(context.news()),
            )

            # Exchange it.
            attach = partial(self._reducer.attach, work) if work.riders else None
            reports, summary = self._exchange(report, sum(self._counts), attach)

            # Agree. All ranks have the same reports, so all raise, or none does.
            if summary.left_at:
                self.abort()
                self._cancel(reports, summary)
                return False
            if summary.findings:
                context.health.judge(reports.select(attrgetter("findings")))
            if summary.is_counted and summary.is_uncounted:
                raise refusals.mixed_weightings(scope)
            if summary.means and self._audit and loop:
                self._audit.judge([m for r in reports.by_rank().values() for m in r.means], loop)
            if summary.late_sums and not _are_close([r.late_sums for r in reports.values]):
                raise scope.refuse(refusals.late_backward())

            # Reduce.
            self.state = State.REDUCING
            divisor = self._weigh(work, reports, summary)
            gradients = self._reducer.reduce(work, reports.select(_OFFER), divisor)
            if work.check and not work.is_finite:
                context.health.trace(work, loop)

            # Settle the buffers.
            if summary.statistics or summary.changed_buffers:
                context.replicas.settle(
                    loop,
                    reports.select(attrgetter("statistics")),
                    reports.select(attrgetter("changed_buffers")),
                )
        except BaseException:
            self.abort()
            raise
        self._accumulation.finish(gradients)
        if self._shards:
            self._shards.finish(loop.passes if loop else 1, work, divisor)
        self.state, self.has_any_gradient = State.DONE, bool(summary.has_gradient)
        scope.gradients += self.has_any_gradient or loop is None
        return True

    def abort(self) -> None:
        """Leave gradients and buffers as `begin` found them. It talks to no other rank."""
        if self.state in (State.DONE, State.ABORTED):
            return
        self._leave_scope(State.ABORTED)
        self._accumulation.abort()
        self._reducer.abort()
        if self._shards:
            self._shards.abort()
        self._context.replicas.abort(restore=self.loop is not None)

    def report_leaving(self, site: str) -> None:
        """After `abort`, tell the ranks that wait in `end`. Raise if a gradient is lost."""
        if self._scope.heartbeat.disagreements != self._disagreements:
            return  # An error has ended the step on all ranks.
        if self._shards:
            self._shards.report_leaving()
        if self._reducer.overlap is not None:
            self._reducer.overlap.flush(0.0)
        reports, summary = self._exchange(Report(has_gradient=self.has_gradient, left_at=site), 0.0)
        if self._scope.heartbeat.refusals != self._refusals:  # The user has had an error already.
            summary = summary._replace(has_gradient=False)
        self._cancel(reports, summary)

    # Backward passes

    def on_gradient(self, number: int, gradient: Tensor) -> None:
        """The hook through which autograd tells of each addition to a `.grad`."""
        if not (self._is_counting or self._is_uncounted):
            self._note_backward(None)
        self._accumulation.record(number, gradient)
        if (overlap := self._reducer.overlap) is not None:
            if self.is_last:
                overlap.on_gradient(number, self._scale())
            else:
                overlap.spoil()

    def on_sharded_gradient(self) -> Weighting:
        """A sharded model's gradients do not stay in `.grad`, so each is weighted as it comes."""
        if not (self._is_counting or self._is_uncounted):
            self._note_backward(None)
        if self._tree is not None and self._piece is not None:
            return Weighting(self._leaf_scale(self._piece), self._piece.number)
        return Weighting(self._scale(), None, self._unread_factor)

    def backward(
        self, loss: Tensor, weight: float | Tensor | None, options: dict[str, Any]
    ) -> None:
        """Add the gradient of a mean over the piece, or else `weight` times that of a sum."""
        self._note_backward(None)
        ranks = self._group.size if self._averages_all else 1
        scale = 1 if weight is None else weight * ranks / self._accumulation.scale
        weighting.run_backward(loss, scale, **options)

    def backward_counted(self, loss: Tensor, count: Any, options: dict[str, Any]) -> None:
        """Add the gradient of a mean over `count` things."""
        accumulation = self._accumulation
        if self._can_leave_unread(loss, count):
            self._note_backward(0)
            self._unread_counts.append(count.detach().reshape(()).to(torch.float64, copy=True))
            scale = accumulation.scale if accumulation.used else 1.0
            factor = self._unread_factor = self._unread_counts[-1] / scale
            replicated = self._context.replicas.parameters
            run = partial(unread.run_backward, loss, factor, replicated, accumulation.parameters)
        else:
            self._note_backward(count := as_count(count))
            current = accumulation.scale if accumulation.used else None
            if not (scale := weighting.scale_for(self._scope, count, current)):
                return
            if self._tree is not None and not self._may_overflow(loss):
                assert self.loop is not None and self.loop.micro_batch_size
                scale = self.loop.micro_batch_size  # The tree's own, which saves a pass.
            run = partial(weighting.run_backward, loss, count / scale)
        self._rescale(scale)
        self._is_counting = True
        try:
            run(**options)
        finally:
            self._is_counting, self._unread_factor = False, None

    def is_pending(self, parameters: list[Tensor] | None = None) -> bool:
        """Say whether any of these, or of all, still has a gradient from this step."""
        is_sharded = self._shards is not None and self._shards.holds_any(parameters)
        return is_sharded or self._accumulation.holds_any(parameters)

    def was_cleared(self) -> bool:
        """Say whether the user has cleared all that this step has added."""
        return bool(self._accumulation.used) and not self.is_pending()

    def discard(self) -> None:
        """Give the step up, and leave `.grad` as the user has left it."""
        self.state = State.ABORTED
        self._scope.gradient_scale = 1.0
        self._reducer.abort()

    def _note_backward(self, count: float | None) -> None:
        if not self.has_gradient and self._context.bitwise and self.loop and self._tree is None:
            raise refusals.not_bitwise(self._scope, self.loop)
        self.has_gradient = True
        if self._counts if count is None else self._is_uncounted:
            raise refusals.mixed_weightings(self._scope)
        if count is None:
            self._is_uncounted = True
        else:
            self._counts.append(count)

    def _can_leave_unread(self, loss: Tensor, count: Any) -> bool:
        """Say whether `count` is on the device, and the host can do without its value."""
        return (
            isinstance(count, Tensor)
            and count.numel() == 1
            and readback.runs_ahead(count.device)
            and count.device == self._scope.device
            and not (
                self._context.bitwise or self._scope.shares_backward or self._may_overflow(loss)
            )
        )

    def _may_overflow(self, loss: Tensor) -> bool:
        replicas = self._context.replicas
        dtypes = [tensor.dtype for tensor in (loss, *self._accumulation.parameters.values())]
        dtypes += replicas.parameters.reduce_dtypes.values()
        dtypes += self._shards.dtypes if self._shards else ()
        return replicas.expects_overflow or torch.float16 in dtypes

    # The parts of `piece` and `end`

    def _rescale(self, scale: float) -> None:
        self._accumulation.rescale(scale)
        self._scope.gradient_scale = scale

    def _scale(self) -> float:
        return 1 / self._group.size if self._averages_all else self._accumulation.scale

    def _leaf_scale(self, piece: Piece) -> float:
        """A piece goes into the tree on a scale that does not depend on which rank had it. That is
        a full micro-batch's, so most pieces need no scaling."""
        assert self.loop is not None and self.loop.micro_batch_size
        size = self._accumulation.scale if self._counts else piece.size
        return size / self.loop.micro_batch_size

    def _end_piece(self) -> None:
        if (piece := self._piece) is None:
            return
        self._accumulation.check()
        if self._shards and (number := self._shards.tampered()) is not None:
            refusals.tampering(self._scope, self._context.replicas.parameters.names, number)
        self._scope.group = self._group
        self._scope.heartbeat.work += 1
        if self._tree is not None:
            scale = self._leaf_scale(piece)
            term = {n: g.to(wide(g.dtype)) for n, g in self._accumulation.take().items()}
            if scale != 1:
                term = {
                    n: (g * scale).coalesce() if g.is_sparse else g.mul_(scale)
                    for n, g in term.items()
                }
            self._tree.push(Subtree(piece.number, 1), term)

    def _leave_scope(self, state: State) -> None:
        scope, was_open = self._scope, self.state in (State.OPEN, State.IN_PIECE)
        self.state = state
        if was_open:
            scope.gradient_scale, scope.shares_backward = 1.0, False
            if self._audit:
                self._audit.stop()
            if self.loop is not None:
                self.has_gradient |= self._context.interop_has_gradient()
                scope.loop, scope.piece, scope.group = None, None, self._group
                scope.rows, self._context.replicas.parameters.on_gradient = self._outer

    def _end_without_a_model(self) -> bool:
        """With nothing replicated, the ranks need only meet."""
        report = _BUSY if self._context.news() else _IDLE
        _, summary = self._exchange(report, 0.0)
        self.state = State.ABORTED if summary.left_at else State.DONE
        return not summary.left_at

    def _reduction(self) -> Reduction:
        accumulation, context = self._accumulation, self._context
        work = Reduction(accumulation.parameters, [], self._scale(), is_counted=bool(self._counts))
        work.check = context.health.wants_check()
        if self._shards:
            work.sent = self._shards.squares
        if self._tree is None:
            work.terms = [accumulation.gradients()]
            work.keeps_equals = context.bitwise and self._averages_all
        else:
            work.subtrees = tuple([subtree for subtree, _ in self._tree.subtrees])
            work.terms = [term for _, term in self._tree.subtrees]
        return work

    def _exchange(
        self, report: Report, count: float, attach: Callable[[], None] | None = None
    ) -> tuple[Gathered[Report], Report]:
        """Return all ranks' reports, and one whose fields say whether any rank has filled them."""
        call, context = _END_OF_LOOP if self.loop else _END_OF_PASS, self._context
        timer = self.loop.timer if self.loop and not report.left_at else None
        if timer is not None and self.loop:
            report = report._replace(pace=timer.stop(self.loop.cost))
        if context.point_report and (point := context.point_report()):
            report = report._replace(point=point)
        reports = self._group.agree_looking_on(call, report, count, attach)
        summary = summarise(reports.values) if reports.values[1:] else report
        context.is_quiet = not (summary.has_news or summary.left_at)
        if summary.point:
            context.on_point_reports(reports.select(attrgetter("point")))
        if timer is not None and not summary.left_at:
            timer.update(reports.select(attrgetter("pace")).by_rank())
        return reports, summary

    def _weigh(self, work: Reduction, reports: Gathered[Report], summary: Report) -> float | Tensor:
        """Complete `work` with what the reports say, and return what its sum is divided by."""
        work.is_counted = bool(summary.is_counted)
        if self._averages_all and reports.values[1:]:
            # Where only other ranks added to a gradient, this one still brings what it had.
            theirs = {n for r in reports.values for n in (*r.offer.dense, *r.offer.sparse)}
            work.terms[0] |= self._accumulation.gradients(theirs - work.terms[0].keys())
        if self._tree is not None and (loop := self.loop) is not None:
            total = math.fsum(count for r in reports.by_rank().values() for count in r.counts)
            work.scale = (loop.micro_batch_size or 1) / (total or loop.size)
        elif summary.has_unread_counts:
            work.riders = ()
            return weighting.total_count(self._scope, self._unread_counts, reports.total)
        elif summary.is_counted:
            return reports.total or 1
        return 1

    def _cancel(self, reports: Gathered[Report], summary: Report) -> None:
        if self._reducer.overlap is not None:
            self._reducer.overlap.cancel()
        if summary.has_gradient:
            raise refusals.left_early(reports.select(attrgetter("left_at")).by_rank())


def _sums(gradients: Gradients) -> tuple[float, ...]:
    rows = [g.values() if g.is_sparse else g for g in gradients.values()]
    return tuple(sum(row.abs().pow(k).sum().item() for row in rows) for k in (1, 2))


def _are_close(sums: list[tuple[float, ...]]) -> bool:
    """Allow for kernels that add in another order each time. NaN is for the health check."""
    pairs = (pair for theirs in sums for pair in zip(theirs, sums[0], strict=False))
    return all(math.isclose(a, b, rel_tol=1e-6) or not math.isfinite(a + b) for a, b in pairs)


_OFFER = attrgetter("offer")
_IDLE, _BUSY = Report(), Report(has_news=True)
