"""The private socket on which a rank tells its supervisor how it is doing."""

from __future__ import annotations

import os
import pickle
import struct
import traceback
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Literal, NamedTuple

from abreast.launch.report import story_of_exception

PREEMPTED = 75
"""The exit code of a run that saved a checkpoint because it was asked to stop (`EX_TEMPFAIL`)."""

SECRET = "ABREAST_SECRET"
STORE_SOCKET = "ABREAST_STORE_SOCKET"
PRIVATE_FILES = "ABREAST_PRIVATE_FILES"
HAS_BAR = "ABREAST_HAS_BAR"
_LINK = "ABREAST_LINK"
_LENGTH = struct.Struct("Q")

Topic = Literal[
    "joining", "joined", "alone", "returned", "raised", "exiting", "progress", "log", "asking",
    "rescuing", "saved",
]  # fmt: skip


class Answer(NamedTuple):
    """The only thing that a supervisor sends back: a line of input, or None at its end."""

    line: str | None
    is_unattended: bool = False
    """Whether input ended because nobody is there, rather than by Ctrl-D or Ctrl-C."""


def attach(descriptor: int) -> None:
    """Make `descriptor` this process's link. Its children do not share it."""
    os.set_inheritable(descriptor, False)
    os.environ[_LINK] = f"{os.getpid()}:{descriptor}"


def is_supervised() -> bool:
    return os.environ.get(_LINK, "").startswith(f"{os.getpid()}:")


def tell(topic: Topic, content: Any = None) -> None:
    """Send the supervisor a message, if there is a supervisor."""
    if is_supervised():
        send(_descriptor(), (topic, content))


def ask(prompt: str) -> Answer:
    """Wait for the supervisor to show `prompt` and read a line."""
    tell("asking", prompt)
    received = bytearray()
    while data := os.read(_descriptor(), 2**16):
        received += data
        for answer in take_messages(received):
            return Answer(*answer)
    return Answer(None)


def send(descriptor: int, content: object) -> None:
    message = pickle.dumps(content)
    with suppress(ConnectionError), open(descriptor, "wb", closefd=False) as stream:
        stream.write(_LENGTH.pack(len(message)))
        stream.write(message)


def _descriptor() -> int:
    return int(os.environ[_LINK].partition(":")[2])


def tell_raised(error: BaseException) -> None:
    """Hand the supervisor an exception: in short, in full for the log, and as an object."""
    import cloudpickle  # Not at the top: the supervisor must start quickly.

    pickled = None
    with suppress(Exception):
        pickled = cloudpickle.dumps(error)
    whole = "".join(traceback.format_exception(error))
    tell("raised", (story_of_exception(error), whole, pickled))


def take_messages(received: bytearray) -> Iterator[Any]:
    """Remove the whole messages from the front of `received`, and yield them."""
    while len(received) >= _LENGTH.size:
        end = _LENGTH.size + _LENGTH.unpack_from(received)[0]
        if len(received) < end:
            return
        message = pickle.loads(received[_LENGTH.size : end])
        del received[:end]
        yield message
