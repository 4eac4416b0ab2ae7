"""Work that rank 0 does alone, or before the others, for as long as it takes."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from abreast import randomness
from abreast.comm import codec
from abreast.comm.channel import Channel
from abreast.comm.fingerprint import Call
from abreast.errors import RankFailed, name_ranks

_ON_MAIN = Call("world.on_main(fn)")
_MAIN_FIRST = Call("world.main_first()")


class _Failure(NamedTuple):
    pickled: bytes | None
    summary: str
    trace: str


def _failure(error: Exception) -> _Failure:
    pickled: bytes | None
    try:
        pickled = codec.encode(error)
        codec.decode(pickled)  # An exception with its own __init__ may pickle and not load.
    except Exception:
        pickled = None
    trace = "".join(traceback.format_exception(error)).rstrip()
    return _Failure(pickled, f"{type(error).__name__}: {error}", trace)


def _after_waiting(channel: Channel, call: Call, report: Any) -> list[Any]:
    with channel.pulse.patiently():
        return channel.gather(call, report)


def run_on_main(channel: Channel, call: Call, function: Callable[[], Any]) -> Any:
    """Run `function` on rank 0, and give every rank its result or its exception.

    What it draws from the random generators counts as drawn everywhere, as in one process.
    """
    channel.enter(call.name)
    # First see that all have come this far, since the wait that follows has no limit.
    channel.exchange(call)
    if channel.rank == 0:
        before = codec.encode(randomness.export_state(channel.device))

        def announce(outcome: Any) -> None:
            state = randomness.export_state(channel.device)
            _after_waiting(channel, call, None if codec.encode(state) == before else state)
            channel.gather(call, outcome, users=True)

        try:
            with channel.scope.by_itself(on_main=not channel.scope.alone):
                result = function()
        except Exception as error:
            announce(_failure(error))
            raise
        announce(result)
        return result

    if (state := _after_waiting(channel, call, None)[0]) is not None:
        randomness.import_state(state, channel.device)
    result = channel.gather(call, None)[0]
    if not isinstance(result, _Failure):
        return result
    origin = RankFailed(f"rank 0 raised {result.summary}, in {call.name}:\n{result.trace}", 0)
    if result.pickled is None:
        raise origin
    raise codec.decode(result.pickled) from origin


def on_main(channel: Channel, function: Callable[[], Any]) -> Any:
    return run_on_main(channel, _ON_MAIN, function)


@contextmanager
def main_first(channel: Channel) -> Iterator[None]:
    channel.enter(_MAIN_FIRST.name)
    channel.exchange(_MAIN_FIRST)
    if channel.rank != 0:
        _end_turn(channel)
    channel.scope.taking_turns = True
    try:
        with randomness.Snapshot(channel.device):
            yield
    except Exception as error:
        _after_waiting(channel, _MAIN_FIRST, _failure(error).summary)
        raise
    finally:
        channel.scope.taking_turns = False
    _end_turn(channel)
    if channel.rank == 0:
        _end_turn(channel)


def _end_turn(channel: Channel) -> None:
    for rank, problem in enumerate(_after_waiting(channel, _MAIN_FIRST, None)):
        if problem is not None:
            raise RankFailed(f"{name_ranks([rank])} raised {problem}, in world.main_first().", rank)
