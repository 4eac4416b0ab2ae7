"""Choose a model's blocks, and say which parameters are gathered with each."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from abreast.errors import ConfigError, call_site
from abreast.runtime.torch_private import own_parameters

NAME = "world.shard_model(model)"

Blocks = nn.Module | type[nn.Module] | Iterable[nn.Module | type[nn.Module]] | None
_CONTAINERS = nn.ModuleList, nn.Sequential, nn.ModuleDict


@dataclass(eq=False)
class Weight:
    """One parameter, under all the names that it has. The object changes as it is sharded."""

    names: list[str] = field(default_factory=list)
    places: list[tuple[nn.Module, str]] = field(default_factory=list)
    is_whole: bool = False

    def get(self) -> Any:
        module, name = self.places[0]
        return own_parameters(module)[name]

    def put(self, parameter: Any) -> None:
        for module, name in self.places:
            setattr(module, name, parameter)


@dataclass(eq=False)
class Unit:
    """A block, or the *root*, which has all that is outside the blocks."""

    name: str
    module: nn.Module
    modules: dict[nn.Module, str] = field(default_factory=dict)
    """Those that are in no inner block, with their names, children first. So is FSDP's order."""
    weights: list[Weight] = field(default_factory=list)
    inner: list[Unit] = field(default_factory=list)

    def walk(self) -> Iterator[Unit]:
        yield self
        for unit in self.inner:
            yield from unit.walk()


def divide(model: nn.Module, blocks: Blocks) -> Unit:
    """Return the root, with its blocks."""
    chosen = set(_repeated(model) if blocks is None else _named(model, blocks))
    root, weights = Unit("", model), dict[int, Weight]()
    units: dict[nn.Module, Unit] = {model: root}
    users: dict[Weight, list[Unit]] = {}

    def visit(module: nn.Module, path: str, unit: Unit) -> None:
        if module in chosen and module not in units:
            units[module] = Unit(path, module)
            unit.inner.append(units[module])
        unit = units.get(module, unit)
        for name, child in module.named_children():
            visit(child, f"{path}.{name}".lstrip("."), unit)
        unit.modules.setdefault(module, path)
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            weight = weights.setdefault(id(parameter), Weight())
            weight.names.append(f"{path}.{name}".lstrip("."))
            weight.places.append((module, name))
            users.setdefault(weight, []).append(unit)
            if unit is root and weight not in root.weights:
                root.weights.append(weight)

    visit(model, "", root)
    for weight, (first, *others) in users.items():
        # FSDP takes no scalar, and nothing that only blocks share. The root keeps those whole.
        is_shared = any(unit is not first for unit in others) and root not in users[weight]
        weight.is_whole = is_shared or not (weight.get().ndim and weight.get().numel())
        if root not in users[weight]:
            (root if weight.is_whole else first).weights.append(weight)
    return root


def _repeated(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the outermost modules of which a list holds several of one class."""
    children = [child for child in module.children() if any(True for _ in child.parameters())]
    kinds = Counter(map(type, children))
    for child in children:
        if isinstance(module, _CONTAINERS) and kinds[type(child)] > 1 and can_run(child):
            yield child
        else:
            yield from _repeated(child)


def _named(model: nn.Module, blocks: Any) -> Iterator[nn.Module]:
    def refuse(problem: str) -> ConfigError:
        return ConfigError(
            f"{NAME} at {call_site()} {problem}. Name modules of the model, or their classes:\n\n"
            "    world.shard_model(model, blocks=model.layers)\n"
            "    world.shard_model(model, blocks=[EncoderLayer, DecoderLayer])"
        )

    modules = list(model.modules())
    for entry in (
        blocks if isinstance(blocks, Iterable) and not isinstance(blocks, str) else [blocks]
    ):
        if isinstance(entry, type):
            found = [module for module in modules if isinstance(module, entry)]
            if not found:
                raise refuse(f"finds no {entry.__name__} in the model")
        elif not isinstance(entry, nn.Module):
            raise refuse(f"cannot take {entry!r} for a block")
        elif entry not in modules:
            raise refuse(f"was given a block, a {type(entry).__name__}, that is not in the model")
        else:
            found = [entry]
        for module in found:
            yield from [module] if can_run(module) else _named(model, module.children())


def can_run(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward
