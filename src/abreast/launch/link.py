"""The private pipe on which a rank tells its supervisor how it is doing."""

from __future__ import annotations

import os
import pickle
import struct
import traceback
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Literal

import cloudpickle

from abreast.launch.report import story_of_exception

PREEMPTED = 75
"""The exit code of a run that saved a checkpoint because it was asked to stop (`EX_TEMPFAIL`)."""

SECRET = "ABREAST_SECRET"
STORE_SOCKET = "ABREAST_STORE_SOCKET"
_LINK = "ABREAST_LINK"
_LENGTH = struct.Struct("Q")

Topic = Literal["joining", "joined", "returned", "raised", "exiting"]


def attach(descriptor: int) -> None:
    """Make `descriptor` this process's link. Its children do not share it."""
    os.set_inheritable(descriptor, False)
    os.environ[_LINK] = f"{os.getpid()}:{descriptor}"


def is_supervised() -> bool:
    return os.environ.get(_LINK, "").startswith(f"{os.getpid()}:")


def tell(topic: Topic, content: Any = None) -> None:
    """Send the supervisor a message, if there is a supervisor."""
    if is_supervised():
        message = pickle.dumps((topic, content))
        descriptor = int(os.environ[_LINK].partition(":")[2])
        with suppress(BrokenPipeError), open(descriptor, "wb", closefd=False) as pipe:
            pipe.write(_LENGTH.pack(len(message)))
            pipe.write(message)


def tell_raised(error: BaseException) -> None:
    """Hand the supervisor an exception: in short, in full for the log, and as an object."""
    pickled = None
    with suppress(Exception):
        pickled = cloudpickle.dumps(error)
    whole = "".join(traceback.format_exception(error))
    tell("raised", (story_of_exception(error), whole, pickled))


def take_messages(received: bytearray) -> Iterator[tuple[Topic, Any]]:
    """Remove the whole messages from the front of `received`, and yield them."""
    while len(received) >= _LENGTH.size:
        end = _LENGTH.size + _LENGTH.unpack_from(received)[0]
        if len(received) < end:
            return
        message = pickle.loads(received[_LENGTH.size : end])
        del received[:end]
        yield message
