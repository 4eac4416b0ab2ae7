"""Take a nested value apart into its leaves, and build its like from other leaves.

Containers are mappings, lists, tuples (named ones too) and dataclasses. Anything else is a
leaf. Nothing here changes its input or makes a reference cycle.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import enum
import functools
from collections import UserDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Literal, NamedTuple

from abreast.errors import ConfigError

MAX_DEPTH = 100

Kind = Literal["leaf", "mapping", "sequence", "dataclass"]


class Structure(NamedTuple):
    """The containers of a value. `keys` are in the order in which their leaves come."""

    kind: Kind
    original: Any = None
    keys: tuple[Any, ...] = ()
    children: tuple[Structure, ...] = ()

    def rebuild(self, leaves: Iterable[Any]) -> Any:
        """Return a value with the original's types and key order that holds `leaves`."""
        return self._rebuild(iter(leaves))

    def _rebuild(self, leaves: Iterator[Any]) -> Any:
        if self.kind == "leaf":
            return next(leaves)
        items = [child._rebuild(leaves) for child in self.children]
        if self.kind == "sequence":
            return _like_sequence(self.original, items)
        like = _like_mapping if self.kind == "mapping" else _like_dataclass
        return like(self.original, dict(zip(self.keys, items, strict=True)))

    def paths(self, root: str = "") -> list[str]:
        """Return the way to each leaf, such as `x['boxes'][0].label` for the root `x`."""
        if self.kind == "leaf":
            return [root]
        return [
            path
            for key, child in zip(self.keys, self.children, strict=True)
            for path in child.paths(root + _step(self.kind, key))
        ]

    def mismatch(self, other: Structure, root: str = "") -> str | None:
        """Say where the leaves first fail to pair up with `other`'s, or None if they all do.

        >>> flatten({"y": [1, 2]})[1].mismatch(flatten({"y": [1]})[1], "x")
        "x['y'] is a list of 2 in one and a list of 1 in the other"
        """
        if (self.kind, self.keys) != (other.kind, other.keys):
            return f"{root} is {self._describe()} in one and {other._describe()} in the other"
        for key, ours, theirs in zip(self.keys, self.children, other.children, strict=True):
            if found := ours.mismatch(theirs, root + _step(self.kind, key)):
                return found
        return None

    def _describe(self) -> str:
        if self.kind == "leaf":
            return "a single value"
        contents = len(self.keys) if self.kind == "sequence" else list(self.keys)
        return f"a {type(self.original).__name__} of {contents}"


_LEAF = Structure("leaf")


def flatten(
    value: Any, *, is_leaf: Callable[[Any], bool] | None = None, sort_keys: bool = False
) -> tuple[list[Any], Structure]:
    """Return the leaves of `value`, depth first, and the structure around them.

    `is_leaf` keeps a container whole. With `sort_keys`, mappings that have the same keys give
    their leaves in the same order, so that they match by key.

    >>> leaves, structure = flatten({"b": (1, 2), "a": 3}, sort_keys=True)
    >>> leaves, structure.paths("x")
    ([3, 1, 2], ["x['a']", "x['b'][0]", "x['b'][1]"])
    >>> structure.rebuild(10 * leaf for leaf in leaves)
    {'b': (10, 20), 'a': 30}
    """
    leaves: list[Any] = []
    return leaves, _walk(value, leaves, [], is_leaf, sort_keys)


def map_leaves(
    function: Callable[[Any], Any], value: Any, *, is_leaf: Callable[[Any], bool] | None = None
) -> Any:
    """Return a value like `value`, with `function` applied to each leaf."""
    leaves, structure = flatten(value, is_leaf=is_leaf)
    return structure.rebuild([function(leaf) for leaf in leaves])


def kind_of(value: Any) -> Kind:
    """Say which kind of container `value` is, if any."""
    # A member is one of a kind even if it is also a tuple or a dataclass: it has no like.
    if isinstance(value, enum.Enum):
        return "leaf"
    if isinstance(value, (list, tuple)):
        return "sequence"
    # Before dataclasses: a Hugging Face ModelOutput is both, and its keys are what is set.
    if isinstance(value, Mapping):
        return "mapping"
    if hasattr(type(value), "__dataclass_fields__"):
        return "dataclass"
    return "leaf"


def _walk(
    value: Any,
    leaves: list[Any],
    trail: list[tuple[int, Kind, Any]],
    is_leaf: Callable[[Any], bool] | None,
    sort_keys: bool,
) -> Structure:
    kind = kind_of(value)
    if kind == "leaf" or (is_leaf is not None and is_leaf(value)):
        leaves.append(value)
        return _LEAF
    if trail:
        _check_descent(value, trail)

    keys: tuple[Any, ...]
    if kind == "sequence":
        keys = tuple(range(len(value)))
    elif kind == "mapping":
        keys = tuple(sorted(value, key=repr) if sort_keys else value)
    else:
        keys = tuple(f.name for f in dataclasses.fields(value) if hasattr(value, f.name))

    children = []
    for key in keys:
        trail.append((id(value), kind, key))
        child = getattr(value, key) if kind == "dataclass" else value[key]
        children.append(_walk(child, leaves, trail, is_leaf, sort_keys))
        trail.pop()
    return Structure(kind, value, keys, tuple(children))


def _check_descent(value: Any, trail: list[tuple[int, Kind, Any]]) -> None:
    if any(id(value) == container for container, _, _ in trail):
        path = "".join(_step(kind, key) for _, kind, key in trail)
        raise ConfigError(f"the value contains itself, at value{path}. Pass one without a cycle.")
    if len(trail) >= MAX_DEPTH:
        raise ConfigError(f"the value nests deeper than the limit of {MAX_DEPTH} levels.")


def _step(kind: Kind, key: Any) -> str:
    return f".{key}" if kind == "dataclass" else f"[{key!r}]"


def _like_sequence(original: Any, items: list[Any]) -> Any:
    cls = type(original)
    if cls is list or cls is tuple:
        return cls(items)
    # Not through the subclass's constructor, which may take anything, nor its methods, which
    # may refuse changes.
    result: Any
    if isinstance(original, list):
        result = list.__new__(cls)
        list.extend(result, items)
    else:
        try:
            result = tuple.__new__(cls, items)
        except TypeError:  # A type written in C, such as torch.Size or torch.return_types.max.
            return cls(items)
    if hasattr(original, "__dict__"):
        vars(result).update(vars(original))
    return result


def _like_mapping(original: Any, items: dict[Any, Any]) -> Any:
    ordered = {key: items[key] for key in original}
    cls = type(original)
    if cls is dict:
        return ordered
    # A copy keeps what a constructor would lose or misread: a default factory, counts,
    # attributes. Of other mappings, a copy may share its storage with the original.
    if isinstance(original, (dict, UserDict)):
        # Some refuse changes, and some answer copy's questions with a KeyError from __getattr__.
        with contextlib.suppress(TypeError, KeyError):
            result: Any = copy.copy(original)
            if result is not original:
                if getattr(original, "__dict__", None) is original:  # Its keys are attributes.
                    result.__dict__ = result
                for key, item in ordered.items():
                    result[key] = item
                return result
    with contextlib.suppress(TypeError):
        return cls(ordered)
    try:
        return cls(**ordered)
    except TypeError as error:
        raise ConfigError(
            f"a {cls.__name__} cannot be built from its keys and values ({error}). "
            "Pass dict(value) instead."
        ) from None


def _like_dataclass(original: Any, items: dict[str, Any]) -> Any:
    # Not through __init__: it may lack some fields, and __post_init__ has run once already.
    result = copy.copy(original)
    for name in list(getattr(result, "__dict__", ())):
        # It was worked out from the old leaves.
        if isinstance(getattr(type(result), name, None), functools.cached_property):
            del vars(result)[name]
    for name, item in items.items():
        object.__setattr__(result, name, item)
    return result
