"""An exception on its way to the other ranks."""

from __future__ import annotations

import traceback
from typing import NamedTuple, NoReturn, TypeVar

from abreast.comm import codec
from abreast.errors import RankFailed

_Error = TypeVar("_Error", bound=BaseException)
_MARK = "__raised_on_all_ranks__"


class Failure(NamedTuple):
    pickled: bytes | None
    summary: str
    trace: str

    @classmethod
    def of(cls, error: Exception) -> Failure:
        pickled: bytes | None
        try:
            pickled = codec.encode(error)
            codec.decode(pickled)  # An exception with its own __init__ may pickle and not load.
        except Exception:
            pickled = None
        trace = "".join(traceback.format_exception(error)).rstrip()
        return cls(pickled, f"{type(error).__name__}: {error}", trace)

    def raise_from(self, rank: int, where: str) -> NoReturn:
        """Raise it here, with the rank that it came from and that one's traceback as its cause."""
        origin = RankFailed(f"rank {rank} raised {self.summary}, {where}:\n{self.trace}", rank)
        if self.pickled is None:
            raise on_all_ranks(origin)
        raise on_all_ranks(codec.decode(self.pickled)) from origin


def on_all_ranks(error: _Error) -> _Error:
    """Mark an error that every rank raises from the same round."""
    vars(error)[_MARK] = True
    return error


def is_on_all_ranks(error: BaseException) -> bool:
    return _MARK in vars(error)
