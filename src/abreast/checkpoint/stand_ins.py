"""Everyday values that `torch.load(weights_only=True)` refuses, as plain ones and back again.

An entry's file holds the plain stand-in, such as a path's text. What it stands for is stored
beside it, as a word from the table below. Nothing that a file names is imported or called.
"""

from __future__ import annotations

from argparse import Namespace
from collections import defaultdict, deque
from collections.abc import Callable
from datetime import date, datetime, timedelta
from pathlib import Path, PurePath
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from numpy.lib.format import descr_to_dtype, dtype_to_descr

Types = dict[str, Any]
"""A value's `type` and its details, and by position the `Types` of its `keys` and `items`."""

_FACTORIES = {factory.__name__: factory for factory in (dict, float, int, list, set, str)}

_TO_PLAIN: dict[type, Callable[[Any], Any]] = {
    Namespace: vars,
    SimpleNamespace: vars,
    frozenset: list,
    range: lambda value: (value.start, value.stop, value.step),
    date: date.isoformat,
    datetime: datetime.isoformat,
    timedelta: lambda value: (value.days, value.seconds, value.microseconds),
}

_FROM_PLAIN: dict[str, Callable[[Any, Types], Any]] = {
    "Namespace": lambda plain, _: Namespace(**plain),
    "SimpleNamespace": lambda plain, _: SimpleNamespace(**plain),
    "frozenset": lambda plain, _: frozenset(plain),
    "set": lambda plain, _: set(plain),
    "range": lambda plain, _: range(*plain),
    "date": lambda plain, _: date.fromisoformat(plain),
    "datetime": lambda plain, _: datetime.fromisoformat(plain),
    "timedelta": lambda plain, _: timedelta(*plain),
    "Path": lambda plain, _: Path(plain),
    "PurePath": lambda plain, _: PurePath(plain),
    "deque": lambda plain, types: deque(plain, types["maxlen"]),
    "defaultdict": lambda plain, types: defaultdict(_FACTORIES.get(types["factory"]), plain),
    "scalar": lambda plain, types: np.dtype(types["dtype"]).type(plain),
    "ndarray": lambda plain, types: np.ndarray.view(
        plain.numpy().reshape(-1), descr_to_dtype(types["dtype"])
    ).reshape(types["shape"]),
}


def stand_in_for(value: Any) -> tuple[Any, Types] | None:
    """Return a plainer value, which may still hold others like this one, or None."""
    kind = type(value)
    if kind in _TO_PLAIN:
        return _TO_PLAIN[kind](value), {"type": kind.__name__}
    if isinstance(value, PurePath):
        return str(value), {"type": "Path" if isinstance(value, Path) else "PurePath"}
    if kind is deque:
        return list(value), {"type": "deque", "maxlen": value.maxlen}
    if kind is defaultdict and value.default_factory in _FACTORIES.values():
        return dict(value), {"type": "defaultdict", "factory": value.default_factory.__name__}
    if isinstance(value, (np.number, np.bool_, np.str_, np.bytes_)):
        plain = value.item()
        is_exact = not isinstance(plain, np.generic) and value.dtype.kind != "m"
        return (plain, {"type": "scalar", "dtype": value.dtype.str}) if is_exact else None
    if kind is np.ndarray and not value.dtype.hasobject:
        details = {"dtype": dtype_to_descr(value.dtype), "shape": value.shape}
        return _as_tensor(value.copy(order="C")), {"type": "ndarray", **details}
    return None


def revive(plain: Any, types: Types | None) -> Any:
    """Return the value that `plain` stands for.

    >>> revive({"out": "a"}, {"type": "Namespace", "items": {0: {"type": "PurePath"}}})
    Namespace(out=PurePosixPath('a'))
    """
    if not types:
        return plain
    keys, items = types.get("keys", {}), types.get("items", {})
    if isinstance(plain, dict):
        pairs = list(plain.items())
        plain.clear()
        for position, (key, item) in enumerate(pairs):
            plain[revive(key, keys.get(position))] = revive(item, items.get(position))
    elif items:
        plain = type(plain)(revive(item, items.get(at)) for at, item in enumerate(plain))
    return _FROM_PLAIN[types["type"]](plain, types) if "type" in types else plain


def _as_tensor(array: np.ndarray[Any, Any]) -> torch.Tensor:
    try:
        return torch.from_numpy(array)
    except (TypeError, ValueError):  # Text, times, records and the other byte order.
        return torch.from_numpy(array.reshape(-1).view(np.uint8))
