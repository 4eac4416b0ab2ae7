"""Read the arguments that the commands share."""

from __future__ import annotations

import argparse
import importlib.util
import os
import sys
from collections.abc import Callable

from abreast import settings
from abreast.errors import ConfigError


def at_least(least: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.strip().isdecimal() or int(text) < least:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number, {least} or more")
        return int(text)

    return parse


def seconds(text: str) -> float:
    try:
        return settings.seconds("it", text)
    except ConfigError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds above 0") from None


def add_task(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as `python -m` does"
    )
    parser.add_argument("script", nargs=argparse.REMAINDER, help="the script and its arguments")


def task_of(options: argparse.Namespace) -> list[str]:
    """Return what a `Supervisor` is to run."""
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
        example = f"abreast {options.command} -n 2 train.py"
        raise ConfigError(f"name a script or a module, as in `{example}`")
    if not os.path.isfile(words[0]):
        problem = "is a folder" if os.path.isdir(words[0]) else "does not exist"
        hint = "; leave out `python`" if words[0].startswith("python") and words[1:] else ""
        if options.command == "check" and words[0].isdecimal():
            hint = "; write the counts as `-n 1,3`"
        raise ConfigError(f"the script {words[0]!r} {problem}{hint}")
    return ["script", *words]
