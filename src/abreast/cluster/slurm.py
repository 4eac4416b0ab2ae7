"""Expand Slurm's short notations for lists of hosts and of task counts."""

from __future__ import annotations

import re
from collections.abc import Iterator

from abreast.errors import ConfigError

_HOST = r"(?:[^\[\],\s]|\[[^\[\]]*\])+"
_RANGE = re.compile(r"\s*([0-9]{1,18})(?:-([0-9]{1,18}))?\s*")
_RUN = re.compile(r"\s*([0-9]{1,9})(?:\(x([0-9]{1,6})\))?\s*")

# Plain text, or what one pair of brackets holds: ranges, each with the width to pad to.
_Part = str | list[tuple[range, int]]


def hosts(host_list: str) -> Iterator[str]:
    """Return the names in a host list, in its order. A malformed list raises at once.

    Names are made on demand, so the first of a million costs no more than the first of two.

    >>> list(hosts("gpu[009-010,3],cpu7"))
    ['gpu009', 'gpu010', 'gpu3', 'cpu7']
    """
    patterns = re.findall(_HOST, host_list)
    if not patterns or re.sub(_HOST, "", host_list).replace(",", "").strip():
        raise ConfigError(f"{host_list!r} is not a host list such as 'gpu[01-04,07],cpu1'.")
    parsed = [_parse(pattern) for pattern in patterns]
    return (name for parts in parsed for name in _expand(parts))


def task_counts(counts: str) -> list[int]:
    """Return the number of tasks on each node.

    >>> task_counts("2(x3),1")
    [2, 2, 2, 1]
    """
    result: list[int] = []
    for run in counts.split(","):
        match = _RUN.fullmatch(run)
        if match is None:
            raise ConfigError(f"{counts!r} is not a list of task counts such as '2(x3),1'.")
        result += [int(match[1])] * int(match[2] or 1)
    return result


def _parse(pattern: str) -> list[_Part]:
    pieces = re.split(r"[\[\]]", pattern)
    return [
        [_parse_range(text, pattern) for text in piece.split(",")] if position % 2 else piece
        for position, piece in enumerate(pieces)
    ]


def _parse_range(text: str, pattern: str) -> tuple[range, int]:
    match = _RANGE.fullmatch(text)
    if match is not None:
        low, high = int(match[1]), int(match[2] or match[1])
        if low <= high:
            return range(low, high + 1), len(match[1])
    raise ConfigError(f"{text!r} in {pattern!r} is not a number or a rising range such as 01-04.")


def _expand(parts: list[_Part], prefix: str = "") -> Iterator[str]:
    if not parts:
        yield prefix
    elif isinstance(parts[0], str):
        yield from _expand(parts[1:], prefix + parts[0])
    else:
        for numbers, width in parts[0]:
            for number in numbers:
                yield from _expand(parts[1:], f"{prefix}{number:0{width}}")
