"""Run ranks as the terminal's own job."""

from __future__ import annotations

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager

from abreast.errors import ConfigError
from abreast.launch.supervisor import PREEMPTION_SIGNALS, Outcome, Supervisor


def supervise(supervisor: Supervisor, size: int) -> Outcome:
    try:
        with _signals_to(supervisor):
            return supervisor.run()
    except OSError as error:
        raise ConfigError(f"cannot start {size} processes: {error}") from error


@contextmanager
def _signals_to(supervisor: Supervisor) -> Iterator[None]:
    """Ranks have sessions of their own, so what the terminal sends reaches them through us."""

    def stop(number: int, frame: object) -> None:
        supervisor.stop(number)

    def suspend(number: int, frame: object) -> None:
        supervisor.signal_all(signal.SIGSTOP)
        os.kill(os.getpid(), signal.SIGSTOP)
        supervisor.signal_all(signal.SIGCONT)

    handlers = dict.fromkeys((signal.SIGINT, signal.SIGQUIT, *PREEMPTION_SIGNALS), stop)
    handlers[signal.SIGTSTP] = suspend
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # It is ignored under nohup.
        handlers[signal.SIGHUP] = stop
    before = {number: signal.signal(number, handler) for number, handler in handlers.items()}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, previous)
