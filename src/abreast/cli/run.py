"""Start a script on N local processes, and supervise them."""

from __future__ import annotations

import argparse
import os
import sys
from contextlib import suppress
from pathlib import Path

from abreast.cli.arguments import add_task, at_least, task_of
from abreast.cli.foreground import supervise
from abreast.errors import ConfigError
from abreast.launch.gpus import count_gpus
from abreast.launch.report import in_our_name
from abreast.launch.supervisor import Supervisor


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
        type=at_least(0),
        default=0,
        metavar="K",
        help="start a failed run again, at most K times",
    )
    parser.add_argument(
        "--log-dir", type=Path, metavar="D", help="keep each rank's whole output in D/rank<N>.log"
    )
    add_task(parser)
    parser.set_defaults(execute=execute)


def execute(options: argparse.Namespace) -> int:
    task = task_of(options)
    log_dir = _log_dir(options.log_dir, options.n) if options.log_dir else None
    attempt = 0
    while True:
        outcome = supervise(Supervisor(task, options.n, log_dir=log_dir), options.n)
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


def _process_count(text: str) -> int:
    if text.strip().lower() == "auto":
        from abreast.cluster.cores import available_cores

        return count_gpus(os.environ) or available_cores()
    return at_least(1)(text)


def _log_dir(typed: Path, size: int) -> Path:
    folder = typed.expanduser()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for rank in range(size):
            (folder / f"rank{rank}.log").touch()
    except OSError as error:
        raise ConfigError(f"cannot write logs in {str(typed)!r}: {error.strerror}") from error
    return folder
