"""Make an optimizer step only this rank's share of the weights, through its hooks.

A hook may replace the arguments of `step`, and `self` is among them. So the step runs on a
*stand-in*, a shallow copy whose groups hold only this rank's weights, and then the ranks exchange
what they have updated. The optimizer's own groups are never touched, whatever the step raises.
"""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from numbers import Real
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from abreast.comm.fingerprint import Call
from abreast.comm.scope import Scope
from abreast.errors import ConfigError, call_site
from abreast.model.parameters import Parameters, parameters_of
from abreast.model.replicate import is_distributed_tensor
from abreast.optim.kinds import NAME, By, choose_grain, known_grain
from abreast.optim.shard_map import ShardMap
from abreast.optim.state import Parts, Slice, join
from abreast.optim.update import Update, situation
from abreast.runtime.uncompiled import uncompiled

_STEP, _SAVE, _LOAD = (f"optimizer.{name}()" for name in ("step", "state_dict", "load_state_dict"))
_COMPARE_SETTINGS_EVERY = 50
_ALIKE = """\
Each rank updates a share of the weights for all. So every rank must build, load and adjust its
optimizer alike, and set or clear the same gradients."""

_Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Sharding:
    """What a World's sharded optimizers have in common."""

    def __init__(self, scope: Scope, parameters: Parameters) -> None:
        self.scope, self.parameters = scope, parameters
        self._sharded: weakref.WeakSet[Optimizer] = weakref.WeakSet()

    def add(self, optimizer: Any, by: By | None) -> None:
        self.scope.enter(NAME)
        if isinstance(optimizer, Optimizer) and all(
            map(is_distributed_tensor, parameters_of(optimizer))
        ):
            return  # Its state is divided as the model is.
        by = choose_grain(optimizer, by)
        sizes = [sum(p.numel() for p in group["params"]) for group in optimizer.param_groups]
        facts = ("optimizer", f"{type(optimizer).__name__} by {by}"), ("weights", str(sizes))
        self.scope.world.barrier(Call(NAME, facts, _ALIKE))
        if optimizer not in self._sharded and not self.scope.alone:
            self._sharded.add(optimizer)
            _Hooks(self, optimizer, by)


def state_in_slices(optimizer: Any) -> dict[str, Any] | None:
    """Return a sharded optimizer's `state_dict` with a `Slice` for each tensor that is divided."""
    hooks = _hooks_alone_on(optimizer)
    return None if hooks is None else hooks.state_in_slices(optimizer)


def slices_to_load(optimizer: Any, saved: Mapping[str, Any]) -> dict[int, Slice] | None:
    """Return what a sharded optimizer would keep here of each parameter's saved state."""
    hooks = _hooks_alone_on(optimizer)
    return None if hooks is None else hooks.slices_to_load(optimizer, saved)


def _hooks_alone_on(optimizer: Any) -> _Hooks | None:
    """Code of the user's that saves or loads the state must find it whole."""
    if not isinstance(state := getattr(optimizer, "state", None), Parts):
        return None
    kind, hooks = type(optimizer), state.hooks
    names = "state_dict", "load_state_dict"
    is_plain = all(getattr(kind, name, None) is getattr(Optimizer, name) for name in names)
    return hooks if is_plain and hooks.are_alone() else None


