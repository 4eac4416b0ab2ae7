"""Tell how many samples an item of `world.batches` holds, where its shapes leave no doubt."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from torch.utils.data import default_collate

from abreast.errors import ConfigError, call_site, rank_table
from abreast.nested import flatten


class Guess(NamedTuple):
    size: int
    """The first tensor's length."""
    shapes: tuple[tuple[int, ...], ...]
    is_sure: bool
    """Whether the item shows by itself that this counts samples, and not time or channels."""
    is_plausible: bool


class Guesser:
    def __init__(self, iterable: Any, batch_size: int | None) -> None:
        """`batch_size` is that of the user's loader, if it says."""
        self._batch_size, self._has_been_full = batch_size, False
        self._is_stacked = getattr(iterable, "collate_fn", None) is default_collate

    def __call__(self, item: Any) -> Guess:
        leaves = flatten(item)[0]
        shapes = tuple(
            [tuple(x.shape) for x in leaves if isinstance(x, (Tensor, np.ndarray)) and x.ndim]
        )
        if not shapes:
            raise ConfigError(
                f"world.batches cannot tell how many samples a {type(item).__name__} without a "
                "tensor holds. Say so, as in `world.batches(items, size=len)`."
            )
        size, full = shapes[0][0], self._batch_size
        if self._is_stacked:
            return Guess(size, (), True, True)
        are_alike = all(shape[0] == size for shape in shapes)
        self._has_been_full |= size == full
        fits = full is None or size <= full
        is_sure = (self._has_been_full and fits) or (are_alike and 1 in map(len, shapes))
        return Guess(size, shapes, is_sure, is_sure or (are_alike and fits))


def require_certainty(guesses: Mapping[int, Sequence[Guess]]) -> None:
    """Raise unless the guesses for one batch, by rank, are sure or bear each other out.

    They do if the items differ in their first dimension alone.
    """
    every = [guess for theirs in guesses.values() for guess in theirs if guess.size]
    rests = {tuple([shape[1:] for shape in guess.shapes]) for guess in every if guess.shapes}
    are_sure = all(guess.is_sure for guess in every) and len(set(map(len, rests))) <= 1
    if are_sure or (len(rests) == 1 and all(guess.is_plausible for guess in every)):
        return
    table = rank_table(
        {
            rank: "; ".join(", ".join(map(str, guess.shapes[:4])) for guess in theirs[:2])
            for rank, theirs in guesses.items()
            if theirs
        }
    )
    raise ConfigError(
        f"world.batches at {call_site()} cannot tell how many samples an item holds, which "
        f"decides its weight in the gradient. The items' tensors have these shapes:\n\n{table}\n\n"
        "Say how to count them, as in one of these:\n\n"
        "    world.batches(loader, size=lambda item: len(item[0]))\n"
        "    world.batches(loader, size=lambda item: item[0].shape[1])  # time-major"
    )
