"""Turn each rank's weighted gradients into the batch's.

`prepare` does what a rank can by itself, and returns its offer for the step's report. Once all
offers are in, `reduce` sums each bucket. Everything else is a property of that one path:

- The order is any, or that of the tree, to which a rank may bring several terms.
- A bucket is summed where it lies, rides in the report's round, or travels on the stream, where
  it may have left during the backward pass, and in another dtype.
- Of an embedding's gradient, only the rows in use make a bucket.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from abreast.comm import objects
from abreast.comm.backends import Op, Order
from abreast.comm.backends.shared import NOT_FINITE, NOT_FINITE_HERE, SharedMemory
from abreast.comm.codec import is_finite
from abreast.comm.fingerprint import Call
from abreast.comm.gathered import Gathered
from abreast.comm.group import Group
from abreast.errors import OutOfStep, call_site, rank_table
from abreast.grad import overlap, row_sparse, tree
from abreast.grad.layout import (
    Bucket,
    Gradients,
    Layout,
    Packed,
    divide,
    layout_of,
    may_overflow,
    wide,
)
from abreast.grad.overlap import Overlap
from abreast.grad.row_sparse import Masks, RowBucket, RowSparse
from abreast.grad.tree import Subtree
from abreast.runtime.torch_private import add_each, multiply_each

_SPARSE = Call("the exchange of gradients")


class Offer(NamedTuple):
    """What one rank has for the sum."""

    dense: tuple[int, ...] = ()
    sparse: tuple[int, ...] = ()
    layout: int = 0
    """The digest of the dense ones' layout."""
    subtrees: tuple[Subtree, ...] = ()
    """With a fixed order, which micro-batches each of its terms covers."""
    is_spoiled: bool = False
    """Whether a bucket that left early must be sent again."""
    readiness: tuple[int, ...] = ()
    """The order in which the buckets were ready, while that is being learnt."""


@dataclass(slots=True)
class Reduction:
    """One gradient on its way through the reducer, which uses up its terms."""

    parameters: Mapping[int, Tensor]
    terms: list[Gradients]
    """One, or with a fixed order, one for each subtree."""
    scale: float
    """What this rank's term must be multiplied by. With a fixed order, what the sum must."""
    subtrees: tuple[Subtree, ...] | None = None
    """None for any order."""
    is_counted: bool = False
    """Whether the sum will be divided by a count that is not known yet."""
    keeps_equals: bool = False
    """For a mean in which gradients that are equal on all ranks must keep every bit."""
    check: bool = False
    """Whether to look for NaN and inf on the way, where that is cheaper than beforehand."""
    sent: Gradients = field(default_factory=dict)
    """For the checks, a number that sums up each block of a sharded model's gradient."""

    unchecked: Sequence[Tensor] | None = None
    """What will not be looked at on the way. None stands for all terms."""
    is_finite: bool = True
    """Whether all that any rank has looked at on the way was."""
    culprit: int | None = None
    """The first of this rank's gradients that was not."""
    layout: Layout | None = None
    masks: Masks = field(default_factory=dict)
    riders: Sequence[Tensor] = ()
    """What goes with the report: a row for each term, or the gradients where they lie."""
    packed: Packed | None = None
    """The first term, if it rides as a row."""


