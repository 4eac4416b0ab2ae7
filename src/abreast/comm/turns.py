"""Work that rank 0 does alone, or before the others, for as long as it takes."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from abreast.comm import codec, objects
from abreast.comm.failure import Failure, on_all_ranks
from abreast.comm.fingerprint import Call
from abreast.comm.scope import Scope
from abreast.errors import RankFailed, name_ranks
from abreast.runtime import randomness

_ON_MAIN = Call("world.on_main(fn)")
_MAIN_FIRST = Call("world.main_first()")


def _after_waiting(scope: Scope, call: Call, report: Any) -> list[Any]:
    with scope.heartbeat.patiently():
        return objects.all_gather(scope.world, call, report)


def run_on_main(scope: Scope, call: Call, function: Callable[[], Any]) -> Any:
    """Run `function` on rank 0, and give every rank its result or its exception.

    What it draws from the random generators counts as drawn everywhere, as in one process.
    """
    group = scope.enter(call.name)
    # First see that all have come this far, since the wait that follows has no limit.
    group.barrier(call)
    if scope.rank == 0:
        before = codec.encode(randomness.export_state(scope.device))

        def announce(outcome: Any) -> None:
            state = randomness.export_state(scope.device)
            _after_waiting(scope, call, None if codec.encode(state) == before else state)
            objects.rehearse(scope, call, outcome)
            objects.broadcast(group, call, outcome)

        with ExitStack() as serving:
            serving.enter_context(scope.serving())
            try:
                with scope.by_itself(on_main=not scope.alone):
                    result = function()
            except Exception as error:
                serving.close()
                announce(Failure.of(error))
                on_all_ranks(error)
                raise
        announce(result)
        return result

    with scope.heartbeat.patiently(), scope.serving():
        pass
    if (state := _after_waiting(scope, call, None)[0]) is not None:
        randomness.import_state(state, scope.device)
    result = objects.broadcast(group, call, None)
    if not isinstance(result, Failure):
        return result
    result.raise_from(0, f"in {call.name}")


def on_main(scope: Scope, function: Callable[[], Any]) -> Any:
    return run_on_main(scope, _ON_MAIN, function)


@contextmanager
def main_first(scope: Scope) -> Iterator[None]:
    scope.enter(_MAIN_FIRST.name).barrier(_MAIN_FIRST)
    if scope.rank != 0:
        _end_turn(scope)
    scope.taking_turns = True
    try:
        with randomness.Snapshot(scope.device):
            yield
    except Exception as error:
        _after_waiting(scope, _MAIN_FIRST, Failure.of(error).summary)
        raise
    finally:
        scope.taking_turns = False
    _end_turn(scope)
    if scope.rank == 0:
        _end_turn(scope)


def _end_turn(scope: Scope) -> None:
    for rank, problem in enumerate(_after_waiting(scope, _MAIN_FIRST, None)):
        if problem is not None:
            raise RankFailed(f"{name_ranks([rank])} raised {problem}, in world.main_first().", rank)
