"""Make the whole batch's values out of those of its pieces."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

from torch import Tensor

from abreast.data.joining import join
from abreast.errors import ConfigError

_REDUCTIONS: dict[str, Callable[[Any], float]] = {"sum": math.fsum, "min": min, "max": max}

Path = tuple[Any, ...]
"""An attribute's name, and a key if it is a dict of lists."""


class Logged(NamedTuple):
    name: str
    options: dict[str, Any]
    value: Any
    """A tensor or a number. For a torchmetric, that of its last `forward`, if any."""
    metric: str | None


class Effects(NamedTuple):
    """What a step did with one piece."""

    rows: int
    loss: Any
    loss_count: float
    """The things that the loss is a mean over."""
    logged: list[Logged]
    appended: dict[Path, list[Any]]
    updated: list[str]
    """The torchmetrics that it has updated."""


def loss_of(output: Any) -> tuple[Any, Any]:
    """Return the loss in a step's output, and what it is a mean over, if that is given."""
    if isinstance(output, Mapping):
        return output.get("loss"), output.get("loss_count")
    return output, None


def detached(value: Any) -> Any:
    return value.detach() if isinstance(value, Tensor) else value


def is_scalar(value: Any) -> bool:
    return isinstance(value, Real) or (isinstance(value, Tensor) and value.numel() == 1)


def joined(parts: Sequence[tuple[Any, int]], what: str) -> Any:
    """Return the whole of which each piece has some rows. Each part comes with their number."""
    if len(parts) == 1:
        return parts[0][0]
    try:
        return join(list(parts), pad=0)
    except ConfigError as error:
        raise ConfigError(
            f"a hook or a list needs {what} for the whole batch, but the pieces cannot be joined "
            f"by rows. Use it in `training_step` instead, or `self.log` it there.\n\n{error}"
        ) from None


def merge(values: Sequence[Any], pieces: Sequence[Effects], what: str, guess: bool = True) -> Any:
    """Join rows, and average the loss. With `guess`, take other numbers for means too."""
    first = values[0]
    if len(values) == 1 or first is None:
        return first
    if isinstance(first, Mapping):
        merged = {key: merge([v[key] for v in values], pieces, what, guess) for key in first}
        if "loss_count" in merged:
            merged["loss_count"] = math.fsum(piece.loss_count for piece in pieces)
        return merged
    if isinstance(first, tuple):
        columns = [merge(column, pieces, what, guess) for column in zip(*values, strict=True)]
        return getattr(type(first), "_make", tuple)(columns)
    if _is_loss(values, pieces):
        return _mean(values, [piece.loss_count for piece in pieces])
    if not (isinstance(first, Real) or getattr(first, "ndim", None) == 0):
        return joined([(v, piece.rows) for v, piece in zip(values, pieces, strict=True)], what)
    if guess:
        return _mean(values, [piece.rows for piece in pieces])
    raise ConfigError(
        f"`training_step` appends a number to {what}. Each piece of the batch has its own, and "
        "nothing says whether they are means or sums. Log it, or append a row for each sample:\n\n"
        '    self.log("accuracy", accuracy, on_epoch=True)  # or with reduce_fx="sum"'
    )


def combine(same: Sequence[tuple[Logged, Effects]], full_size: int | None) -> tuple[Any, Any]:
    """Return the whole batch's value of one `self.log`, and its `batch_size` if it gave one."""
    first, pieces = same[0][0], [piece for _, piece in same]
    values = [call.value for call, _ in same]
    sizes: list[Any] = [call.options.get("batch_size") for call, _ in same]
    if len(same) == 1 or not all(map(is_scalar, values)):  # Lightning says what is wrong with it.
        return first.value, sizes[0]
    # A constant, such as `self.hparams.batch_size`, says nothing of the pieces.
    is_constant = all(size == sizes[0] for size in sizes) and sizes[0] in (None, full_size)
    is_constant |= all(size == 1 for size in sizes) and any(piece.rows > 1 for piece in pieces)
    size = sizes[0] if is_constant else sum(sizes)
    if _is_loss(values, pieces):
        return _mean(values, [piece.loss_count for piece in pieces]), size
    name = first.options.get("reduce_fx", "mean")
    if reduction := _REDUCTIONS.get(getattr(name, "__name__", str(name)).lower()):
        return _like(values[0], reduction(map(float, values))), size
    return _mean(values, [p.rows for p in pieces] if is_constant else list(map(float, sizes))), size


def _is_loss(values: Sequence[Any], pieces: Sequence[Effects]) -> bool:
    """By value, so that `loss.item()` counts. `repr` lets a NaN equal itself."""
    return all(
        is_scalar(value)
        and piece.loss is not None
        and repr(float(value)) == repr(float(piece.loss))
        for value, piece in zip(values, pieces, strict=True)
    )


def _mean(values: Sequence[Any], weights: Sequence[float]) -> Any:
    """With a weight of 0, even a NaN is left out."""
    pairs = [(float(v), w) for v, w in zip(values, weights, strict=True) if w]
    if len({value for value, _ in pairs}) < 2:
        return _like(values[0], pairs[0][0]) if pairs else values[0]
    return _like(values[0], sum(v * w for v, w in pairs) / sum(w for _, w in pairs))


def _like(model: Any, number: float) -> Any:
    if isinstance(model, Tensor) and model.is_floating_point():
        return model.new_full(model.shape, number)
    return number
