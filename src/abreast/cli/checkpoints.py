"""List the checkpoints in a directory or under a URL."""

from __future__ import annotations

import argparse
import json
import sys
from datetime import datetime, timezone
from pathlib import Path
from typing import TYPE_CHECKING, Any

from abreast.errors import ConfigError

if TYPE_CHECKING:
    from abreast.checkpoint.listing import Listed

_UNITS_OF_TIME = (("d", 86400), ("h", 3600), ("min", 60))
_UNITS_OF_SIZE = (("TB", 10**12), ("GB", 10**9), ("MB", 10**6), ("kB", 10**3))


def register(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("directory", metavar="DIR", help="a path, or a URL that fsspec knows")
    parser.add_argument(
        "--verify",
        action="store_true",
        help="read every file and check its sum; the exit code is 1 if any is damaged",
    )
    parser.add_argument(
        "--storage-options",
        metavar="JSON",
        help="arguments for the URL's file system; leave secrets to its own variables",
    )
    parser.set_defaults(execute=execute)


def execute(options: argparse.Namespace) -> int:
    from abreast.checkpoint.listing import list_checkpoints
    from abreast.checkpoint.places import locate

    place = locate(options.directory, _parse(options.storage_options))
    if isinstance(place, Path) and not (place := place.expanduser()).is_dir():
        raise ConfigError(f"{str(place)!r} is not a directory.")
    try:
        rows = list(list_checkpoints(place, verifies=options.verify))
    except OSError as error:
        print(f"abreast checkpoints: {place} cannot be read: {error.strerror}.", file=sys.stderr)
        return 1
    if not rows:
        print(f"abreast checkpoints: there are none in {place}.", file=sys.stderr)
        return int(options.verify)
    table = [
        ["name", "step", "age", "size", "kind", ""],
        *(_cells(row, options.verify) for row in rows),
    ]
    widths = [max(len(line[column]) for line in table) for column in range(6)]
    for line in table:
        cells = (
            f"{cell:{side}{width}}"
            for cell, side, width in zip(line, "<>>><<", widths, strict=True)
        )
        print("  ".join(cells).rstrip())
    return int(options.verify and any(row.problem for row in rows))


def _cells(listed: Listed, is_verified: bool) -> list[str]:
    if (manifest := listed.manifest) is None:
        return [listed.name, "-", "-", "-", "-", listed.problem]
    label = manifest.label
    size = sum(file.get("bytes", 0) for file in manifest.files.values())
    notes = ["ok"] * is_verified + ["its parameters are not finite"] * (label.finite is False)
    return [
        listed.name,
        "-" if label.step is None else str(label.step),
        _age(manifest.created),
        _in_units(size, _UNITS_OF_SIZE, "B"),
        listed.kind,
        listed.problem or ", but ".join(notes),
    ]


def _age(created: str) -> str:
    try:
        seconds = (datetime.now(timezone.utc) - datetime.fromisoformat(created)).total_seconds()
    except (TypeError, ValueError):
        return "-"
    return _in_units(max(seconds, 0), _UNITS_OF_TIME, "s")


def _in_units(number: float, units: tuple[tuple[str, int], ...], smallest: str) -> str:
    """
    >>> _in_units(5400, _UNITS_OF_TIME, "s"), _in_units(999, _UNITS_OF_SIZE, "B")
    ('1.5 h', '999 B')
    """
    for unit, worth in units:
        if number >= worth:
            return f"{number / worth:.1f} {unit}"
    return f"{number:.0f} {smallest}"


def _parse(text: str | None) -> Any:
    try:
        return None if text is None else json.loads(text)
    except ValueError:
        example = '{"endpoint_url": "https://storage.example"}'
        raise ConfigError(f"--storage-options takes JSON, such as '{example}'.") from None
