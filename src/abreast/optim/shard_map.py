"""The shard map: how an optimizer's parameters are divided among the ranks."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import chain, pairwise
from typing import Any

from torch import Tensor

from abreast.comm.fingerprint import Call
from abreast.comm.scope import Scope
from abreast.errors import ConfigError, call_site
from abreast.model.parameters import Parameters
from abreast.optim.division import Size, divide
from abreast.optim.kinds import By
from abreast.optim.share import Share, memory_order
from abreast.optim.state import State, can_be_cut, join, part_of


class ShardMap:
    """A parameter is divided when it first has a gradient or a state, so frozen ones do not count.

    Until then, any state that it has is whole on every rank.
    """

    def __init__(self, scope: Scope, replicated: Parameters, by: By) -> None:
        self._scope, self._replicated, self._by = scope, replicated, by
        self._shares: dict[int, Share] = {}

    def get(self, parameter: Tensor) -> Share | None:
        return self._shares.get(id(parameter))

    def admit(
        self, groups: list[list[Tensor]], states: dict[Any, State], call: Call
    ) -> list[list[Share]]:
        """Return the shares of parameters that have a gradient, with views that are up to date."""
        due = {id(parameter): parameter for parameter in chain(*groups)}
        if not all(map(self._is_ready, due.values())):
            self._make_ready(due, states, call)
        return [[self._shares[id(parameter)] for parameter in group] for group in groups]

    def adopt(self, parameters: Mapping[Any, Tensor], states: dict[Any, State]) -> None:
        """Divide those that have a state under their key, and leave this rank's part of it."""
        present = {key: parameter for key, parameter in parameters.items() if states.get(key)}
        for is_trained in (True, False):  # Each by themselves, to even out the work as well.
            self._divide(
                {k: p for k, p in present.items() if p.requires_grad == is_trained}, states
            )

    def _is_ready(self, parameter: Tensor) -> bool:
        share = self.get(parameter)
        if share is None or share.address != parameter.data_ptr():
            return False
        return not (share.is_cut and _is_sparse(parameter))

    def _make_ready(self, due: dict[int, Tensor], states: dict[Any, State], call: Call) -> None:
        """One that can no longer be cut as it is gets divided again, which is a collective."""
        self._refuse_the_unfit(list(due.values()))
        shares = (self._shares[key] for key in due if key in self._shares)
        unfit = [s for s in shares if not s.fits() or (s.is_cut and _is_sparse(s.parameter))]
        if unfit:
            call = call._replace(facts=(*call.facts, *(share.fact for share in unfit)))
            for share, whole in zip(unfit, join(self._scope, call, unfit, states), strict=True):
                del self._shares[id(share.parameter)]
                states[share.parameter] = whole
        self._divide({p: p for key, p in due.items() if key not in self._shares}, states)
        for key in due:
            self._shares[key].bind()

    def _divide(self, parameters: Mapping[Any, Tensor], states: dict[Any, State]) -> None:
        loads = [0] * self._scope.size
        for share in self._shares.values():
            for rank, start, stop in share.cuts:
                loads[rank] += (stop - start) * share.parameter.itemsize
        sizes = [
            Size(p.numel(), p.itemsize, self._may_cut(p, states.get(key, {})))
            for key, p in parameters.items()
        ]
        numbers = {id(parameter): number for number, parameter in self._replicated.alive().items()}
        for (key, parameter), cuts in zip(parameters.items(), divide(sizes, loads), strict=True):
            number = numbers.get(id(parameter))
            name = (
                "a parameter" if number is None else f"{self._replicated.names[number]} (#{number})"
            )
            share = Share(parameter, name, cuts, self._scope.rank)
            self._shares[id(parameter)] = share
            if part := part_of(states.pop(key, {}), share):
                states[key] = part

    def _may_cut(self, parameter: Tensor, state: State) -> bool:
        is_dense = memory_order(parameter) is not None and not _is_sparse(parameter)
        return self._by == "element" and is_dense and can_be_cut(state, parameter)

    def _refuse_the_unfit(self, parameters: list[Tensor]) -> None:
        def refuse(problem: str) -> ConfigError:
            return ConfigError(f"optimizer.step() at {call_site()} is sharded, {problem}")

        for parameter in parameters:
            if parameter not in self._replicated:
                raise refuse(
                    "so all ranks must hold the same weights, but a parameter of shape "
                    f"{tuple(parameter.shape)} is not replicated. Pass its model to "
                    "`world.replicate`, or give it to an optimizer of its own."
                )
        blocks = [p for p in parameters if p.numel() and memory_order(p) is not None]
        for one, other in pairwise(sorted(blocks, key=lambda p: (str(p.device), p.data_ptr()))):
            if one.device == other.device and other.data_ptr() < one.data_ptr() + one.nbytes:
                raise refuse(
                    f"but two parameters, of shapes {tuple(one.shape)} and {tuple(other.shape)}, "
                    "share their memory, so one's update would overwrite the other's. To tie "
                    "weights, use one parameter twice: `head.weight = embedding.weight`."
                )


def _is_sparse(parameter: Tensor) -> bool:
    return parameter.grad is not None and parameter.grad.is_sparse
