"""Combine the ranks' gradients: the quick way, or in a fixed order for the same bits at any N."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from abreast.answers import Answers
from abreast.comm.channel import Channel
from abreast.comm.fingerprint import Call
from abreast.errors import OutOfStep, call_site, rank_table
from abreast.torch_private import add_each
from abreast.train.buckets import Buckets
from abreast.train.parcels import Plan, Shipment, divide, may_overflow, plan_for
from abreast.train.tables import Tables
from abreast.train.tree import Span, additions, fold

Gradients = dict[int, Tensor]

_EXCHANGE = Call("the exchange of gradients")


Holdings = tuple[tuple[int, ...], tuple[int, ...], int]
"""The dense gradients that a rank has, the sparse ones, and a hash of the dense ones' layout."""


class Union(NamedTuple):
    """The numbers that are dense on some rank, and those that are sparse on all that have them."""

    dense: tuple[int, ...]
    sparse: tuple[int, ...]


def holdings(parameters: Mapping[int, Tensor], parts: Sequence[Gradients]) -> Holdings:
    dense = sorted({number for part in parts for number, g in part.items() if not g.is_sparse})
    sparse = set().union(*parts).difference(dense)
    layout = hash(tuple([((p := parameters[n]).nbytes, p.is_contiguous()) for n in dense]))
    return tuple(dense), tuple(sorted(sparse)), layout


def union(holdings: Answers[Holdings]) -> Union:
    """Return what the ranks have between them. No rank may have changed a layout by itself."""
    held = set(holdings.values())
    if len(held) == 1:
        return Union(*held.pop()[:2])
    if len({(dense, layout) for dense, _, layout in held}) > len({dense for dense, _, _ in held}):
        layouts = {r: f"layout {h[2] & 0xFFFF:04x}" for r, h in holdings.by_rank().items()}
        raise OutOfStep(
            f"the ranks' gradients at {call_site()} have different sizes or layouts.\n\n"
            f"{rank_table(layouts)}\n\n"
            "Change a replicated model's dtype or memory format on all ranks or on none."
        )
    dense = {number for theirs, _, _ in held for number in theirs}
    sparse = {number for _, theirs, _ in held for number in theirs} - dense
    return Union(tuple(sorted(dense)), tuple(sorted(sparse)))


def add_gradients(left: Gradients, right: Gradients) -> Gradients:
    """Return the sum by parameter. It uses up both."""
    targets, terms = [], []
    for number, gradient in right.items():
        earlier = left.setdefault(number, gradient)
        if earlier is gradient:
            continue
        if earlier.is_sparse or gradient.is_sparse:
            left[number] = _add_sparse(earlier, gradient)
        else:
            targets.append(earlier)
            terms.append(gradient)
    add_each(targets, terms)
    return left


def _add_sparse(left: Tensor, right: Tensor) -> Tensor:
    if left.is_sparse:
        return (left + right).coalesce() if right.is_sparse else right.add_(left)
    return left.add_(right)


def widen(gradient: Tensor) -> Tensor:
    """Sums of counts times 16-bit gradients would overflow."""
    return gradient.float() if gradient.itemsize == 2 else gradient


