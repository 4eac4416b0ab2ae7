"""Collectives on any picklable object."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from abreast.comm import codec
from abreast.comm.channel import Channel
from abreast.comm.fingerprint import Call
from abreast.errors import ConfigError, call_site, whole_number

_BARRIER = Call("world.barrier()")


def check_rank(channel: Channel, name: str, rank: Any) -> int:
    number = whole_number(name, rank, least=0)
    if number >= channel.size:
        raise ConfigError(
            f"{name}={rank} at {call_site()} names no rank: the last is {channel.size - 1}."
        )
    return number


def barrier(channel: Channel) -> None:
    channel.enter(_BARRIER.name)
    channel.exchange(_BARRIER)


def gather(channel: Channel, obj: Any, dst: int | None = None) -> list[Any] | None:
    dst = None if dst is None else check_rank(channel, "dst", dst)
    name = "world.gather(obj)" if dst is None else f"world.gather(obj, dst={dst})"
    channel.enter(name)
    return channel.gather(Call(name), obj, dst=dst, users=True) or None


def broadcast(channel: Channel, obj: Any, src: int = 0) -> Any:
    src = check_rank(channel, "src", src)
    return _from(channel, f"world.broadcast(obj, src={src})", obj, src)


def scatter(channel: Channel, objs: Sequence[Any] | None, src: int = 0) -> Any:
    src = check_rank(channel, "src", src)
    name = f"world.scatter(objs, src={src})"
    offer: Any = None
    if channel.rank == src:
        if isinstance(objs, (str, bytes, dict)) or not hasattr(objs, "__getitem__"):
            offer = f"a {type(objs).__name__}"
        elif objs is not None:
            offer = list(map(_Parcel, objs)) if len(objs) == channel.size else f"{len(objs)} items"
    offer = _from(channel, name, offer, src)
    if isinstance(offer, str):
        raise ConfigError(
            f"{name} at {call_site()} needs a list with one item for each of the "
            f"{channel.size} ranks, but rank {src} passed {offer}."
        )
    own = offer[channel.rank]
    return own.content if channel.rank == src else codec.decode(own)


class _Parcel:
    """Arrives as bytes, so that a rank unpickles only what is meant for it."""

    def __init__(self, content: Any) -> None:
        self.content = content

    def __reduce__(self) -> tuple[Any, ...]:
        return bytes, (codec.encode(self.content),)


def _from(channel: Channel, name: str, obj: Any, src: int) -> Any:
    channel.enter(name)
    return channel.gather(Call(name), obj if channel.rank == src else None, users=True)[src]
