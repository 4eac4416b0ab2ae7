"""The `lengths` of a loader: check them, and look up those of a batch."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from abreast.errors import ConfigError, call_site
from abreast.order.costs import Lengths

_MOST_READ_AT_ONCE = 2**22
_SAMPLED = 4096
_LONGEST = 2**40
_EXAMPLE = """\
    lengths = [len(tokens) for tokens in dataset]  # or a column, as in dataset["length"]
    loader = world.loader(dataset, 256, lengths=lengths, max_tokens=4096)"""


class LengthTable:
    """Those of a map-style dataset. An array is never copied, and a large one is read as needed."""

    def __init__(self, lengths: Any, samples: int | None) -> None:
        self._table = table = _as_array(lengths)
        if samples not in (None, len(table)):
            raise _refuse(f"has {len(table)} lengths for {samples} samples. It needs one for each")
        stride = 1 if len(table) <= _MOST_READ_AT_ONCE else len(table) // _SAMPLED
        self.digest = zlib.crc32(_checked(table[::stride], range(0, len(table), stride)).tobytes())

    def __call__(self, indices: Sequence[Any]) -> Lengths:
        try:
            rows = np.array(indices)
            if rows.ndim != 1 or rows.dtype.kind not in "iu":
                raise IndexError(f"{indices[0]!r} is no position in them")
            values = self._table[rows]
        except (IndexError, ValueError) as error:
            raise _refuse(f"cannot find a sample in its lengths ({error})") from None
        return _checked(values, indices)


def measure(length: Callable[[Any], Any], samples: Sequence[Any], start: int) -> Lengths:
    """Return the lengths of a stream's samples, the first of which is at position `start`."""
    found = [0 if sample is None else length(sample) for sample in samples]
    values = _as_array([x.tolist() if isinstance(x, Tensor) else x for x in found])
    return _checked(values, range(start, start + len(samples)))


def check_limits(lengths: Any, max_tokens: Any, micro_batch_size: Any, balance: bool) -> None:
    if max_tokens is not None and lengths is None:
        raise _refuse("takes max_tokens= only with lengths=, one number for each sample")
    if max_tokens is None and micro_batch_size is None:
        if lengths is not None:
            raise _refuse("needs max_tokens= with lengths=, to know how large a piece may be")
        if balance:
            raise ConfigError(
                f"world.loader at {call_site()} needs micro-batches for balance=True, since it "
                "gives slower ranks fewer of them. Pass micro_batch_size, or lengths and "
                "max_tokens:\n\n"
                "    loader = world.loader(dataset, 256, micro_batch_size=16, balance=True)"
            )


def _as_array(lengths: Any) -> np.ndarray[Any, Any]:
    if callable(lengths):
        raise _refuse("takes a function as lengths= only for a stream. Measure them beforehand")
    if isinstance(lengths, Tensor):
        lengths = lengths.detach().cpu()
    elif isinstance(lengths, Sequence) and not hasattr(lengths, "__array__"):
        lengths = lengths[:]  # A table's lazy column is far quicker to read in one go.
    try:
        table = np.asarray(lengths)
    except ValueError:  # Rows of unequal length.
        table = np.empty((0, 0))
    if table.ndim != 1:
        what = "several" if table.ndim else f"a {type(lengths).__name__}"
        raise _refuse(f"needs one number for each sample in lengths=, not {what}")
    return table


def _checked(values: np.ndarray[Any, Any], indices: Sequence[Any]) -> Lengths:
    if values.dtype.kind in "iuf":
        is_right = (values >= 0) & (values < np.float64(_LONGEST))
        if values.dtype.kind == "f":
            is_right &= np.floor(values) == values
    else:
        is_right = np.array([type(x) is int and 0 <= x < _LONGEST for x in values.tolist()], bool)
    if not is_right.all():
        row = int(is_right.argmin())
        raise _refuse(
            f"got the length {values[row : row + 1].tolist()[0]!r} for sample {indices[row]}. "
            "Each must be a whole number, 0 or more"
        )
    return values.astype(np.int64)


def _refuse(problem: str) -> ConfigError:
    return ConfigError(f"world.loader at {call_site()} {problem}:\n\n{_EXAMPLE}")
