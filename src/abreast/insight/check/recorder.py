"""Watch how a gradient comes about on this rank, so that a difference can be explained."""

from __future__ import annotations

import pickle
import weakref
import zlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.nn.parallel import DistributedDataParallel

from abreast.comm.codec import is_plain
from abreast.comm.scope import Scope
from abreast.events import Events
from abreast.insight.check.records import FLOAT32_EPSILON, Intake
from abreast.insight.check.sketch import Sketch, fold, sketch
from abreast.model.replicate import is_distributed_tensor
from abreast.nested import flatten
from abreast.pieces import Loop
from abreast.runtime import randomness
from abreast.shard.slices import divide_like

_MOST_PARTS = 32


class Recorder:
    """Its evidence covers what happened since the last step. Parameters are known by `id`."""

    def __init__(self, scope: Scope, events: Events, nudge: float, bitwise: bool) -> None:
        self._scope, self._nudge, self._bitwise = scope, nudge, bitwise
        self._models: list[nn.Module | Tensor] = []
        self._met: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._has_replicas = False
        self.shared: set[int] = set()
        """The parameters whose gradients abreast or DDP combines."""
        self._nudged: set[int] = set()
        self._hooked: set[int] = set()
        self._epsilon = FLOAT32_EPSILON
        self._random: bytes | None = None
        self._unclaimed: Intake | None = None
        """A forward pass outside the loop. It counts only if a backward pass follows."""
        self.is_spent = True
        """Whether a step has used the evidence. It is kept for any that follow at once."""
        self._start_afresh()
        events.replicated.append(self._add)
        events.loop_began.append(lambda loop: self._wake())
        events.piece_began.append(self._piece_began)
        events.sharded_gradient.append(lambda p, gradient: self._on_gradient(id(p), gradient))
        events.loop_done.append(self._loop_done)
        register_module_forward_pre_hook(self._before_forward)

    @property
    def intake(self) -> Intake:
        return self._intake._replace(epsilon=self._epsilon)

    def parameters(self) -> dict[str, Tensor]:
        return self._named(lambda model: model.named_parameters())

    def buffers(self) -> dict[str, Tensor]:
        named = self._named(lambda model: model.named_buffers())
        return {name: buffer for name, buffer in named.items() if not buffer.requires_grad}

    def _named(self, members: Callable[[nn.Module], Any]) -> dict[str, Tensor]:
        found: dict[int, tuple[str, Tensor]] = {}
        for number, model in enumerate(self._models, 1):
            pairs = members(model) if isinstance(model, nn.Module) else [("parameter", model)]
            for name, tensor in pairs:
                label = name if number == 1 else f"{name} (model {number})"
                found.setdefault(id(tensor), (label, tensor))
        return dict(found.values())

    def _add(self, model: Any) -> None:
        if not self._scope.alone:
            self._models.append(model)
            self._has_replicas = True
            self.shared.update(map(id, self.parameters().values()))

    def _adopt(self, module: nn.Module) -> None:
        """In a script that replicates nothing, the models are the outermost modules that run."""
        self._met.update(module.modules())
        parameters = list(module.parameters())
        if isinstance(module, DistributedDataParallel):
            self.shared.update(map(id, parameters))
            module = module.module
        is_ready = not any(is_distributed_tensor(p) or nn.parameter.is_lazy(p) for p in parameters)
        if is_ready and any(parameter.requires_grad for parameter in parameters):
            self._models.append(module)
            self._wake()

    def _start_afresh(self) -> None:
        self._intake = Intake()
        self.parts: list[dict[int, Tensor]] = [{}]
        """The folded gradient of each of this rank's pieces, before any exchange."""
        self.looped: dict[int, Sketch] = {}
        """The gradient as the last loop left it. Clipping could hide a wrong scale later."""

    def _wake(self) -> None:
        if self._scope.alone:
            return
        if self.is_spent:
            self.is_spent = False
            self._start_afresh()
        for parameter in filter(torch.is_floating_point, self.parameters().values()):
            key = id(parameter)
            if self._nudge and key not in self._nudged:
                self._nudged.add(key)
                _nudge(parameter, self._nudge, seed=hash((len(self._nudged), abs(self._nudge))))
            if parameter.requires_grad and key not in self._hooked:
                self._hooked.add(key)
                parameter.register_hook(partial(self._on_gradient, key))
                self._epsilon = max(self._epsilon, torch.finfo(parameter.dtype).eps)

    def _before_forward(self, module: nn.Module, arguments: tuple[Any, ...]) -> None:
        scope, kind = self._scope, self._scope.device.type
        if scope.alone or not torch.is_grad_enabled() or torch.compiler.is_exporting():
            return
        if not self._has_replicas and module not in self._met:
            self._adopt(module)
        if torch.is_autocast_enabled(kind):
            self._epsilon = max(self._epsilon, torch.finfo(torch.get_autocast_dtype(kind)).eps)
        if scope.loop is None and any(module is model for model in self._models):
            self._wake()
            self._begin_part(watch_draws=True)
            rows = next((len(tensor) for tensor in _tensors(arguments) if tensor.ndim), 0)
            self._unclaimed = self._unclaimed or Intake(rows, 0, _content(arguments))

    def _piece_began(self, loop: Loop) -> None:
        self._unclaimed = None
        self._begin_part(watch_draws=loop.micro_batch_size is None)

    def _begin_part(self, watch_draws: bool) -> None:
        if self.parts[-1] and len(self.parts) < _MOST_PARTS:
            self.parts.append({})
        self._random = self._random_state() if watch_draws else None

    def _on_gradient(self, key: int, gradient: Tensor | None) -> None:
        if gradient is None or self._scope.alone:
            return
        if self._random is not None and self._random != self._random_state():
            self._intake = self._intake._replace(draws=True)
        if self._unclaimed is not None:
            self._take_in(self._unclaimed)
        self._random = self._unclaimed = None
        self.parts[-1][key] = fold(gradient) + self.parts[-1].get(key, 0)

    def _loop_done(self, loop: Loop, has_gradient: bool) -> None:
        self._random = None
        if self._scope.alone:
            return
        # A loop that only evaluates may have any batch size.
        for piece in loop.pieces if has_gradient else ():
            digests = (zlib.crc32(repr(index).encode()) for index in piece.indices or ())
            source = "loader" if loop.dealt else "batches"
            self._take_in(Intake(piece.size, sum(digests), _content(piece.data), source))
        self.looped = {
            id(parameter): sketch(parameter.grad, exact=self._bitwise)
            for parameter in self.parameters().values()
            if parameter.grad is not None
        }

    def _take_in(self, more: Intake) -> None:
        so_far = self._intake
        self._intake = so_far._replace(
            samples=so_far.samples + more.samples,
            indices=so_far.indices + more.indices,
            content=so_far.content + more.content,
            source=so_far.source if more.source == "outside" else more.source,
        )

    def _random_state(self) -> bytes:
        state = randomness.export_state(self._scope.device)
        return pickle.dumps([s.tolist() if isinstance(s, Tensor) else s for s in state.values()])


def _tensors(value: Any) -> list[Tensor]:
    return [leaf for leaf in flatten(value)[0] if isinstance(leaf, Tensor) and is_plain(leaf)]


def _content(value: Any) -> float:
    rows = (tensor.detach().cpu() for tensor in _tensors(value) if not tensor.is_complex())
    return sum(float(row.double().nan_to_num(0.0, 0.0, 0.0).square().sum()) for row in rows)


def _nudge(parameter: Tensor, share: float, seed: int) -> None:
    generator = torch.Generator().manual_seed(seed)
    coins = torch.randint(2, parameter.shape, generator=generator, dtype=torch.int8, device="cpu")
    signs = (2 * coins - 1).to(parameter.device, parameter.dtype)
    signs = divide_like(parameter, signs) if is_distributed_tensor(parameter) else signs
    parameter.data.addcmul_(parameter.data, signs, value=share)
