"""The `abreast` command."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from importlib.metadata import PackageNotFoundError, version
from typing import NoReturn

from abreast.cli import run
from abreast.errors import ConfigError

_BAD_USAGE = 2


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(_BAD_USAGE, f"{self.prog}: {message} (see `{self.prog} --help`)\n")


def _version() -> str:
    try:
        return version("abreast")
    except PackageNotFoundError:
        return "(not installed)"


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _Parser(prog="abreast", description="Data-parallel training for PyTorch.")
    parser.add_argument("--version", action="version", version=f"abreast {_version()}")
    commands = parser.add_subparsers(dest="command", required=True)
    run.register(commands.add_parser("run", help=run.__doc__, description=run.__doc__))
    options = parser.parse_args(arguments)
    try:
        return int(options.execute(options))
    except ConfigError as error:
        print(f"abreast {options.command}: {error}", file=sys.stderr)
        return _BAD_USAGE