class Reducer:
    def __init__(
        self, group: Group, reduce_dtypes: Mapping[int, torch.dtype], overlaps: bool = True
    ) -> None:
        self.group, self._reduce_dtypes = group, reduce_dtypes
        self.overlap = Overlap(group) if group.stream and overlaps else None
        self._row_sparse = RowSparse()

    def prepare(self, work: Reduction) -> Offer:
        """Do what this rank can before it knows what the others have."""
        group, terms, is_ordered = self.group, work.terms, work.subtrees is not None
        if group.size == 1:
            return Offer()
        is_spoiled = self.overlap is not None and self.overlap.flush(work.scale)
        dense = sorted({n for term in terms for n, g in term.items() if not g.is_sparse})
        is_all_dense = len(terms) == 1 and len(dense) == len(terms[0])
        sparse = () if is_all_dense else tuple(sorted(set().union(*terms).difference(dense)))
        layout = work.layout = self._layout(work, dense)
        if layout.nbytes >= row_sparse.LEAST_BYTES:
            work.masks = self._row_sparse.scan(work.parameters, dense, terms)

        arena = group.arena if layout.is_on_cpu and not (sparse or work.keeps_equals) else None
        if arena and not is_ordered:
            work.unchecked = ()
        elif work.masks and not any(g.is_sparse for term in terms for g in term.values()):
            work.unchecked = row_sparse.without_zeros(terms, work.masks)
        if arena and len(layout.direct) == 1 and not work.masks:
            _choose_riders(work, layout.direct[0], arena)
        readiness = self.overlap.readiness() if self.overlap is not None else ()
        subtrees = work.subtrees or ()
        return Offer(tuple(dense), sparse, layout.digest, subtrees, is_spoiled, readiness)

    def attach(self, work: Reduction) -> None:
        """Let a small gradient ride in the next round."""
        assert self.group.arena is not None
        scale, check = (work.scale, work.check) if work.subtrees is None else (1.0, False)
        self.group.arena.attach(work.riders, scale, check)

    def reduce(
        self, work: Reduction, offers: Gathered[Offer], divisor: float | Tensor = 1
    ) -> Gradients:
        """Return the sum over ranks, divided by `divisor`. This is a collective.

        It must follow the round that brought `offers` with no other between.
        """
        if self.group.size == 1:
            return _by_itself(work, divisor)
        first, order, sums = offers.values[0], None, Gradients()
        is_uniform = len(offers.values) == 1 or all(o[:3] == first[:3] for o in offers.values)
        dense, sparse = (first.dense, first.sparse) if is_uniform else _union(offers)
        if work.subtrees is not None:
            order = _order([offer.subtrees for offer in offers.by_rank().values()], work.scale)
        if is_uniform and work.riders and self._sum_riders(work, order, divisor, sums):
            return sums

        if sparse:
            sums |= self._sum_sparse(work, sparse, offers, divisor)
        if not work.keeps_equals:
            self._sum_dense(work, dense, order, divisor, offers, sums)
            return sums
        # The mean of what each rank has beyond the greatest, plus the greatest.
        (own,), base = work.terms, Gradients()
        for bucket in self._layout(work, dense, is_ordered=True).direct:
            bucket.unpack(self._sum(work, bucket, [bucket.pack(own)], None, 1.0, "max"), 1, base)
        work.terms = [{n: -g if n not in own else own[n].to_dense() - g for n, g in base.items()}]
        self._sum_dense(work, dense, None, divisor, offers, sums)
        return add_gradients(sums, base)

    def abort(self) -> None:
        if self.overlap is not None:
            self.overlap.abort()

    def _sum_dense(
        self,
        work: Reduction,
        numbers: Sequence[int],
        order: Order | None,
        divisor: float | Tensor,
        offers: Gathered[Offer],
        sums: Gradients,
    ) -> None:
        group, parameters, terms = self.group, work.parameters, work.terms
        used = self._row_sparse.agree(group, parameters, numbers, terms, work.masks)
        layout = self._layout(work, [n for n in numbers if n not in used] if used else numbers)
        direct: list[Bucket | RowBucket] = list(layout.direct)
        for number, rows in used.items():
            dtype = wide(parameters[number].dtype) if order else parameters[number].dtype
            direct.append(row_sparse.bucket_of(number, rows, parameters[number], dtype))

        # Dividing beforehand saves a pass. But a bucket on the stream may have left before the
        # divisor was known, and must have the same bits whether it did or not.
        ahead = (work.scale, divisor) if isinstance(divisor, Tensor) else (work.scale / divisor, 1)
        must_wait = work.is_counted and may_overflow(layout.streamed)
        scale, later = ahead if must_wait else (work.scale, divisor)
        pending: list[Packed] = []
        if self.overlap is not None:
            is_spoiled = any(offer.is_spoiled for offer in offers.values)
            readiness = next((offer.readiness for offer in offers.values if offer.readiness), ())
            streamed = () if must_wait else layout.streamed
            pending = self.overlap.review(streamed, is_spoiled, readiness)
        pending = pending or [overlap.start(group, b, terms[0], scale) for b in layout.streamed]

        for bucket in direct:
            packed = [bucket.pack(term, in_place=True) for term in terms or [{}]]
            bucket.unpack(self._sum(work, bucket, packed, order, ahead[0]), ahead[1], sums)
        if pending:
            group.wait()
            for bucket in layout.streamed:
                bucket.unpack(pending.pop(0), later, sums)

    def _sum(
        self,
        work: Reduction,
        bucket: Bucket | RowBucket,
        packed: list[Packed],
        order: Order | None,
        scale: float,
        op: Op = "sum",
    ) -> Packed:
        """Sum a bucket into the first of this rank's terms, and return that."""
        group, row = self.group, packed[0].row
        if not len(row):
            return packed[0]
        if order is not None:
            group.all_reduce_in_order([p.row for p in packed[: len(work.terms)]], row, order)
        elif group.arena and work.check and row.is_cpu and not work.keeps_equals:
            outcome = group.watched(group.arena.checked_reduce, row, row, op, scale, True)
            _record(work, bucket, outcome)
        else:
            group.all_reduce(None, row, row, op, scale)
        return packed[0]

    def _sum_riders(
        self, work: Reduction, order: Order | None, divisor: float | Tensor, sums: Gradients
    ) -> bool:
        assert self.group.arena is not None and work.layout is not None
        (bucket,), packed = work.layout.direct, work.packed
        outcome = self.group.arena.sum_attached([packed.row] if packed else work.riders, order)
        if outcome is None:
            return False
        if outcome:
            _record(work, bucket, outcome)
        if packed:
            bucket.unpack(packed, divisor, sums)
        else:
            sums |= work.terms[0]
        return True

    def _sum_sparse(
        self,
        work: Reduction,
        numbers: Sequence[int],
        offers: Gathered[Offer],
        divisor: float | Tensor,
    ) -> Gradients:
        is_ordered, total = work.subtrees is not None, Gradients()
        scale = 1 if is_ordered else work.scale
        own = [
            {n: (t[n] * scale if scale != 1 else t[n]).cpu() for n in numbers if n in t}
            for t in work.terms
        ]
        terms = [term for theirs in objects.all_gather(self.group, _SPARSE, own) for term in theirs]
        if is_ordered:
            subtrees = [
                subtree for offer in offers.by_rank().values() for subtree in offer.subtrees
            ]
            total = tree.fold(zip(subtrees, terms, strict=True), add_gradients)
            return {n: _like(work.parameters[n], scaled(g, work.scale)) for n, g in total.items()}
        for term in terms:
            total = add_gradients(total, term)
        return {n: divide(g.to(work.parameters[n].device), divisor) for n, g in total.items()}

    def _layout(self, work: Reduction, numbers: Sequence[int], is_ordered: bool = False) -> Layout:
        is_ordered = is_ordered or work.subtrees is not None
        return layout_of(
            self.group, work.parameters, numbers, self._reduce_dtypes, is_ordered=is_ordered
        )


