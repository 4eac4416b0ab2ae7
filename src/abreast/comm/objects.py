"""Collectives on any picklable object. Each rank gets only the bytes that are meant for it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from abreast.comm import codec
from abreast.comm.fingerprint import Call
from abreast.comm.group import Group
from abreast.comm.scope import Scope
from abreast.errors import ConfigError, call_site, name_ranks, whole_number

_BARRIER = Call("world.barrier()")


class _Unsendable(NamedTuple):
    """Travels in place of what cannot be sent, so that all ranks raise."""

    problem: str


def all_gather(group: Group, call: Call, value: Any) -> list[Any]:
    """Return each rank's object. This rank's own is not copied."""
    if group.size == 1:
        return [value]
    payload = _pickle(group, value)
    is_unsendable = isinstance(payload, _Unsendable)
    if isinstance(payload, _Unsendable):
        value, payload = payload, group.signer.dumps(payload)
    payloads, is_unsendable = group.all_gather_bytes(call, payload, is_unsendable)
    values = [value if r == group.rank else group.signer.loads(p) for r, p in enumerate(payloads)]
    if is_unsendable:
        _require_sendable(call, values)
    return values


def gather(group: Group, call: Call, value: Any, dst: int | None) -> list[Any]:
    """Return each rank's object on `dst`, and an empty list elsewhere. None stands for all."""
    if dst is None or group.size == 1:
        return all_gather(group, call, value)
    payload = b"" if group.rank == dst else _pickle(group, value)
    lengths = list(group.agree(call, _length(payload)).by_rank().values())
    _require_sendable(call, lengths)
    buffers = [_buffer(length) for length in lengths if group.rank == dst]
    group.gather(None, _as_tensor(payload), buffers, dst)
    return [value if r == dst else _unpickle(group, b) for r, b in enumerate(buffers)]


def broadcast(group: Group, call: Call, value: Any, src: int = 0) -> Any:
    """Return the object of rank `src`."""
    if group.size == 1:
        return value
    payload = _pickle(group, value) if group.rank == src else b""
    lengths = list(group.agree(call, _length(payload)).by_rank().values())
    _require_sendable(call, lengths)
    buffer = _as_tensor(payload) if group.rank == src else _buffer(lengths[src])
    if len(buffer):
        group.broadcast(None, [buffer], src)
    return value if group.rank == src else _unpickle(group, buffer)


def scatter(group: Group, call: Call, values: Sequence[Any] | _Unsendable, src: int) -> Any:
    """Return this rank's entry of the list that rank `src` has."""
    payloads: list[bytes | _Unsendable] = []
    if isinstance(values, _Unsendable):
        payloads = [values]
    elif group.rank == src:
        payloads = [b"" if r == src else _pickle(group, value) for r, value in enumerate(values)]
    lengths = group.agree(call, list(map(_length, payloads))).by_rank()[src]
    for length in lengths:
        _require_sendable(call, [length], first=src)
    own = _buffer(lengths[group.rank])
    group.scatter(None, list(map(_as_tensor, payloads)), own, src)
    return values[src] if group.rank == src else _unpickle(group, own)


# The World's


def check_rank(scope: Scope, name: str, rank: Any) -> int:
    number = whole_number(name, rank, least=0)
    if number >= scope.size:
        raise ConfigError(
            f"{name}={rank} at {call_site()} names no rank: the last is {scope.size - 1}."
        )
    return number


def rehearse(scope: Scope, call: Call, value: Any) -> None:
    """In one process, refuse an object of the user's that could not be sent among several."""
    if scope.size == 1 and not scope.alone:
        _require_sendable(call, [_pickle(scope.world, value)])


def world_barrier(scope: Scope) -> None:
    scope.enter(_BARRIER.name).barrier(_BARRIER)


def world_gather(scope: Scope, obj: Any, dst: int | None) -> list[Any] | None:
    dst = None if dst is None else check_rank(scope, "dst", dst)
    call = Call("world.gather(obj)" if dst is None else f"world.gather(obj, dst={dst})")
    group = scope.enter(call.name)
    rehearse(scope, call, obj)
    return gather(group, call, obj, dst) or None


def world_broadcast(scope: Scope, obj: Any, src: int) -> Any:
    src = check_rank(scope, "src", src)
    call = Call(f"world.broadcast(obj, src={src})")
    group = scope.enter(call.name)
    rehearse(scope, call, obj)
    return broadcast(group, call, obj, src)


def world_scatter(scope: Scope, objs: Any, src: int) -> Any:
    src = check_rank(scope, "src", src)
    call = Call(f"world.scatter(objs, src={src})")
    group = scope.enter(call.name)
    if group.rank != src:
        return scatter(group, call, (), src)
    is_list = hasattr(objs, "__getitem__") and not isinstance(objs, (str, bytes, dict))
    if is_list and len(objs) == group.size:
        rehearse(scope, call, objs := list(objs))
        return scatter(group, call, objs, src)
    passed = f"{len(objs)} items" if is_list else f"a {type(objs).__name__}"
    problem = (
        f"needs a list with one item for each of the {group.size} ranks, but {{}} passed {passed}."
    )
    return scatter(group, call, _Unsendable(problem), src)


def _pickle(group: Group, value: Any) -> bytes | _Unsendable:
    try:
        return group.signer.dumps(value)
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        return _Unsendable(f"cannot send what {{}} has, because it cannot be pickled ({cause}).")


def _unpickle(group: Group, buffer: Tensor) -> Any:
    return group.signer.loads(codec.raw(buffer))


def _length(payload: bytes | _Unsendable) -> int | _Unsendable:
    return payload if isinstance(payload, _Unsendable) else len(payload)


def _buffer(length: int) -> Tensor:
    return torch.empty(length, dtype=torch.uint8, device="cpu")


def _as_tensor(payload: bytes | _Unsendable) -> Tensor:
    assert isinstance(payload, bytes)
    return codec.from_raw(payload, torch.uint8, (len(payload),))


def _require_sendable(call: Call, sent: Sequence[Any], first: int = 0) -> None:
    for rank, theirs in enumerate(sent, first):
        if isinstance(theirs, _Unsendable):
            problem = theirs.problem.replace("{}", name_ranks([rank]), 1)
            raise ConfigError(f"{call.name} at {call_site()} {problem}")
