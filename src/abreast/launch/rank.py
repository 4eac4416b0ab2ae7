"""The program of a supervised rank: run the user's code, and report how it ended.

python -m abreast.launch.rank LINK (script PATH | module NAME | call DESCRIPTOR) ARGS...
"""

from __future__ import annotations

import faulthandler
import os
import pickle
import runpy
import signal
import sys
import traceback
from collections.abc import Sequence
from contextlib import suppress

import cloudpickle

from abreast.launch import link
from abreast.launch.report import story_of_exception


def main(arguments: Sequence[str]) -> int:
    descriptor, kind, target, *rest = arguments
    link.attach(int(descriptor))
    if link.STORE_SOCKET in os.environ:
        os.set_inheritable(int(os.environ[link.STORE_SOCKET]), False)
    # A shell starts background jobs with SIGINT ignored, but the supervisor relies on it.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    faulthandler.enable(all_threads=False)
    try:
        if kind == "call":
            _call(int(target))
        elif kind == "module":
            sys.argv = [target, *rest]
            sys.path.insert(0, os.getcwd())
            runpy.run_module(target, run_name="__main__", alter_sys=True)
        else:
            sys.argv = [target, *rest]
            sys.path.insert(0, os.path.dirname(os.path.realpath(target)))
            runpy.run_path(target, run_name="__main__")
    except SystemExit:
        raise
    except BaseException as error:
        _report(error)
        return 128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1
    return 0


def _call(descriptor: int) -> None:
    # All ranks share the file's offset, so each reads without moving it.
    size, task = os.fstat(descriptor).st_size, bytearray()
    while len(task) < size:
        task += os.pread(descriptor, size - len(task), len(task))
    os.close(descriptor)
    sys.path[:], call = pickle.loads(task)
    function, arguments = pickle.loads(call)
    link.tell("returned", cloudpickle.dumps(function(*arguments)))


def _report(error: BaseException) -> None:
    pickled = None
    with suppress(Exception):
        pickled = cloudpickle.dumps(error)
    whole = "".join(traceback.format_exception(error))
    link.tell("raised", (story_of_exception(error), whole, pickled))
    # The supervisor does the printing. Other hooks still hear of it: ours tells the other ranks.
    if sys.excepthook is not sys.__excepthook__:
        sys.excepthook(type(error), error, error.__traceback__)


if __name__ == "__main__":
    # `-m` put the working directory first on the path, where `python train.py` would not.
    if not getattr(sys.flags, "safe_path", False):
        del sys.path[0]
    sys.exit(main(sys.argv[1:]))
