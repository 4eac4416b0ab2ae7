"""Combine the ranks' gradients: the quick way, or in a fixed order for the same bits at any N."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from abreast.comm.channel import Channel
from abreast.comm.codec import flat, raw
from abreast.comm.fingerprint import Call
from abreast.errors import OutOfStep, call_site, rank_table
from abreast.train.buckets import Buckets
from abreast.train.tree import Span, fold

Gradients = dict[int, Tensor]

_EXCHANGE = Call("the exchange of gradients")
_ELEMENTS_AT_ONCE = 2**16


class Holdings(NamedTuple):
    """Which gradients a rank has. Plain tuples travel faster, so `tuple()` this to send it."""

    dense: tuple[int, ...]
    sparse: tuple[int, ...]
    layout: int
    """A hash of their sizes, which no rank may have changed by itself."""


def holdings(parameters: Mapping[int, Tensor], parts: Sequence[Gradients]) -> Holdings:
    dense = {number for part in parts for number, g in part.items() if not g.is_sparse}
    sparse = {number for part in parts for number in part} - dense
    ordered = sorted(dense)
    layout = hash(tuple([(parameters[n].nbytes, parameters[n].is_contiguous()) for n in ordered]))
    return Holdings(tuple(ordered), tuple(sorted(sparse)), layout)


def add_gradients(left: Gradients, right: Gradients) -> Gradients:
    """Return the sum by parameter. It uses up both."""
    for number, gradient in right.items():
        left[number] = _add(left[number], gradient) if number in left else gradient
    return left


def _add(left: Tensor, right: Tensor) -> Tensor:
    if left.is_sparse:
        return (left + right).coalesce() if right.is_sparse else right.add_(left)
    return left.add_(right)


def widen(gradient: Tensor) -> Tensor:
    """Sums of counts times 16-bit gradients would overflow."""
    return gradient.float() if gradient.itemsize == 2 else gradient


class Exchange:
    """Each method is a collective that uses up its input. `held` lists every rank's holdings."""

    def __init__(self, channel: Channel) -> None:
        self._channel, self._buckets = channel, Buckets(channel)

    def weighted_sum(
        self,
        parameters: Mapping[int, Tensor],
        own: Gradients,
        held: Sequence[Holdings],
        scale: float,
    ) -> Gradients:
        """Return the sum over ranks of `scale` times `own`."""
        if self._channel.size == 1:
            return own if scale == 1 else {n: gradient.mul_(scale) for n, gradient in own.items()}
        dense, sparse = _union(held)
        result = {number: _dense(parameters[number], own.get(number)) for number in dense}
        self._buckets.reduce(parameters, result, scale)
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
        held: Sequence[Holdings],
        scale: float,
    ) -> Gradients:
        """Like `weighted_sum` for scales that add up to 1, but equal gradients keep every bit."""
        if self._channel.size == 1:
            return self.weighted_sum(parameters, own, held, scale)
        dense, _ = _union(held)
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
        held: Sequence[Holdings],
        spans: Sequence[Sequence[Span]],
        scale: float,
    ) -> Gradients:
        """Return `scale` times the sum along the tree. `own` has an entry for each own span."""
        dense, sparse = _union(held)
        everyones = [span for theirs in spans for span in theirs]
        if self._channel.size == 1:
            total = fold(zip(everyones, own, strict=True), add_gradients)
        else:
            rows = [{n: widen(_dense(parameters[n], part.get(n))) for n in dense} for part in own]
            if len(everyones) <= 2 and all(len(theirs) <= 1 for theirs in spans):
                # Two terms have one sum in any order, and other ranks add only zeros.
                total = rows[0] if rows else {n: widen(_dense(parameters[n], None)) for n in dense}
                self._buckets.reduce({n: _stand_in(parameters[n]) for n in dense}, total)
            else:
                total = self._fold_dense(parameters, dense, rows, everyones)
            if sparse:
                kept = [_on_host({n: part[n] for n in sparse if n in part}) for part in own]
                parts = [
                    part for theirs in self._channel.gather(_EXCHANGE, kept) for part in theirs
                ]
                sparse_total = fold(zip(everyones, parts, strict=True), add_gradients)
                total |= sparse_total
        return {number: _scaled(parameters[number], g, scale) for number, g in total.items()}

    def _fold_dense(
        self,
        parameters: Mapping[int, Tensor],
        numbers: Sequence[int],
        own: Sequence[Gradients],
        spans: Sequence[Span],
    ) -> Gradients:
        """Show every subtree to every rank, a little at a time, and let each add them up."""
        rows = [{n: flat(gradient) for n, gradient in part.items()} for part in own]
        # The result takes the place of our first subtree, once that has been sent.
        total = rows[0] if rows else {n: flat(widen(_dense(parameters[n], None))) for n in numbers}
        for dtype, stretch in _stretches(total):
            sent = [row[n][start:stop] for row in rows for n, start, stop in stretch]
            payloads = self._channel.exchange(_EXCHANGE, raw(torch.cat(sent)) if sent else b"")
            terms = torch.frombuffer(bytearray().join(payloads), dtype=dtype).view(len(spans), -1)
            result = fold(zip(spans, terms, strict=True), Tensor.add_)
            sizes = [stop - start for _, start, stop in stretch]
            for (n, start, stop), part in zip(stretch, result.split(sizes), strict=True):
                total[n][start:stop] = part
        return {number: row.view(parameters[number].shape) for number, row in total.items()}


