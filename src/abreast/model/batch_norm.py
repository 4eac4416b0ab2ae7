"""Give BatchNorm layers the statistics, and the running statistics, of one process.

Hooks put a `TorchFunctionMode` around each layer's forward, which catches its call of
`F.batch_norm`. That covers subclasses with a forward of their own, and changes no class.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property, partial
from operator import attrgetter
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from abreast.comm.gathered import Gathered
from abreast.comm.scope import Scope
from abreast.errors import call_site
from abreast.model import compiled_norm, fused, normalise, running
from abreast.model.hooks import Hook
from abreast.pieces import Loop
from abreast.runtime.torch_private import BatchNorm
from abreast.runtime.uncompiled import uncompiled

STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


class Statistics(NamedTuple):
    """What one rank has for the others' running statistics."""

    observed: tuple[running.Wave, ...]
    """The layers that its micro-batches went through, in order."""
    offered: tuple[int, ...]
    """The layers whose running statistics it has, and other ranks lack or have others of."""


class _Interception(TorchFunctionMode):
    def __init__(self, handle: Callable[[normalise.Arguments], Tensor]) -> None:
        super().__init__()
        self._handle = uncompiled(handle)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not F.batch_norm:
            return func(*args, **(kwargs or {}))
        return self._handle(normalise.Arguments(*args, **(kwargs or {})))


@dataclass
class _Layer:
    number: int
    name: str
    is_synchronised: bool

    @cached_property
    def label(self) -> str:
        return f"{self.name} (#{self.number})".lstrip()


class _InCopies(Hook):
    """A deep copy of a layer is plain, so it must not run where the ranks have different rows."""

    def __init__(self, norms: BatchNorms, momentum: float | None) -> None:
        super().__init__(partial(norms.refuse_copy, momentum), self)

    def __call__(self, module: nn.Module, *_: Any) -> None:
        if module.training:
            super().__call__(module)


class BatchNorms:
    def __init__(self, scope: Scope, bitwise: bool) -> None:
        self._scope, self._bitwise = scope, bitwise
        self._layers: weakref.WeakKeyDictionary[Any, _Layer] = weakref.WeakKeyDictionary()
        self._modules: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._added = 0
        self._visited: dict[int, _Layer] = {}
        """Those that have run on this rank since the ranks last compared."""
        self._observations = running.Observations(scope, self._modules, bitwise)
        self._active: list[Any] = []
        self._interception: AbstractContextManager[Any] = _Interception(self._batch_norm)

    def add(self, model: nn.Module, synchronised: bool) -> None:
        for name, module in model.named_modules():
            if isinstance(module, BatchNorm):
                if module not in self._layers:
                    self._layers[module] = _Layer(self._added, name, synchronised)
                    self._modules[self._added] = module
                    self._added += 1
                    module.register_forward_pre_hook(
                        Hook(self._enter, _InCopies(self, module.momentum))
                    )
                    module.register_forward_hook(Hook(self._leave), always_call=True)
                self._layers[module].is_synchronised = synchronised

    def statistics(self) -> Iterator[tuple[int, str, Tensor]]:
        """Yield the running means that are equal on all ranks, if all is well."""
        for module, layer in list(self._layers.items()):
            if layer.is_synchronised and module.running_mean is not None:
                yield layer.number, f"{layer.name}.running_mean".lstrip("."), module.running_mean

    def is_running(self) -> bool:
        """Say whether the forward pass of a replicated layer is under way."""
        return bool(self._active)

    def unsynchronised(self) -> str:
        return (
            f"the BatchNorm at {call_site()} is in training mode and is not synchronised, so its "
            "statistics would be those of one rank's samples. Replicate every model that runs in "
            "training mode, copies too, and call its layers as `layer(x)`, not `layer.forward(x)`:"
            "\n\n    teacher = world.replicate(copy.deepcopy(model))\n\n"
            "If that is meant, pass `sync_batch_norm=False` there. If its statistics should stay "
            "as they are, call `teacher.eval()`. For rank 0 alone, there is `world.on_main`."
        )

    def refuse_copy(self, momentum: float | None, module: Any) -> None:
        scope = self._scope
        if scope.size == 1 or scope.taking_turns or module in self._layers:
            return
        # `update_bn` and its like take the momentum away, to compute the statistics anew.
        is_recomputed = module.momentum is None and momentum is not None
        is_split = scope.loop is not None and (scope.group.size > 1 or module.track_running_stats)
        if is_split or is_recomputed:
            raise scope.refuse(self.unsynchronised())

    def _enter(self, module: Any) -> None:
        scope, layer = self._scope, self._layers.get(module)
        uses_batch = module.training or (module.running_mean is None and scope.loop is not None)
        is_local = scope.loop is None and (self._scope.size == 1 or scope.taking_turns)
        if layer is None or not uses_batch or is_local:
            return
        if module.running_mean is not None:
            if scope.loop is not None or not layer.is_synchronised:
                self._visited[layer.number] = layer
            if scope.loop is not None and scope.loop.micro_batch_size:
                self._observations.expect(layer.number)
        if not self._active:
            self._interception.__enter__()
        self._active.append(module)

    def _leave(self, module: Any) -> None:
        if self._active and self._active[-1] is module:
            self._active.pop()
            if not self._active:
                self._interception.__exit__(None, None, None)

    def _batch_norm(self, given: normalise.Arguments) -> Tensor:
        module, loop, piece = self._active[-1], self._scope.loop, self._scope.piece
        layer = self._layers[module]
        if given.training and layer.is_synchronised and self._scope.group.size > 1:
            return self._synchronised(given)(self._scope, layer.label, given)
        is_own = given.running_mean is not None and given.running_mean is module.running_mean
        if given.training and is_own and loop is not None and loop.micro_batch_size:
            assert piece is not None
            output, *observed = normalise.and_record(given)
            momentum = None if module.momentum is None else given.momentum
            self._observations.add(piece.number, layer.number, momentum, *observed)
            return output
        return F.batch_norm(*given)

    def _synchronised(self, given: normalise.Arguments) -> Callable[..., Tensor]:
        # The compiled kernels round otherwise than torch's, and not every installation has them.
        if not self._bitwise and compiled_norm.can_take(self._scope, given):
            return compiled_norm.across_ranks
        if fused.can_take(self._scope, given.input):
            return fused.across_ranks
        return normalise.across_ranks

    def report(self, loop: Loop | None) -> Statistics | None:
        waves, scope = self._observations.waves(), self._scope
        observed = {number for numbers, *_ in waves for number in numbers}
        is_leader = loop is not None and loop.leader == scope.rank
        some_missed = loop and loop.pieces and len(loop.pieces[-1].ranks) < scope.size
        visited, self._visited = self._visited, {}
        offered = [
            number
            for number, layer in visited.items()
            if number not in observed and (not layer.is_synchronised or (is_leader and some_missed))
        ]
        if not waves:
            self._observations.forget()
        return Statistics(waves, tuple(offered)) if waves or offered else None

    def settle(self, statistics: Gathered[Statistics]) -> None:
        """Bring the running statistics together. This is a collective."""
        self._observations.replay(statistics.select(attrgetter("observed")))
        if offers := statistics.select(attrgetter("offered")):
            running.average(self._scope, self._modules, offers)

    def forget(self) -> None:
        self._visited = {}
        self._observations.forget()