class _Hooks:
    """The optimizer keeps them alive. They keep no reference to it, so it is freed as usual."""

    def __init__(self, sharding: Sharding, optimizer: Optimizer, by: By) -> None:
        self._sharding, self._scope, self._by = sharding, sharding.scope, by
        self._is_known = known_grain(optimizer) is not None
        self._shard_map = ShardMap(self._scope, sharding.parameters, by)
        self._loading = self._shard_map
        self._steps = self._loads = 0
        self._update: Update | None = None
        self._situation: object = None
        """The one for which the update was worked out."""
        self._pieces: list[tuple[Tensor, Tensor]] = []
        """In the step under way, each view of weights with the parameter that it stands for."""
        self._stand_in = object.__new__(type(optimizer))
        """Empty between steps, and always the same object, or a compiled step compiles anew."""

        optimizer.state = Parts(optimizer.state, self)
        self._shard_map.adopt({p: p for p in parameters_of(optimizer)}, optimizer.state)
        optimizer.register_step_pre_hook(self._before_step)
        # The user's hooks must find all weights updated, also those that were there before.
        handle: Any = optimizer.register_step_post_hook(self._after_step)
        handle.hooks_dict_ref().move_to_end(handle.id, last=False)
        self._in_slices = False
        self._handles: list[Any] = [
            optimizer.register_state_dict_post_hook(self._make_whole, prepend=True),
            optimizer.register_load_state_dict_pre_hook(self._before_load),
        ]
        optimizer.register_load_state_dict_post_hook(self._after_load, prepend=True)

    # A step

    @uncompiled
    def _before_step(
        self, optimizer: Optimizer, arguments: tuple[Any, ...], keywords: dict[str, Any]
    ) -> _Arguments | None:
        if optimizer is self._stand_in:  # A subclass calls `super().step()`.
            return None
        self._enter(_STEP)
        stand_in = self._stand_in
        stand_in.__dict__ = vars(optimizer).copy()
        rest, keywords = list(arguments[1:]), dict(keywords)
        by_position = bool(rest) and (rest[0] is None or callable(rest[0]))
        closure = rest[0] if by_position else keywords.get("closure")

        def prepare() -> Any:
            loss = None if closure is None else closure()
            self._narrow(stand_in, optimizer)
            return loss

        # torch's optimizers call their closure first. That is after all hooks, which may still
        # change gradients or settings. Others may never call it.
        replacement: Callable[[], Any] | None = prepare
        if not self._is_known:
            with torch.enable_grad():
                loss = prepare()
            replacement = closure and (lambda: loss)
        if by_position:
            rest[0] = replacement
        elif replacement is not None:
            keywords["closure"] = replacement
        return (stand_in, *rest), keywords

    @uncompiled
    def _narrow(self, stand_in: Optimizer, optimizer: Optimizer) -> None:
        """Give `stand_in` this rank's part of each parameter that has a gradient, and its state."""
        groups = optimizer.param_groups
        now = situation(groups)
        if self._update is None or now != self._situation or self._update.cuts_a_sparse_gradient():
            due = [[p for p in group["params"] if p.grad is not None] for group in groups]
            call = self._call(_STEP)
            self._update = Update(
                self._scope, self._shard_map.admit(due, optimizer.state, call), call
            )
            self._situation = now

        state = defaultdict(dict, optimizer.state)
        vars(stand_in).update(vars(optimizer), state=state, param_groups=[])
        self._pieces = []
        for group, shares in zip(groups, self._update.own, strict=True):
            own, copy = [], self._may_write_to_gradients(optimizer, group)
            for share in shares:
                weights = parameter = share.parameter
                if share.is_cut or copy:
                    assert parameter.grad is not None
                    weights = share.piece(parameter.grad, copy=copy)
                    self._pieces.append((weights, parameter))
                    if parameter in state:
                        state[weights] = state.pop(parameter)
                own.append(weights)
            stand_in.param_groups.append({**group, "params": own})

    @uncompiled
    def _after_step(self, optimizer: Optimizer, arguments: tuple[Any, ...], keywords: Any) -> None:
        stand_in = self._stand_in
        if optimizer is stand_in:
            return
        for piece, parameter in self._pieces:
            piece.grad = None
            if piece in stand_in.state:
                stand_in.state[parameter] = stand_in.state.pop(piece)
        optimizer.state.clear()
        optimizer.state.update(stand_in.state)
        if not self._is_known:
            _keep_changes(stand_in, optimizer)
        vars(stand_in).clear()
        settings = () if self._steps % _COMPARE_SETTINGS_EVERY else tuple(_settings(optimizer))
        self._steps += 1
        assert self._update is not None
        self._update.all_gather(settings)

    def _may_write_to_gradients(self, optimizer: Optimizer, group: dict[str, Any]) -> bool:
        """Some kernels work in `.grad`, which must stay equal on all ranks. They get a copy."""
        if not self._is_known:
            return self._by == "element"
        is_unscaling = getattr(optimizer, "grad_scale", None) is not None
        return is_unscaling or (self._by == "element" and bool(group.get("nesterov")))

    # Its state

    def are_alone(self) -> bool:
        return all(len(handle.hooks_dict_ref()) == 1 for handle in self._handles)

    def state_in_slices(self, optimizer: Optimizer) -> dict[str, Any]:
        self._in_slices = self._scope.size > 1
        try:
            return optimizer.state_dict()
        finally:
            self._in_slices = False

    def slices_to_load(self, optimizer: Optimizer, saved: Mapping[str, Any]) -> dict[int, Slice]:
        trial = ShardMap(self._scope, self._sharding.parameters, self._by)
        trial.adopt(parameters := numbered(optimizer, saved), dict(saved["state"]))
        shares = {n: share for n, p in parameters.items() if (share := trial.get(p))}
        return {n: Slice.of(share, share.parameter.dtype) for n, share in shares.items()}

    def _make_whole(self, optimizer: Optimizer, saved: dict[str, Any]) -> None:
        self._enter(_SAVE)
        parameters = numbered(optimizer, saved)
        divided = {n: share for n, p in parameters.items() if (share := self._shard_map.get(p))}
        shares = list(divided.values())
        is_wanted = self._scope.rank == 0 or self._in_slices or not self._scope.saving
        states = {key: state for key, state in saved["state"].items() if key not in divided}
        call = self._call(_SAVE, *(share.fact for share in shares))
        wholes = join(self._scope, call, shares, optimizer.state, in_slices=self._in_slices)
        for number, whole in zip(divided, wholes, strict=True):
            if whole and is_wanted:  # On the host, since the device may have no room for it.
                states[number] = {key: _on_host(value) for key, value in whole.items()}
        saved["state"] = {n: states[n] for n in parameters if n in states} | states

    def _before_load(self, optimizer: Optimizer, saved: dict[str, Any]) -> None:
        """Leave only this rank's part in `saved`, before torch copies it to the device."""
        self._refuse_alone(_LOAD)
        self._loading = ShardMap(self._scope, self._sharding.parameters, self._by)
        saved["state"] = dict(saved["state"])
        self._loading.adopt(numbered(optimizer, saved), saved["state"])

    def _after_load(self, optimizer: Optimizer) -> None:
        self._shard_map, self._update = self._loading, None
        self._loads += 1
        optimizer.state = Parts(optimizer.state, self)

    # Mistakes

    def _call(self, name: str, *facts: tuple[str, str]) -> Call:
        return Call(name, (("calls of load_state_dict", str(self._loads)), *facts), _ALIKE)

    def _enter(self, name: str) -> None:
        self._refuse_alone(name)
        self._scope.enter(name)

    def _refuse_alone(self, name: str) -> None:
        if self._scope.alone:
            raise ConfigError(
                f"{name} at {call_site()} is inside world.on_main or world.map, but this optimizer "
                "is sharded, so it takes all ranks. Call it on every rank, outside:\n\n"
                "    state = optimizer.state_dict()\n"
                '    world.on_main(torch.save, state, "optimizer.pt")'
            )


