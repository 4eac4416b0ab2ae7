"""The program of a supervised rank: run the user's code, and report how it ended.

python -m abreast.launch.rank LINK (script PATH | module NAME | call DESCRIPTOR) ARGS...
"""

from __future__ import annotations

import faulthandler
import os
import runpy
import signal
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from types import ModuleType

from abreast.launch import link, private_files, solitude
from abreast.launch.garbage import put_off_full_collections
from abreast.launch.prompts import forward_input
from abreast.launch.report import pass_to_hook


def main(arguments: Sequence[str]) -> int:
    descriptor, kind, target, *rest = arguments
    link.attach(int(descriptor))
    for own in private_files.inherited() or ():
        os.set_inheritable(own, False)
    if link.STORE_SOCKET in os.environ:
        os.set_inheritable(int(os.environ[link.STORE_SOCKET]), False)
    # A shell starts background jobs with SIGINT ignored, but the supervisor relies on it.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    faulthandler.enable(all_threads=False)
    forward_input(os.environ["RANK"])
    try:
        if kind == "call":
            _call(int(target))
        else:
            sys.argv = [target, *rest]
            with nullcontext() if os.environ["WORLD_SIZE"] == "1" else solitude.watching():
                (_run_module if kind == "module" else _run_script)(target)
    except SystemExit as leaving:
        sys.last_value = leaving  # So that exit handlers can tell how the script ended.
        # Now, since the other ranks may notice and fail long before this interpreter is down.
        if isinstance(leaving.code, int):
            link.tell("exiting", (leaving.code % 256, ""))
        elif leaving.code is not None:
            link.tell("exiting", (1, str(leaving.code)))
        raise
    except BaseException as error:
        link.tell_raised(error)
        # The supervisor does the printing. Our own hook tells the other ranks.
        pass_to_hook(sys.excepthook, error)
        return 128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1
    return 0


def _run_module(name: str) -> None:
    sys.path.insert(0, os.getcwd())
    runpy.run_module(name, run_name="__main__", alter_sys=True)


def _run_script(path: str) -> None:
    # As `python` does. `runpy` would leave `__file__` relative, and drop the module before exit.
    sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
    module = sys.modules["__main__"] = ModuleType("__main__")
    module.__file__ = os.path.abspath(path)
    with open(path, "rb") as file:
        code = compile(file.read(), module.__file__, "exec", dont_inherit=True)
    exec(code, vars(module))


def _call(descriptor: int) -> None:
    from abreast.launch import payload  # Not at the top: a script has no need of cloudpickle.

    # All ranks share the file's offset, so each reads without moving it.
    size, task = os.fstat(descriptor).st_size, bytearray()
    while len(task) < size:
        task += os.pread(descriptor, size - len(task), len(task))
    os.close(descriptor)
    function, arguments = payload.unpack(task)
    link.tell("returned", payload.pack_result(function(*arguments)))


if __name__ == "__main__":
    # `-m` put the working directory first on the path, where `python train.py` would not.
    if not getattr(sys.flags, "safe_path", False):
        del sys.path[0]
    put_off_full_collections()
    sys.exit(main(sys.argv[1:]))