def _stretches(rows: Gradients) -> Iterator[tuple[torch.dtype, list[tuple[int, int, int]]]]:
    """Cover `rows` with runs of (number, start, stop) that have one dtype and a bounded size."""
    for dtype in dict.fromkeys(row.dtype for row in rows.values()):
        stretch, room = [], _ELEMENTS_AT_ONCE
        for number, row in rows.items():
            start = 0
            while row.dtype == dtype and start < len(row):
                stop = min(start + room, len(row))
                stretch.append((number, start, stop))
                room, start = room - (stop - start), stop
                if not room:
                    yield dtype, stretch
                    stretch, room = [], _ELEMENTS_AT_ONCE
        if stretch:
            yield dtype, stretch


def _union(held: Sequence[Holdings]) -> tuple[Sequence[int], Sequence[int]]:
    """Return the numbers that are dense on some rank, and those that are sparse on all."""
    if all(theirs == held[0] for theirs in held):
        return held[0].dense, held[0].sparse
    if len({(theirs.dense, theirs.layout) for theirs in held}) > len({h.dense for h in held}):
        table = rank_table({r: f"layout {h.layout & 0xFFFF:04x}" for r, h in enumerate(held)})
        raise OutOfStep(
            f"the ranks' gradients at {call_site()} have different sizes or layouts.\n\n{table}\n\n"
            "Change a replicated model's dtype or memory format on all ranks or on none."
        )
    dense = {number for theirs in held for number in theirs.dense}
    return sorted(dense), sorted({number for theirs in held for number in theirs.sparse} - dense)


def _dense(parameter: Tensor, gradient: Tensor | None) -> Tensor:
    if gradient is None:
        return torch.zeros_like(parameter)
    return gradient.to_dense() if gradient.is_sparse else gradient


def _stand_in(parameter: Tensor) -> Tensor:
    """Return something with the layout that the parameter's widened gradient has."""
    return (
        torch.empty_like(parameter, dtype=torch.float32) if parameter.itemsize == 2 else parameter
    )


def _on_host(gradients: Gradients) -> Gradients:
    return {number: gradient.cpu() for number, gradient in gradients.items()}


def _scaled(parameter: Tensor, total: Tensor, scale: float) -> Tensor:
    if total.is_sparse:
        return (total * scale).to(parameter.device, parameter.dtype)
    # Adding zero turns -0.0 into 0.0. Which of them a sum gives depends on who added zeros.
    total = total.mul_(scale).add_(0.0)
    if total.dtype == parameter.dtype and total.stride() == parameter.stride():
        return total
    return torch.empty_like(parameter).copy_(total)