def numbered(optimizer: Optimizer, saved: Mapping[str, Any]) -> dict[int, Tensor]:
    """Return the parameters under the numbers that a state dict has for them."""
    numbers = (number for group in saved["param_groups"] for number in group["params"])
    return dict(zip(numbers, parameters_of(optimizer), strict=False))  # torch refuses a misfit.


def _on_host(value: Any) -> Any:
    return value.cpu() if isinstance(value, Tensor) else value


def _keep_changes(stand_in: Optimizer, optimizer: Optimizer) -> None:
    """Take over what a step has noted in attributes or groups, such as a count of steps."""
    for theirs, group in zip(stand_in.param_groups, optimizer.param_groups, strict=True):
        group.update(theirs, params=group["params"])
    vars(optimizer).update(
        vars(stand_in), state=optimizer.state, param_groups=optimizer.param_groups
    )


def _settings(optimizer: Optimizer) -> Iterable[tuple[str, str]]:
    """Ranks with different rates cannot drift apart here, so nothing else would show it."""
    for number, group in enumerate(optimizer.param_groups):
        for key, value in sorted(group.items(), key=lambda item: str(item[0])):
            if isinstance(value, Tensor) and value.numel() == 1:
                value = value.item()
            if all(isinstance(v, Real) for v in (value if isinstance(value, tuple) else [value])):
                yield f"{key} of group {number}", str(value)
