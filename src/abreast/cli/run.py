"""Start a script on N local processes, and supervise them."""

from __future__ import annotations

import argparse
import importlib.util
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from abreast.cluster.cores import available_cores
from abreast.errors import ConfigError
from abreast.launch.gpus import count_gpus
from abreast.launch.report import in_our_name
from abreast.launch.supervisor import PREEMPTION_SIGNALS, Supervisor


def register(parser: argparse.ArgumentParser) -> None:
    parser.usage = "abreast run -n N [--restarts K] [--log-dir D] (script | -m module) [args ...]"
    parser.add_argument(
        "-n",
        type=_process_count,
        required=True,
        help="how many processes; `auto` is one per GPU, else one per core",
    )
    parser.add_argument(
        "--restarts",
        type=_at_least(0),
        default=0,
        metavar="K",
        help="start a failed run again, at most K times",
    )
    parser.add_argument(
        "--log-dir", type=Path, metavar="D", help="keep each rank's whole output in D/rank<N>.log"
    )
    parser.add_argument(
        "-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as `python -m` does"
    )
    parser.add_argument("script", nargs=argparse.REMAINDER, help="the script and its arguments")
    parser.set_defaults(execute=execute)


def execute(options: argparse.Namespace) -> int:
    task = _task(options)
    log_dir = _log_dir(options.log_dir, options.n) if options.log_dir else None
    attempt = 0
    while True:
        supervisor = Supervisor(task, options.n, log_dir=log_dir)
        try:
            with _signals_to(supervisor):
                outcome = supervisor.run()
        except OSError as error:
            raise ConfigError(f"cannot start {options.n} processes: {error}") from error
        if outcome.report:
            _say(outcome.report, log_dir)
        if outcome.code == 0 or outcome.stopped or attempt == options.restarts:
            return outcome.code
        attempt += 1
        _say(f"starting again ({attempt} of {options.restarts}).", log_dir)


def _say(text: str, log_dir: Path | None) -> None:
    with suppress(OSError):  # The terminal may be what has gone.
        print(in_our_name(text), file=sys.stderr)
    if log_dir is not None:
        with suppress(OSError), (log_dir / "report.log").open("a", errors="replace") as log:
            print(in_our_name(text), file=log)


def _at_least(least: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.strip().isdecimal() or int(text) < least:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number, {least} or more")
        return int(text)

    return parse


def _process_count(text: str) -> int:
    if text.strip().lower() == "auto":
        return count_gpus(os.environ) or available_cores()
    return _at_least(1)(text)


def _task(options: argparse.Namespace) -> list[str]:
    if options.module:
        if options.module[0].endswith(".py") and os.path.isfile(options.module[0]):
            raise ConfigError(f"{options.module[0]!r} is a script: leave out `-m`")
        # Only the top package: looking inside it would import it here, and torch with it.
        package = options.module[0].partition(".")[0]
        sys.path.insert(0, os.getcwd())
        if not package or importlib.util.find_spec(package) is None:
            raise ConfigError(f"there is no module named {options.module[0]!r}")
        return ["module", *options.module, *options.script]
    words = options.script[1:] if options.script[:1] == ["--"] else options.script
    if not words:
        raise ConfigError("name a script or a module, as in `abreast run -n 2 train.py`")
    if not os.path.isfile(words[0]):
        problem = "is a folder" if os.path.isdir(words[0]) else "does not exist"
        hint = "; leave out `python`" if words[0].startswith("python") and words[1:] else ""
        raise ConfigError(f"the script {words[0]!r} {problem}{hint}")
    return ["script", *words]


def _log_dir(typed: Path, size: int) -> Path:
    folder = typed.expanduser()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for rank in range(size):
            (folder / f"rank{rank}.log").touch()
    except OSError as error:
        raise ConfigError(f"cannot write logs in {str(typed)!r}: {error.strerror}") from error
    return folder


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