def add_gradients(left: Gradients, right: Gradients) -> Gradients:
    """Return the sum by parameter. It uses up both."""
    targets, terms = [], []
    for number, gradient in right.items():
        earlier = left.setdefault(number, gradient)
        if earlier is gradient:
            continue
        if earlier.is_sparse:
            is_sparse = gradient.is_sparse
            left[number] = (earlier + gradient).coalesce() if is_sparse else gradient.add_(earlier)
        elif gradient.is_sparse:
            earlier.add_(gradient)
        else:
            targets.append(earlier)
            terms.append(gradient)
    add_each(targets, terms)
    return left


def _choose_riders(work: Reduction, bucket: Bucket, arena: SharedMemory) -> None:
    terms, nbytes = work.terms, bucket.length * bucket.reduce_dtype.itemsize
    if len(terms) * nbytes > arena.attachment_bytes or (work.is_counted and may_overflow([bucket])):
        return
    if work.subtrees is None and not work.is_counted and arena.adds_in_place(bucket.dtype):
        own = terms[0]
        work.riders = [g for n, _, stride, _ in bucket.slots if (g := own[n]).stride() == stride]
        if len(work.riders) == len(bucket.slots):
            return
    packed = [bucket.pack(term, in_place=True) for term in terms]
    work.riders, work.packed = [row for row, _ in packed], packed[0]


