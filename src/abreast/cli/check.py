"""Find out whether a script gives the same result at any number of processes."""

from __future__ import annotations

import argparse
import sys

from abreast.cli.arguments import add_task, at_least, seconds, task_of
from abreast.cli.foreground import supervise


def register(parser: argparse.ArgumentParser) -> None:
    parser.usage = (
        "abreast check [-n 1,3] [--steps K] [--timeout S] (script | -m module) [args ...]"
    )
    parser.add_argument(
        "-n",
        type=_counts,
        default=[1, 3],
        metavar="1,3",
        help="the numbers of processes; each is compared with the first (default: 1,3)",
    )
    parser.add_argument(
        "--steps",
        type=at_least(1),
        default=20,
        metavar="K",
        help="how many optimizer steps to compare (default: 20)",
    )
    parser.add_argument(
        "--timeout",
        type=seconds,
        default=300.0,
        metavar="S",
        help="fail if no step comes for this many seconds (default: 300)",
    )
    add_task(parser)
    parser.set_defaults(execute=execute)


def execute(options: argparse.Namespace) -> int:
    task = task_of(options)
    from abreast.insight.check.inquiry import check

    def say(text: str) -> None:
        print(f"abreast check: {text}", file=sys.stderr)

    answer = check(task, options.n, options.steps, options.timeout, say=say, supervise=supervise)
    print(answer.text)
    return answer.code


def _counts(text: str) -> list[int]:
    """Read a list of counts. A single one is compared with one process.

    >>> _counts("2, 3"), _counts("4")
    ([2, 3], [1, 4])
    """
    try:
        counts = [at_least(1)(word) for word in text.split(",")]
    except argparse.ArgumentTypeError:
        problem = f"{text!r} is not a list of whole numbers above 0, such as 1,3"
        raise argparse.ArgumentTypeError(problem) from None
    return counts if counts[1:] else [1, *counts]