class Exchange:
    """Each method is a collective that uses up its input."""

    def __init__(self, channel: Channel, wires: Mapping[int, torch.dtype]) -> None:
        self._channel, self._wires, self._buckets = channel, wires, Buckets(channel)
        self._tables = Tables(channel)

    def prepare(
        self, parameters: Mapping[int, Tensor], parts: Sequence[Gradients], is_ordered: bool
    ) -> list[Tensor] | None:
        """Do what the next sum can before it knows what the others hold. If none comes, `forget`.

        That may yield a few tensors with all of `parts` but zeros, which are quicker to search.
        """
        self.forget()
        is_shared = self._channel.size > 1 and not self._channel.lane
        if not is_shared or any(g.is_sparse for part in parts for g in part.values()):
            return None
        condensed = self._tables.scan(parameters, parts)
        return condensed if condensed or is_ordered else self._buckets.pack(parameters, parts[0])

    def forget(self) -> None:
        self._tables.forget()
        self._buckets.forget()

    def plan(self, parameters: Mapping[int, Tensor], held: Union) -> Plan:
        """Return the parcels in which `weighted_sum` sends these gradients, if it has a lane."""
        lane = self._channel.lane
        if lane is None or self._channel.size == 1:
            return ()
        return plan_for(lane, parameters, held.dense, self._wires)

    def weighted_sum(
        self,
        parameters: Mapping[int, Tensor],
        own: Gradients,
        held: Union,
        scale: float,
        divisor: float | Tensor = 1,
        shipment: Shipment | None = None,
    ) -> Gradients:
        """Return the sum over ranks of `scale` times `own`, over a `divisor` that all agree on.

        `shipment` is that sum's, if it is already under way.
        """
        plan = shipment.plan if shipment else self.plan(parameters, held)
        # Parcels may leave before the divisor is known, so they are divided when they are back.
        if not isinstance(divisor, Tensor) and (not plan or may_overflow(plan)):
            scale, divisor = scale / divisor, 1
        shipped: Gradients = {}
        if plan:
            shipment = shipment or Shipment(self._channel, plan)
            shipment.start(own, scale, len(plan))
            shipped = shipment.finish(divisor)
            held = Union(tuple([n for n in held.dense if n not in shipped]), held.sparse)
        rest = self._sum_in_place(parameters, own, held, scale)
        if isinstance(divisor, Tensor) or divisor != 1:
            rest = {number: divide(gradient, divisor) for number, gradient in rest.items()}
        return rest | shipped

    def _sum_in_place(
        self, parameters: Mapping[int, Tensor], own: Gradients, held: Union, scale: float
    ) -> Gradients:
        if self._channel.size == 1:
            return own if scale == 1 else {n: gradient.mul_(scale) for n, gradient in own.items()}
        dense, sparse = held
        result = {number: _dense(parameters[number], own.get(number)) for number in dense}

        def add_up(rows: list[Tensor]) -> None:
            self._channel.reduce(None, rows[0], rows[0], "sum", scale)

        rest = self._tables.exchange(parameters, [result], add_up)
        self._buckets.reduce(parameters, rest, scale)
        result |= rest
        if sparse:
            total: Gradients = {}
            scaled = {number: own[number] * scale for number in sparse if number in own}
            for theirs in self._channel.gather(_EXCHANGE, _on_host(scaled)):
                total = add_gradients(total, theirs)
            result |= {number: total[number].to(parameters[number].device) for number in sparse}
        return result

    def steady_mean(
        self,
        parameters: Mapping[int, Tensor],
        own: Gradients,
        held: Union,
        scale: float,
    ) -> Gradients:
        """Like `weighted_sum` for scales that add up to 1, but equal gradients keep every bit."""
        if self._channel.size == 1:
            return self.weighted_sum(parameters, own, held, scale)
        dense = held.dense
        own |= {number: _dense(parameters[number], own.get(number)) for number in dense}
        base = {number: own[number].clone() for number in dense}
        self._buckets.reduce(parameters, base, op="max")
        for number, gradient in base.items():
            own[number] -= gradient
        return add_gradients(self.weighted_sum(parameters, own, held, scale), base)

    def ordered_sum(
        self,
        parameters: Mapping[int, Tensor],
        own: Sequence[Gradients],
        held: Union,
        spans: Sequence[Sequence[Span]],
        scale: float,
    ) -> Gradients:
        """Return `scale` times the sum along the tree. `own` has an entry for each own span."""
        everyones = [span for theirs in spans for span in theirs]
        if self._channel.size == 1:
            total = fold(zip(everyones, own, strict=True), add_gradients)
            return {n: _like(parameters[n], _scaled(g, scale)) for n, g in total.items()}

        pairs = additions(tuple(everyones))

        def add_up(rows: list[Tensor]) -> None:
            for left, right in pairs:
                rows[left].add_(rows[right])
            _scaled(rows[0], scale)

        def whole(part: Gradients) -> Gradients:
            return {n: widen(_dense(parameters[n], part.get(n))).contiguous() for n in dense}

        dense, sparse = held
        parts = [whole(part) for part in own]
        total = parts[0] if parts else whole({})
        counts, count = tuple(map(len, spans)), len(parts)

        def add_up_table(rows: list[Tensor]) -> None:
            self._channel.combine(rows[:count], counts, rows[0], add_up)

        rest = self._tables.exchange(parameters, parts or [total], add_up_table)
        self._buckets.combine(parts, counts, rest, add_up)
        if sparse:
            kept = [_on_host({n: part[n] for n in sparse if n in part}) for part in own]
            parts = [part for theirs in self._channel.gather(_EXCHANGE, kept) for part in theirs]
            sums = fold(zip(everyones, parts, strict=True), add_gradients)
            total |= {number: _scaled(gradient, scale) for number, gradient in sums.items()}
        return {number: _like(parameters[number], gradient) for number, gradient in total.items()}


def _dense(parameter: Tensor, gradient: Tensor | None) -> Tensor:
    if gradient is None:
        return torch.zeros_like(parameter)
    return gradient.to_dense() if gradient.is_sparse else gradient


def _on_host(gradients: Gradients) -> Gradients:
    return {number: gradient.cpu() for number, gradient in gradients.items()}


def _scaled(total: Tensor, scale: float) -> Tensor:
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