def _by_itself(work: Reduction, divisor: float | Tensor) -> Gradients:
    if work.subtrees:
        total = tree.fold(zip(work.subtrees, work.terms, strict=True), add_gradients)
        return {n: _like(work.parameters[n], scaled(g, work.scale)) for n, g in total.items()}
    own = work.terms[0] if work.terms else {}
    scale = work.scale / divisor
    if isinstance(scale, Tensor) or scale != 1:
        multiply_each(list(own.values()), scale)
    return own


def _union(offers: Gathered[Offer]) -> tuple[Sequence[int], Sequence[int]]:
    """Return what is dense on some rank, and what is sparse on all that have it."""
    values = offers.values
    if len({(offer.dense, offer.layout) for offer in values}) > len({o.dense for o in values}):
        layouts = {r: f"layout {o.layout & 0xFFFF:04x}" for r, o in offers.by_rank().items()}
        raise OutOfStep(
            f"the ranks' gradients at {call_site()} have different sizes or layouts.\n\n"
            f"{rank_table(layouts)}\n\n"
            "Change a replicated model's dtype or memory format on all ranks or on none."
        )
    dense = {number for offer in values for number in offer.dense}
    return sorted(dense), sorted({number for offer in values for number in offer.sparse} - dense)


def _order(subtrees: Sequence[Sequence[Subtree]], scale: float) -> Order:
    everyones = tuple([subtree for theirs in subtrees for subtree in theirs])
    pairs = tree.additions(everyones)
    total = pairs[-1][0] if pairs else 0

    def combine(rows: list[Tensor]) -> None:
        for left, right in pairs:
            rows[left].add_(rows[right])
        scaled(rows[0].copy_(rows[total]) if total else rows[0], scale)

    return Order(tuple(map(len, subtrees)), combine)


def _record(work: Reduction, bucket: Bucket | RowBucket, outcome: int) -> None:
    """Take in what the arena saw on the way."""
    work.is_finite &= not outcome & NOT_FINITE
    if outcome & NOT_FINITE_HERE:
        own, found = work.terms[0], [slot.number for slot in bucket.slots]
        if found[1:]:
            found = [number for number in found if number in own and not is_finite(own[number])]
        work.culprit = min(found if work.culprit is None else [*found, work.culprit])


def scaled(total: Tensor, scale: float) -> Tensor:
    """Scale a sum in fixed order, in place unless it is sparse."""
    if total.is_sparse:
        return total * scale
    # Adding zero turns -0.0 into 0.0. Which of them a sum gives depends on who added zeros.
    parts = torch.view_as_real(total) if total.is_complex() else total
    parts.mul_(scale).add_(0.0)
    return total


def _like(parameter: Tensor, total: Tensor) -> Tensor:
    if total.is_sparse:
        return total.to(parameter.device, parameter.dtype)
    if total.dtype == parameter.dtype and total.stride() == parameter.stride():
        return total
    return torch.empty_like(parameter).copy_(total)
