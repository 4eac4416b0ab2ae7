"""Notice that ranks are in different calls, before any of them uses the data.

Each call has a fingerprint of a few bytes that travels with its first round. All ranks see every
fingerprint that differs, so all reach the same verdict without another message.
"""

from __future__ import annotations

import hashlib
import struct
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from abreast.errors import OutOfStep, rank_table

# The call's number and digest, the batches done, the subgroup's tag and size, and the role. Then
# what may differ: a flag, and how many sums this rank has started on its communication stream.
_FINGERPRINT = struct.Struct("<Q8sQIIB?I")
BYTES = _FINGERPRINT.size
_ROLE, _FLAG = BYTES - 6, BYTES - 5
CALLER, ONLOOKER = 0, 1
"""An onlooker waits for all ranks, and meanwhile follows the rounds that subgroups make."""

pack = _FINGERPRINT.pack

_SAME_CALLS = """Every rank must make the same collective calls in the same order.
If one of these lines is under a condition such as `if world.is_main:`, move the call above it:

    mean_loss = world.mean(loss)
    if world.is_main:
        print(mean_loss)"""


class Call(NamedTuple):
    """What the ranks must agree on. The line it is called from is not among it."""

    name: str
    facts: tuple[tuple[str, str], ...] = ()
    """Pairs such as `("x['a']", "float32 (2, 3)")`."""
    advice: str = "Every rank must pass the same structure, shapes and dtypes."
    """What to do if the facts differ."""


class Account(NamedTuple):
    """One rank's side of a disagreement."""

    call: Call
    site: str
    batches: int
    forward_pass: int
    failure: Any = None
    """The exception that keeps this rank from its call, if any."""
    number: int = 0
    followed: int = 0
    """How many collectives it has made on a forecast, since the last round."""
    started: int = 0
    """How many buckets it has queued on its accelerator."""


class Disagreement(Exception):
    """The fingerprints of one round do not fit together. Every rank raises it in that round."""


@lru_cache(maxsize=256)
def digest(call: Call) -> bytes:
    return hashlib.blake2b(repr(call).encode(errors="replace"), digest_size=8).digest()


def check(fingerprints: Iterable[tuple[bytes, int]]) -> None:
    """Raise `Disagreement` unless these, each with its count of ranks, belong to one call.

    A subgroup's call is in order if all its ranks make it, and all others look on.
    """
    everyone = list(fingerprints)
    callers = [(theirs, n) for theirs, n in everyone if theirs[_ROLE] == CALLER] or everyone
    first = callers[0][0]
    is_complete = sum(n for _, n in callers) == _FINGERPRINT.unpack(first)[4]
    if not (is_complete and all(theirs[:_FLAG] == first[:_FLAG] for theirs, _ in callers)):
        raise Disagreement


def neutral(ranks: int) -> bytes:
    """Return a fingerprint for a round among `ranks` ranks that cannot disagree about it."""
    return pack(0, bytes(8), 0, 0, ranks, CALLER, False, 0)


def role(fingerprint: bytes) -> int:
    return fingerprint[_ROLE]


def flag(fingerprint: bytes) -> bool:
    return bool(fingerprint[_FLAG])


def started(fingerprint: bytes) -> int:
    return int(_FINGERPRINT.unpack(fingerprint)[-1])


def explain(number: int, accounts: Mapping[int, Account]) -> OutOfStep:
    """Return the error that says how the ranks differ at collective `number`."""

    def error(problem: str, column: Mapping[int, str], advice: str) -> OutOfStep:
        width = max(len(account.site) for account in accounts.values())
        rows = {rank: f"{accounts[rank].site:<{width}}  {text}" for rank, text in column.items()}
        return OutOfStep(f"{problem} at collective {number}.\n\n{rank_table(rows)}\n\n{advice}")

    names = {rank: account.call.name for rank, account in accounts.items()}
    call = next(iter(accounts.values())).call
    if len(set(names.values())) > 1:
        return error("the ranks made different calls", names, _SAME_CALLS)

    facts = {rank: dict(account.call.facts) for rank, account in accounts.items()}
    for subject in dict.fromkeys(subject for known in facts.values() for subject in known):
        column = {r: f"{subject}: {known.get(subject, 'absent')}" for r, known in facts.items()}
        if len(set(column.values())) > 1:
            return error(f"the ranks disagree in {call.name},", column, call.advice)
    if len({account.call for account in accounts.values()}) > 1:
        orders = {r: ", ".join(known)[:100] for r, known in facts.items()}
        return error(f"the ranks have different orders in {call.name},", orders, call.advice)

    places = {
        rank: f"{call.name} after {account.batches} batches, in pass {account.forward_pass}"
        for rank, account in accounts.items()
    }
    advice = "Every rank must take the same batches from its loaders, and loop over each alike."
    return error("the ranks are at different steps", places, advice)
