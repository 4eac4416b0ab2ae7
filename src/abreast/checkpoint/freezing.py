"""Freeze an entry of a checkpointer's state in the cheapest way that is right for its kind.

Of an ordinary model or optimizer, the `state_dict` is put off until it is needed. Until then its
tensors are watched, and only what changes between optimizer steps is frozen.
"""

from __future__ import annotations

import weakref
from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.nn import Module, Parameter
from torch.optim import Optimizer

from abreast.checkpoint import entries
from abreast.checkpoint.frozen import Changed, Frozen, Thawed, Watch
from abreast.comm.codec import is_plain
from abreast.runtime.torch_private import is_persistent, own_buffers, own_parameters


class Freezer:
    def __init__(self) -> None:
        self._is_ordinary: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()
        self._watches: weakref.WeakKeyDictionary[Any, Watch] = weakref.WeakKeyDictionary()

    def freeze(self, thing: Any) -> Frozen | PutOff:
        if isinstance(thing, (Module, Optimizer)):
            kind = _Model if isinstance(thing, Module) else _Optimizer
            if (is_ordinary := self._is_ordinary.get(thing)) is None:
                is_ordinary = self._is_ordinary[thing] = kind.is_ordinary(thing)
            if is_ordinary:
                frozen = kind(thing, self._watches.get(thing))
                self._watches[thing] = frozen.watch
                return frozen
        if isinstance(thing, GradScaler):
            return _Scaler(thing)
        return freeze_state(thing)


def freeze_state(thing: Any) -> Frozen:
    state = entries.state_of(thing)
    return Frozen(dict(state) if state is thing else state)


class PutOff(ABC):
    """It has the methods of `Frozen`."""

    _is_sampled: bool

    def __init__(self, thing: Any, last: Watch | None) -> None:
        self._thing = weakref.ref(thing)
        steady, moving = self._divide(thing)
        self.watch = watch = Watch(steady, is_sampled=self._is_sampled, last=last)
        self._moving = frozen = Frozen(moving, is_lasting=True) if moving else _NOTHING
        self._copy: Frozen | None = None
        self.digest = watch.digest ^ frozen.digest
        self.is_on_host = watch.is_on_host and frozen.is_on_host
        self.large_bytes = watch.nbytes + frozen.large_bytes

    def copy_large(self) -> None:
        self._copy = Frozen(self._state(self._thing()), small=-1)
        self._copy.copy_large()

    def verify(self) -> None:
        if self._copy is None:
            if (thing := self._thing()) is None:
                raise Changed
            self.watch.verify(self._divide(thing)[0])
            self._moving.verify()

    def thaw(self) -> Thawed:
        if self._copy is not None:
            return self._copy.thaw()
        state = self._state(thing := self._thing())
        self._put_back(thing, state, self._moving.thaw().state)
        with torch.no_grad():
            return Frozen(state, small=-1).thaw()

    @abstractmethod
    def _divide(self, thing: Any) -> tuple[list[Tensor], Any]:
        """Return the tensors that only an optimizer step changes, and the rest of its state."""

    @abstractmethod
    def _state(self, thing: Any) -> Any: ...

    @abstractmethod
    def _put_back(self, thing: Any, state: Any, moving: Any) -> None: ...


class _Model(PutOff):
    _is_sampled = True

    @staticmethod
    def is_ordinary(model: Any) -> bool:
        """Say whether its state is its parameters and buffers, and nothing else."""
        if type(model).state_dict is not Module.state_dict:
            return False
        own = [*model.parameters(), *(buffer for _, buffer in _buffers(model))]
        state = model.state_dict(keep_vars=True)
        are_plain = all(type(t) in (Tensor, Parameter) and is_plain(t) for t in own)
        return are_plain and {*map(id, state.values())} == {*map(id, own)}

    def _divide(self, thing: Any) -> tuple[list[Tensor], Any]:
        modules = list(thing.modules())
        found = [p for m in modules for p in own_parameters(m).values() if p is not None]
        return found, dict(_buffers(thing, modules))

    def _state(self, thing: Any) -> Any:
        return thing.state_dict(keep_vars=True)

    def _put_back(self, thing: Any, state: Any, moving: Any) -> None:
        now = dict(_buffers(thing))
        if now.keys() != moving.keys():
            raise Changed
        then = {id(buffer): moving[key] for key, buffer in now.items()}
        state.update({name: then[id(x)] for name, x in state.items() if id(x) in then})


class _Optimizer(PutOff):
    _is_sampled = False

    @staticmethod
    def is_ordinary(optimizer: Any) -> bool:
        optimizer.state_dict()  # To learn whether a hook needs all ranks.
        return type(optimizer).state_dict is Optimizer.state_dict

    def _divide(self, thing: Any) -> tuple[list[Tensor], Any]:
        values = [x for own in thing.state.values() for x in own.values()]
        groups = [{**group, "params": len(group["params"])} for group in thing.param_groups]
        return [x for x in values if type(x) is Tensor and not x.is_sparse], groups

    def _state(self, thing: Any) -> Any:
        return thing.state_dict()

    def _put_back(self, thing: Any, state: Any, moving: Any) -> None:
        pairs = zip(moving, state["param_groups"], strict=True)
        state["param_groups"] = [{**then, "params": now["params"]} for then, now in pairs]


class _Scaler(Frozen):
    """Its `state_dict` would wait for the device."""

    def __init__(self, scaler: GradScaler) -> None:
        kinds, self._kind = (Tensor, int, float, str, type(None)), type(scaler)
        super().__init__({name: x for name, x in vars(scaler).items() if isinstance(x, kinds)})

    def thaw(self) -> Thawed:
        vars(scaler := object.__new__(self._kind)).update(super().thaw().state)
        return Thawed(scaler.state_dict(), [])


def _buffers(model: Module, modules: list[Module] | None = None) -> list[tuple[Any, Tensor]]:
    return [
        ((number, name), buffer)
        for number, module in enumerate(modules or model.modules())
        for name, buffer in own_buffers(module).items()
        if buffer is not None and is_persistent(module, name)
    ]


_NOTHING = Frozen({})
