"""The places where abreast looks into the interpreter, each with the reason why it must."""

from __future__ import annotations

import ast
import dis
import gc
import inspect
import linecache
import secrets
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from itertools import compress, pairwise
from multiprocessing import connection
from types import FrameType
from typing import Any, NamedTuple


def is_unpacking(frame: FrameType | None) -> bool:
    """Say whether `frame` is at `x, y = ...`.

    To an iterable, that looks the same as a loop. `x, y = batch` would even work by luck where a
    rank has two pieces, and give a wrong result.
    """
    return _instruction(frame) in ("UNPACK_SEQUENCE", "UNPACK_EX")


def is_breaking(frame: FrameType | None) -> bool:
    """Say whether `frame` drops an iterator because of `break` or `return`.

    A generator is closed in the same way when an exception passes. After a `break` the other
    ranks must be told at once, but of an exception they should hear first.
    """
    return _instruction(frame) in ("POP_TOP", "POP_ITER")


def is_looping(frame: FrameType | None) -> bool:
    """Say whether `frame` asks for an item in a `for` statement, rather than by `next`."""
    return _instruction(frame) == "FOR_ITER"


def _instruction(frame: FrameType | None) -> str | None:
    return frame and dis.opname[frame.f_code.co_code[frame.f_lasti]]


class Lines(NamedTuple):
    file: str
    numbers: range

    def is_running(self) -> bool:
        """Say whether one of them has led to this call."""
        stack = traceback.walk_stack(sys._getframe())
        return any(f.f_code.co_filename == self.file and line in self.numbers for f, line in stack)


def loop_entered_by(frame: FrameType) -> Lines | None:
    """Return the loop whose head `frame` is at, or is assigning something just above.

    Nothing else tells what a script does once, after a restore, from what it does in every epoch.
    """
    file, line = frame.f_code.co_filename, frame.f_lineno
    try:
        tree = ast.parse("".join(linecache.getlines(file, frame.f_globals)))
    except SyntaxError:  # It has been edited since it was loaded.
        return None
    blocks = (x for node in ast.walk(tree) for _, x in ast.iter_fields(node) if type(x) is list)
    for above, loop in (pair for block in blocks for pair in pairwise([None, *block])):
        if isinstance(loop, (ast.For, ast.While)):
            first = above.lineno if isinstance(above, ast.Assign) else loop.lineno
            head = loop.iter if isinstance(loop, ast.For) else loop.test
            if first <= line <= (head.end_lineno or 0):
                return Lines(file, range(loop.lineno, (loop.end_lineno or 0) + 1))
    return None


def reads_argument(function: Any, position: int) -> bool:
    """Say whether `function` ever looks at the argument in this position.

    Lightning hands every hook the batch and the outputs. To gather them for hooks that ignore them,
    as the progress bar does, would cost more than the step.
    """
    code = getattr(inspect.unwrap(function), "__code__", None)
    if code is None:
        return True
    position += inspect.ismethod(function)
    name = code.co_varnames[min(position, code.co_argcount + code.co_kwonlyargcount)]
    loaded = (i.argval for i in dis.get_instructions(code) if "LOAD_FAST" in i.opname)
    return name in code.co_cellvars or any(
        name in (names if isinstance(names, tuple) else (names,)) for names in loaded
    )


def attributes_added_to(function: Callable[..., Any]) -> Iterator[str]:
    """Yield the attributes to which `function` applies `+=`.

    By its values alone, a sum over one rank's pieces looks like an attribute that is just set.
    """
    is_sum = False
    for instruction in dis.get_instructions(inspect.unwrap(function)):
        if is_sum and instruction.opname == "STORE_ATTR":
            yield instruction.argval
        if instruction.opname not in ("SWAP", "ROT_TWO", "EXTENDED_ARG"):
            is_sum = instruction.argrepr == "+=" or instruction.opname == "INPLACE_ADD"


def argument_of_caller(function: Callable[..., Any], name: str) -> Any:
    """Return an argument of the innermost call of `function` that is under way.

    `F.l1_loss` does not hand its `weight` to a `TorchFunctionMode`, which would compute without.
    """
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code is not function.__code__:
        frame = frame.f_back
    return frame and frame.f_locals.get(name)


def instances_of(kinds: tuple[type, ...]) -> list[Any]:
    """Return all live objects of these classes. It takes as long as many a step.

    torch has no hook for the making of an optimizer, of a model under FSDP, or of a copy of a
    module. By the time that one shows itself, its first gradient or its bits are already wrong.
    """
    # Not `isinstance`, which asks proxies for their class and wakes lazy modules.
    classes = list(kinds)
    for known in classes:
        classes += type.__subclasses__(known)
    objects = gc.get_objects()
    return list(compress(objects, map(set(classes).__contains__, map(type, objects))))


def use_sockets_without_files() -> None:
    """In a loader worker on Linux, make multiprocessing listen on abstract sockets.

    It has no setting for that, and a worker that is killed would leave a `pymp-*` folder behind
    with the socket over which its tensors reach the rank. An abstract one vanishes with its
    process, and multiprocessing still asks whoever connects for the rank's key.
    """
    with_file = vars(connection)["arbitrary_address"]
    vars(connection)["arbitrary_address"] = lambda family: (
        f"\0abreast-{secrets.token_hex(16)}" if family == "AF_UNIX" else with_file(family)
    )


def before_thread_pools_end(function: Callable[[], None]) -> None:
    """Call `function` as Python exits, while asyncio can still look up a host's name.

    That takes a thread pool, and pools are shut down before threads are joined or `atexit` runs.
    """
    import concurrent.futures.thread  # noqa: F401  It registers first, and so is called last.

    threading._register_atexit(function)  # type: ignore[attr-defined]
