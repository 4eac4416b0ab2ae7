"""The things that one checkpointer saves, for as long as the script has a use for them."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Iterable, Mapping
from itertools import islice
from typing import Any

from torch import Tensor
from torch.nn import Module, ModuleDict, ModuleList
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from abreast.checkpoint import entries
from abreast.checkpoint.filling import is_learned
from abreast.data.loader import Loader
from abreast.model.parameters import parameters_of

_DEEPEST, _WIDEST = 3, 1000


def reach(things: Iterable[Any]) -> list[Any]:
    """Return the things, their modules' parameters, and what dicts and wrappers among them hold."""
    found: dict[int, Any] = {}
    level = list(things)
    for _ in range(_DEEPEST + 1):
        fresh = {id(thing): thing for thing in level if id(thing) not in found}
        found |= fresh
        level = [inner for thing in fresh.values() for inner in islice(_inside(thing), _WIDEST)]
    modules = [thing for thing in found.values() if isinstance(thing, Module)]
    return list((found | {id(p): p for module in modules for p in module.parameters()}).values())


def _parameters_among(found: list[Any]) -> list[Tensor]:
    stepped = (p for thing in found if isinstance(thing, Optimizer) for p in parameters_of(thing))
    return list({id(p): p for p in (*filter(is_learned, found), *stepped)}.values())


def _inside(thing: Any) -> Iterable[Any]:
    if isinstance(thing, (Tensor, Module, Loader, LRScheduler)):
        return ()
    if isinstance(thing, Optimizer):  # One such as Lookahead wraps another.
        return (inner for inner in vars(thing).values() if isinstance(inner, Optimizer))
    if isinstance(thing, Mapping):
        return thing.values()
    return thing if isinstance(thing, (list, tuple)) else getattr(thing, "__dict__", {}).values()


class State:
    """Follows the user's mapping. `on_gone` is called when it has let go of everything.

    A script need not keep its checkpointer, so dropping that ends nothing. But from then on the
    state must not keep the script's models alive: see `loosen`. Ranks collect garbage at different
    moments, so only `things` tells of a loss, and all else stays the same on every rank.
    """

    def __init__(self, mapping: Mapping[str, Any], on_gone: Callable[[], None]) -> None:
        self._mapping: Mapping[str, Any] | None = mapping
        self._on_gone, self._is_loose = on_gone, False
        self._strong: dict[str, Any] = {}
        self._weak: dict[str, weakref.ref[Any]] = {}
        self.has_loader = self.has_optimizer = self.has_parameters = False
        self._take(entries.check_state(mapping))

    def things(self) -> dict[str, Any] | None:
        """Return them by name, or None if the script has dropped them."""
        found = {**self._strong, **{name: held() for name, held in self._weak.items()}}
        if any(found.get(name) is None for name in self.names):
            return None
        return {name: found[name] for name in self.names}

    def loaders(self) -> list[Loader]:
        return [loader for held in self._loaders.values() if (loader := held()) is not None]

    def name_of(self, loader: Loader) -> str | None:
        return next((name for name, held in self._loaders.items() if held() is loader), None)

    def parameters(self) -> list[Tensor]:
        """Return the present ones: a model may have gained some since it came into the state."""
        return _parameters_among(reach((self.things() or {}).values()))

    def has(self, optimizer: Optimizer) -> bool:
        return optimizer in self._optimizers

    def is_stepped_by(self, optimizer: Optimizer) -> bool:
        if (is_known := self._steppers.get(optimizer)) is None:
            shares = any(id(p) in self._parameters for p in parameters_of(optimizer))
            is_known = self._steppers[optimizer] = shares or self.has(optimizer)
        return is_known

    def shares_parameters(self, other: State) -> bool:
        return any(id(p) in self._parameters for p in other.parameters())

    def overlaps(self, other: State) -> bool:
        return self.shares_parameters(other) or any(map(self.name_of, other.loaders()))

    def has_changed(self) -> bool:
        """Say whether the user's mapping has other entries than when it was last taken."""
        if self._is_loose:
            self.loosen()
        if (mapping := self._mapping) is None:
            return False
        held = self._strong
        return len(mapping) != len(held) or any(mapping.get(k) is not v for k, v in held.items())

    def new_names(self) -> list[str]:
        return [name for name in self._mapping or () if name not in self.names]

    def follow(self) -> None:
        self._take(entries.check_state(self._mapping))

    def detach(self, mapping: Mapping[str, Any]) -> None:
        """Keep the present things, if this mapping was filled anew for another checkpointer."""
        if self._mapping is mapping and self.has_changed():
            self._mapping = None
        if self._is_loose:
            self.loosen()

    def loosen(self) -> None:
        """Live only as long as the script keeps the optimizers and loaders, or else the models.

        The other things are held, since they may have been made just for the state.
        """
        self._is_loose = True
        # A dict takes no weak reference. These two are the attribute and the argument.
        if self._weak or (self._mapping is not None and sys.getrefcount(self._mapping) > 2):
            return
        self._mapping = None
        kinds = (Loader, Optimizer, LRScheduler) if self.has_optimizer else (Loader, Module)
        self._weak = {
            name: weakref.ref(thing, self._let_go)
            for name, thing in self._strong.items()
            if isinstance(thing, kinds) and not isinstance(thing, (ModuleList, ModuleDict))
        }
        self._strong = {k: thing for k, thing in self._strong.items() if k not in self._weak}

    def _let_go(self, reference: object) -> None:
        self._strong = {}
        self._on_gone()

    def _take(self, things: dict[str, Any]) -> None:
        self.names = tuple(things)
        self._strong, self._weak = things, {}
        self._loaders = {k: weakref.ref(v) for k, v in things.items() if isinstance(v, Loader)}
        found = reach(things.values())
        self._optimizers = weakref.WeakSet(thing for thing in found if isinstance(thing, Optimizer))
        learned = _parameters_among(found)
        self._parameters = weakref.WeakValueDictionary({id(p): p for p in learned})
        self._steppers: weakref.WeakKeyDictionary[Optimizer, bool] = weakref.WeakKeyDictionary()
        self.has_loader, self.has_optimizer = bool(self._loaders), bool(self._optimizers)
        self.has_parameters = bool(learned)
        if self.has_optimizer:
            for loader in self.loaders():
                loader.tracker.mark_training()
