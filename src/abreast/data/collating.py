"""Collate a piece, and find out how many of its samples `collate_fn` has kept.

Ranks must tell each other of dropped samples before the loop, which takes a round. So that other
loaders need none, a `collate_fn` is tried once on a missing sample, to see whether it drops it.
A sample that it drops for another reason shows in the number of rows.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils.data import default_collate

from abreast.nested import flatten, map_leaves

_MOST_FIELDS, _MOST_TRIED = 16, 8
_WHOLE = "the whole sample"


class Collated(NamedTuple):
    data: Any
    dropped: Sequence[int] = ()
    """The rows of the piece that `data` lacks."""
    may_drop: bool | None = False
    """Whether `collate_fn` drops missing samples. None while it has seen no other."""


class Collator:
    def __init__(self, collate: Callable[[list[Any]], Any] | None) -> None:
        self.collate = collate or default_collate
        self._example: tuple[list[Any], list[Any]] | None = None
        """Samples that could be collated, and the shapes that they gave."""
        self._drops: dict[Hashable, bool] = {}
        """By what a sample lacks."""
        self._may_drop: bool | None = None
        self._row_leaves: list[int] = []
        """The leaves of a result that have a row for each sample."""
        self._kept: Any = None
        """A sample that was not dropped."""

    def __call__(self, samples: list[Any], seed: Callable[[int], None], key: int) -> Collated:
        """`seed(key)` sets the random numbers that `collate_fn` may draw."""
        if self.collate is default_collate:
            return Collated(default_collate(samples))
        # `__getitems__` may return a whole piece, in any form.
        gaps = list(map(_gaps, samples)) if type(samples) is list else []
        if self._may_drop is None:
            self._study(samples, gaps, seed)
        dropped = [
            row
            for row, lacks in enumerate(gaps)
            if lacks and self._is_dropped(samples[row], lacks, seed)
        ]
        if dropped and len(dropped) == len(gaps):
            return Collated(None, dropped, True)
        if self._may_drop is None and self._leaves_nothing(samples):
            return Collated(None, list(range(len(gaps))), None)
        seed(key)
        data = self.collate(samples)
        if self._row_leaves and gaps and self._count(_shapes(data)) < len(gaps) - len(dropped):
            pairs = (self._try([self._kept, sample], seed) or [] for sample in samples)
            dropped = sorted({*dropped, *(k for k, p in enumerate(pairs) if self._count(p) == 1)})
        return Collated(data, dropped, bool(dropped) or self._may_drop)

    def _count(self, shapes: list[Any]) -> float:
        """Return how many samples a result holds, or infinity if its leaves do not agree on it."""
        counts = {_rows(shapes, leaf) for leaf in self._row_leaves}
        return counts.pop() if len(counts) == 1 else math.inf

    def _find_row_leaves(self, samples: list[Any], seed: Callable[[int], None]) -> None:
        for sample in samples:
            if one := self._try([sample], seed):
                two = self._try([sample] * 2, seed) or []
                rows = [(_rows(one, leaf), _rows(two, leaf)) for leaf in range(len(one))]
                self._row_leaves = [leaf for leaf, found in enumerate(rows) if found == (1, 2)]
                (self._kept,) = _copy([sample])
                return

    def _study(self, samples: list[Any], gaps: list[Any], seed: Callable[[int], None]) -> None:
        present = [sample for sample in samples if sample is not None] if gaps else []
        shapes = self._try(present, seed) if present else None
        if shapes is None:
            self._may_drop = None if gaps and all(gaps) else False
            return
        self._example = _copy(present), shapes
        self._find_row_leaves(present[:_MOST_TRIED], seed)
        missing = [None, *_emptied(present[0])]
        self._may_drop = any(self._is_dropped(x, _gaps(x), seed) for x in missing)

    def _is_dropped(self, sample: Any, gaps: Hashable, seed: Callable[[int], None]) -> bool:
        if self._example is None:
            return False
        if gaps not in self._drops:
            samples, shapes = self._example
            self._drops[gaps] = self._try([*samples, sample], seed) == shapes and (
                # Some results do not show how many samples they hold.
                sample is None or self._try(samples * 2, seed) != shapes
            )
        return self._drops[gaps]

    def _try(self, samples: list[Any], seed: Callable[[int], None]) -> list[Any] | None:
        """Return the shapes that `collate_fn` makes of copies of these, if it makes any."""
        seed(0)
        try:
            data = self.collate(_copy(samples))
            return None if _is_empty(data) else _shapes(data)
        except Exception:
            return None

    def _leaves_nothing(self, samples: list[Any]) -> bool:
        """With no example to go by: say whether these fare as an empty list does."""
        errors: list[str] = []
        for given in (_copy(samples), []):
            try:
                return _is_empty(self.collate(given)) and not errors
            except (IndexError, RuntimeError, StopIteration, ValueError) as error:
                errors.append(repr(error))
        return errors[0] == errors[1]


def _copy(samples: list[Any]) -> list[Any]:
    """A `collate_fn` may change its samples. A deep copy would take all that a view looks into."""
    return [map_leaves(_copy_leaf, sample) for sample in samples]


def _copy_leaf(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return leaf.clone()
    try:
        return copy.copy(leaf)
    except Exception:
        return leaf


def _gaps(sample: Any) -> Hashable:
    """Say what is None: the sample, or which of its fields."""
    if sample is None:
        return _WHOLE
    if isinstance(sample, dict):
        return tuple([name for name, field in sample.items() if field is None])
    if isinstance(sample, (tuple, list)) and len(sample) <= _MOST_FIELDS:
        return tuple([place for place, field in enumerate(sample) if field is None])
    return ()


def _emptied(sample: Any) -> list[Any]:
    """Return a sample like this one whose fields are all None, if it has fields."""
    if isinstance(sample, dict):
        return [dict.fromkeys(sample)]
    has_fields = isinstance(sample, (tuple, list)) and len(sample) <= _MOST_FIELDS
    return [(None,) * len(sample)] if has_fields else []


def _shapes(data: Any) -> list[Any]:
    return list(map(_shape, flatten(data)[0]))


def _rows(shapes: list[Any], leaf: int) -> float:
    """Return a leaf's first dimension, or infinity if it has none."""
    shape = shapes[leaf] if leaf < len(shapes) else None
    return shape[0] if shape and isinstance(shape, tuple) else math.inf


def _shape(leaf: Any) -> Any:
    if hasattr(leaf, "shape"):
        return tuple(leaf.shape)
    if isinstance(fields := getattr(leaf, "__dict__", None), Mapping):  # A batch class.
        return [getattr(inner, "shape", None) for inner in flatten(fields)[0]]
    return None


def _is_empty(data: Any) -> bool:
    return all(leaf is None or 0 in getattr(leaf, "shape", ()) for leaf in flatten(data)[0])
