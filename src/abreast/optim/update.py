"""What a step does while the same parameters have gradients: worked out once, since it is hot."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain
from typing import Any

from torch import Tensor
from torch.autograd.graph import increment_version

from abreast.comm.fingerprint import Call
from abreast.comm.scope import Scope
from abreast.optim.share import Share


def situation(groups: Sequence[dict[str, Any]]) -> list[list[tuple[int, int]]]:
    """Return which parameters of each group have a gradient, and where their weights lie."""
    return [[(id(p), p.data_ptr()) for p in g["params"] if p.grad is not None] for g in groups]


class Update:
    def __init__(self, scope: Scope, groups: list[list[Share]], call: Call) -> None:
        self._scope = scope
        self.own = [[share for share in shares if share.own is not None] for shares in groups]
        """For each group, the parameters of which this rank updates a part."""
        shares = list(chain(*groups))
        self._call = call._replace(facts=(*call.facts, *(share.fact for share in shares)))
        self._parameters = [share.parameter for share in shares]
        self._cut = [share.parameter for share in shares if share.is_cut]
        self._with_gaps = [share for share in shares if share.has_gaps]
        self._rows: list[list[Tensor]] = [[] for _ in range(scope.size)]
        for rank, row in chain(*(share.rows for share in shares)):
            self._rows[rank].append(row)

    def cuts_a_sparse_gradient(self) -> bool:
        return any(p.grad is not None and p.grad.is_sparse for p in self._cut)

    def all_gather(self, facts: tuple[tuple[str, str], ...]) -> None:
        """Give every rank the weights that the others have updated, if all agree on `facts`."""
        call, rows, copies = self._call, self._rows, []
        if facts:
            call = call._replace(facts=call.facts + facts)
        if self._with_gaps:
            rows = [list(theirs) for theirs in rows]
            for share in self._with_gaps:
                weights = share.parameter.detach()
                copies.append((weights, copy := weights.contiguous()))
                rows[share.cuts[0].rank].append(copy)
        self._scope.world.all_gather(call, rows)
        for weights, copy in copies:
            weights.copy_(copy)
        # Autograd must notice on every rank that a graph from before the step is stale.
        increment_version(self._parameters)
