"""Run a function on N ranks, from a notebook or a test."""

from __future__ import annotations

import pickle
import signal
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from abreast.errors import ConfigError, OutOfStep, RankFailed, Stalled, name_ranks, whole_number
from abreast.launch.link import PREEMPTED
from abreast.launch.processes import Starter, spawn
from abreast.launch.streams import open_standard_streams

_Result = TypeVar("_Result")


def launch(fn: Callable[..., _Result], *args: Any, n: int) -> list[_Result]:
    """Call `fn(*args)` in `n` new processes, and return what each returned, in rank order.

    `fn` calls `abreast.init()` itself. If a rank fails, all are ended, and `RankFailed` is
    raised from that rank's own exception.
    """
    return call_on_ranks(fn, args, n, spawn)


def call_on_ranks(
    function: Callable[..., _Result], arguments: Sequence[Any], n: int, start: Starter
) -> list[_Result]:
    """Do what `launch` does, in processes that `start` provides."""
    size = whole_number("n", n, least=1)
    if not callable(function):
        raise ConfigError(f"abreast.launch takes a function to call, not {function!r}.")
    # Not at the top: every rank and every `abreast run` imports this module, and needs none.
    import tempfile

    from abreast.launch.payload import pack
    from abreast.launch.supervisor import Supervisor

    open_standard_streams()
    payload = pack(function, arguments)
    with tempfile.TemporaryFile() as task:
        task.write(payload)
        task.flush()
        descriptor = task.fileno()
        supervisor = Supervisor(
            ["call", str(descriptor)], size, descriptors=[descriptor], start=start
        )
        outcome = supervisor.run()

    if outcome.stopped and outcome.code == 128 + signal.SIGINT:
        raise KeyboardInterrupt
    if outcome.code == PREEMPTED:
        how = ", and saved a checkpoint first" if supervisor.is_saved else ""
        raise RankFailed(f"the run was asked to stop{how}. {outcome.report}".rstrip())
    if outcome.code:
        cause = None
        if outcome.culprit is not None and (pickled := supervisor.ranks[outcome.culprit].exception):
            with suppress(Exception):
                cause = pickle.loads(pickled)
        blamed = None if isinstance(cause, (OutOfStep, Stalled)) else outcome.culprit
        if isinstance(cause, RankFailed) and cause.rank is not None:
            blamed = cause.rank
        raise RankFailed(outcome.report, blamed) from cause
    if silent := [number for number, rank in enumerate(supervisor.ranks) if rank.result is None]:
        raise RankFailed(f"{name_ranks(silent)} exited before returning a value.", silent[0])
    return [pickle.loads(rank.result or b"") for rank in supervisor.ranks]
