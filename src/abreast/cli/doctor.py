"""Look at the launcher, devices, cores and shared memory, and try a real exchange."""

from __future__ import annotations

import argparse
import os
import time
import warnings
from typing import TYPE_CHECKING

from abreast.cli.arguments import at_least, seconds
from abreast.errors import AbreastWarning, ConfigError, RankFailed, Stalled
from abreast.launch import link
from abreast.launch.call import call_on_ranks
from abreast.launch.gpus import count_gpus
from abreast.launch.processes import Starter, spawn

if TYPE_CHECKING:
    from abreast.cluster.placement import Placement
    from abreast.insight.doctor.facts import Trial
    from abreast.insight.doctor.report import Report

# A launcher ends all ranks once one fails, so those with nothing to say wait for the one that has.
_SECONDS_TO_SPEAK = 3.0


def register(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Under a launcher, as in `srun abreast doctor`, it tests the whole job."
    parser.add_argument(
        "-n",
        type=at_least(2),
        help="without a launcher, how many processes to try (default: one per GPU, or 2)",
    )
    parser.add_argument(
        "--timeout",
        type=seconds,
        default=60.0,
        metavar="S",
        help="how many seconds to wait for a rank (default: 60)",
    )
    parser.set_defaults(execute=execute)


def execute(options: argparse.Namespace, start: Starter = spawn) -> int:
    from abreast.cluster.detect import detect
    from abreast.insight.doctor.report import without_trial

    try:
        placement = detect(os.environ)
    except ConfigError as error:
        return _show(without_trial(str(error)))
    if placement.size == 1:
        return _show(_examine_this_host(placement, options, start))
    if options.n is not None:
        raise ConfigError(f"the launcher has started {placement.size} processes: leave out -n")
    return _examine_the_job(placement, options.timeout)


def _examine_this_host(placement: Placement, options: argparse.Namespace, start: Starter) -> Report:
    from abreast.insight.doctor import report
    from abreast.insight.doctor.findings import Finding

    size = options.n or max(2, count_gpus(os.environ))
    launcher = [
        Finding("launcher", f"{placement.launcher}, so {size} processes are tried on this host"),
        *(Finding("launcher", text, "warning") for text in placement.warnings),
    ]
    try:
        trial = call_on_ranks(_take_part, [options.timeout], size, start)[0]
    except (RankFailed, OSError) as error:
        cause = error.__cause__
        problem = f"{type(cause).__name__}: {cause}" if cause else str(error)
        return report.after_failure(launcher, problem, is_network=False)
    return report.after_trial(launcher, trial, is_as_asked=options.n is not None)


def _examine_the_job(placement: Placement, timeout: float) -> int:
    from abreast.insight.doctor import report
    from abreast.insight.doctor.findings import Finding

    name = {"plain": "RANK and WORLD_SIZE"}.get(placement.launcher, placement.launcher)
    name = "abreast run" if link.is_supervised() else name
    try:
        trial = _take_part(timeout)
    except Exception as error:
        # Of what all ranks see, two speak: rank 0 may be the one that is lost.
        is_shared = isinstance(error, (RankFailed, Stalled))
        if is_shared and placement.rank > 1:
            time.sleep(_SECONDS_TO_SPEAK)
            return 1
        launcher = Finding("launcher", f"{name}: rank {placement.rank} of {placement.size}")
        problem = f"{type(error).__name__}: {error}"
        is_network = is_shared or isinstance(error, RuntimeError)
        return _show(report.after_failure([launcher], problem, is_network))
    # Rank 0's code alone, which a launcher passes on, so that none ends it before it has spoken.
    if placement.rank != 0:
        return 0
    return _show(report.after_trial([report.describe_job(name, trial)], trial, is_as_asked=True))


def _take_part(timeout: float) -> Trial:
    from abreast.insight.doctor.trial import run_trial
    from abreast.session import connect

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", AbreastWarning)
        connection = connect(timeout=timeout)
    return run_trial(connection, [str(w.message) for w in caught if w.category is AbreastWarning])


def _show(report: Report) -> int:
    print(report.text, flush=True)
    return report.code
