"""The things that a checkpoint holds: take their state, see that a saved one fits, put it back."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from abreast.checkpoint.directory import check_name
from abreast.checkpoint.filling import Filler, is_learned
from abreast.data.loader import Loader
from abreast.errors import ConfigError

_EXAMPLE = '{"model": model, "optimizer": optimizer, "train": loader, "progress": {"best": 0.0}}'


def check_state(state: object) -> dict[str, Any]:
    """Return the user's `state` as a dict of our own, if all of it could be restored."""
    if not isinstance(state, Mapping):
        raise ConfigError(
            f"state must map names to things, not be a {type(state).__name__}. Write:\n\n"
            f"    world.checkpointer(directory, {_EXAMPLE})"
        )
    for name, thing in state.items():
        check_name("an entry of the state", name)
        if _has_methods(thing):
            continue
        if not isinstance(thing, MutableMapping):
            raise ConfigError(
                f"state[{name!r}] is of type {type(thing).__name__}, which cannot be restored in "
                "place. Pass an object with state_dict and load_state_dict (for data, world.loader "
                f"or world.batches), or keep the value in a dict:\n\n    {_EXAMPLE}"
            )
        if hasattr(thing, "_metadata") or set(thing) == {"state", "param_groups"}:
            raise ConfigError(
                f"state[{name!r}] is the result of `state_dict()`, so a restore would not reach "
                f"the object that it came from. Pass that object itself:\n\n    {_EXAMPLE}"
            )
    return dict(state)


def state_of(thing: Any) -> Any:
    return thing.state_dict() if _has_methods(thing) else thing


def outline_of(optimizer: Optimizer) -> list[Any]:
    """Return what its `state_dict` is made of. That of a sharded one is a costly collective."""
    groups = [{**group, "params": None} for group in optimizer.param_groups]
    return [groups, list(optimizer.state.values())]


def describe(thing: Any) -> dict[str, Any]:
    """Return what a restore must know of a thing, and its state does not say."""
    kind = type(thing)
    description: dict[str, Any] = {"class": f"{kind.__module__}.{kind.__qualname__}"}
    if isinstance(thing, Optimizer):
        description["shapes"] = [
            [None if is_lazy(parameter) else list(parameter.shape) for parameter in group["params"]]
            for group in thing.param_groups
        ]
    return description


def differences(thing: Any, saved: Any, then: Mapping[str, Any]) -> Iterator[str]:
    """Say how `saved`, described as `then`, does not fit `thing`. Nothing is changed."""
    now = describe(thing)
    # Only torch's optimizers and schedules, which load anything. A user may rename a class.
    if all(side["class"].startswith("torch.optim.") for side in (then, now)):
        old, new = (side["class"].rpartition(".")[2] for side in (then, now))
        if old != new:
            yield f"it was saved from {old}, but is {new}"
    if isinstance(thing, Loader):
        try:
            thing.check_state_dict(saved)
        except ConfigError as error:
            yield str(error).removesuffix(".")
    elif isinstance(thing, Optimizer):
        yield from _of_optimizer(now["shapes"], saved, then)
    elif isinstance(thing, Module) or not _has_methods(thing):
        if not isinstance(saved, Mapping):
            yield f"it was saved from a {then['class']}"
        elif isinstance(thing, Module):
            yield from _of_module(thing, saved)
        else:
            for key in saved:
                yield from _of_learned(key, thing.get(key), saved[key])


def in_loading_order(things: Mapping[str, Any]) -> list[str]:
    """Plain dicts come last, since they may hold tensors that belong to the other things."""
    return sorted(things, key=lambda name: not _has_methods(things[name]))


def filler_for(things: Mapping[str, Any]) -> Filler:
    modules = [thing for thing in things.values() if isinstance(thing, Module)]
    return Filler(t for module in modules for t in (*module.parameters(), *module.buffers()))


def load(thing: Any, saved: Any, filler: Filler) -> None:
    if isinstance(thing, (Module, Optimizer, Loader)):
        thing.load_state_dict(saved)
    elif _has_methods(thing):
        thing.load_state_dict(_placed_like(thing.state_dict(), saved))
    else:
        for key, value in saved.items():
            thing[key] = filler.fill(thing.get(key), value)


def _has_methods(thing: Any) -> bool:
    # A dict whose keys are attributes may answer with a KeyError.
    owner = type(thing) if isinstance(thing, Mapping) else thing
    return all(callable(getattr(owner, name, None)) for name in ("state_dict", "load_state_dict"))


def _placed_like(current: Any, saved: Any) -> Any:
    """Move saved tensors, which are on the CPU, to where the ones that they replace are."""
    if isinstance(current, Tensor) and isinstance(saved, Tensor):
        return saved.to(current.device)
    if isinstance(current, Mapping) and isinstance(saved, dict):
        for key in saved.keys() & current.keys():
            saved[key] = _placed_like(current[key], saved[key])
    elif isinstance(current, (list, tuple)) and type(saved) in (list, tuple):
        return type(saved)([*map(_placed_like, current, saved), *saved[len(current) :]])
    return saved


def _of_module(module: Module, saved: Mapping[str, Any]) -> Iterator[str]:
    current = module.state_dict()
    # Quantization's observers size their buffers as they load.
    elastic = {
        name
        for name, layer in module.named_modules(remove_duplicate=False)
        if "quantization" in type(layer).__module__.split(".")
    }
    for key, value in current.items():
        if key not in saved:
            yield f"{key!r} is not in the checkpoint"
        elif isinstance(value, Tensor) and not is_lazy(value):
            layer, _, attribute = key.rpartition(".")
            if layer not in elastic and attribute != "_extra_state":
                yield from _of_tensor(key, value, saved[key])
    yield from (f"{key!r} is only in the checkpoint" for key in saved if key not in current)


def _of_learned(key: Any, current: Any, saved: Any) -> Iterator[str]:
    """A parameter cannot be replaced by one that fits, since an optimizer holds on to it."""
    if is_learned(current):
        yield from _of_tensor(key, current, saved)
    elif isinstance(current, Mapping) and isinstance(saved, Mapping):
        for inner in saved:
            yield from _of_learned(f"{key}.{inner}", current.get(inner), saved[inner])
    elif isinstance(current, (list, tuple)) and isinstance(saved, (list, tuple)):
        for number, pair in enumerate(zip(current, saved, strict=False)):
            yield from _of_learned(f"{key}.{number}", *pair)


def _of_tensor(key: Any, current: Tensor, saved: Any) -> Iterator[str]:
    if not isinstance(saved, Tensor):
        yield f"{key!r} was saved as {type(saved).__name__}, but is a tensor"
    elif saved.shape != current.shape:
        yield f"{key!r} was saved with shape {tuple(saved.shape)}, but has {tuple(current.shape)}"


def _of_optimizer(shapes: list[list[Any]], saved: Any, then: Mapping[str, Any]) -> Iterator[str]:
    if "shapes" not in then:
        if not isinstance(saved, Mapping) or "param_groups" not in saved:
            yield f"it was saved from a {then['class']}"
        return
    old, new = ([len(group) for group in side] for side in (then["shapes"], shapes))
    if old != new:
        yield f"it was saved with groups of {old} parameters, but has {new}"
        return
    for group, sides in enumerate(zip(then["shapes"], shapes, strict=True)):
        for number, (before, now) in enumerate(zip(*sides, strict=True)):
            if None not in (before, now) and before != now:
                yield (
                    f"parameter {number} of group {group} was saved with shape {tuple(before)}, "
                    f"but has {tuple(now)}"
                )
