"""The `abreast` command. Each part imports what is slow to load only once it is needed."""

from __future__ import annotations

import argparse
import signal
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from abreast.cli import check, checkpoints, doctor, run
from abreast.errors import ConfigError
from abreast.launch.streams import open_standard_streams

_BAD_USAGE = 2


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(_BAD_USAGE, f"{self.prog}: {message} (see `{self.prog} --help`)\n")


class _ShowVersion(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> NoReturn:
        from importlib.metadata import PackageNotFoundError, version

        try:
            print(f"abreast {version('abreast')}")
        except PackageNotFoundError:
            print("abreast (not installed)")
        parser.exit()


def main(arguments: Sequence[str] | None = None) -> int:
    open_standard_streams()
    parser = _Parser(prog="abreast", description="Data-parallel training for PyTorch.")
    parser.add_argument("--version", action=_ShowVersion, nargs=0, help="show the version")
    commands = parser.add_subparsers(dest="command", required=True)
    parts = {"run": run, "check": check, "doctor": doctor, "checkpoints": checkpoints}
    for name, part in parts.items():
        part.register(commands.add_parser(name, help=part.__doc__, description=part.__doc__))
    options = parser.parse_args(arguments)
    try:
        return int(options.execute(options))
    except ConfigError as error:
        print(f"abreast {options.command}: {error}", file=sys.stderr)
        return _BAD_USAGE
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
