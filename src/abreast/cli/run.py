"""Start a script on N local processes, and supervise them."""

from __future__ import annotations

import argparse
import os
import shlex
import sys
import tempfile
from contextlib import suppress
from functools import partial
from pathlib import Path

from abreast.cli.arguments import add_task, at_least, task_of
from abreast.cli.foreground import supervise
from abreast.cluster.detect import refuse_separate_pods, stated_numbers
from abreast.errors import ConfigError
from abreast.launch.gpus import count_gpus
from abreast.launch.processes import Starter, spawn
from abreast.launch.supervisor import Outcome, Supervisor
from abreast.runtime.log import in_our_name


def register(parser: argparse.ArgumentParser) -> None:
    parser.usage = (
        "abreast run -n N [--restarts K] [--log-dir D] [--trace F] (script | -m module) [args ...]"
    )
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
    parser.add_argument(
        "--trace",
        type=Path,
        metavar="F",
        help="write a timeline for Perfetto to F, and beside it a page on where the time went",
    )
    add_task(parser)
    parser.set_defaults(execute=execute)


def execute(options: argparse.Namespace, start: Starter = spawn) -> int:
    task = task_of(options)
    refuse_separate_pods(os.environ)
    log_dir = _log_dir(options.log_dir, options.n) if options.log_dir else None
    _notice_outer_launcher(log_dir)
    for attempt in range(options.restarts + 1):
        if attempt:
            _say(f"starting again ({attempt} of {options.restarts}).", log_dir)
        if options.trace is None:
            outcome = _attempt(task, options.n, log_dir, start)
        else:
            outcome = _traced_attempt(task, options, log_dir, start, attempt)
        if _is_final(outcome):
            break
    return outcome.code


def _notice_outer_launcher(log_dir: Path | None) -> None:
    """It may be meant, as in a sweep. Variables that make no sense are replaced in any case."""
    with suppress(ConfigError):
        outer = stated_numbers(os.environ)
        if outer.size > 1 and outer.rank == 1:
            _say(
                f"another launcher has started `abreast run` {outer.size} times, so these are "
                f"{outer.size} separate jobs. For one job, have it start `python` in place of "
                "`abreast run`, once for each rank.",
                log_dir,
            )


def _is_final(outcome: Outcome) -> bool:
    return outcome.code == 0 or outcome.stopped


def _attempt(task: list[str], size: int, log_dir: Path | None, start: Starter) -> Outcome:
    tell = partial(_say, log_dir=log_dir)
    outcome = supervise(Supervisor(task, size, log_dir=log_dir, start=start, tell_early=tell), size)
    if outcome.report:
        _say(outcome.report, log_dir)
    return outcome


def _traced_attempt(
    task: list[str], options: argparse.Namespace, log_dir: Path | None, start: Starter, attempt: int
) -> Outcome:
    from abreast.insight.trace.tracing import Tracing, destination

    path = destination(options.trace)
    with tempfile.TemporaryDirectory(prefix="trace-", ignore_cleanup_errors=True) as folder:
        tracing = Tracing(folder, options.n, shlex.join(task[1:]), start)
        outcome = _attempt(task, options.n, log_dir, tracing.start)
        if not _is_final(outcome) and attempt < options.restarts:
            path = path.with_name(f"{path.stem}-attempt{attempt + 1}{path.suffix}")
        _say(tracing.write(path, outcome.report), log_dir)
    return outcome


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
