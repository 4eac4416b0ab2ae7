"""Pack a call for other processes, with what they need to show its source."""

from __future__ import annotations

import io
import linecache
import marshal
import os
import pickle
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from types import CodeType
from typing import Any

import cloudpickle

from abreast.errors import ConfigError


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """cloudpickle erases the file name of code that it sends, and reports need it."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.cells: dict[str, list[str]] = {}
        """The source of code that has no file."""

    def reducer_override(self, obj: object) -> Any:
        if isinstance(obj, CodeType):
            if not os.path.exists(obj.co_filename):
                name = _name_of_cell(obj.co_filename)
                self.cells[name] = linecache.getlines(obj.co_filename)
                obj = _renamed(obj, name)
            return marshal.loads, (marshal.dumps(obj),)
        if (type(obj).__module__, type(obj).__name__) == ("abreast.world", "World"):
            raise TypeError("they use this process's World, and a rank calls `abreast.init()`")
        return super().reducer_override(obj)


def _name_of_cell(file_name: str) -> str:
    """Return what IPython's own tracebacks say, as `Cell In[3]`, in place of a made-up path."""
    with suppress(KeyError, AttributeError, TypeError):
        return " ".join(sys.modules["IPython"].get_ipython().compile.format_code_name(file_name))
    return file_name


def _renamed(code: CodeType, name: str) -> CodeType:
    inner = tuple(_renamed(c, name) if isinstance(c, CodeType) else c for c in code.co_consts)
    return code.replace(co_filename=name, co_consts=inner)


def pack(function: Callable[..., Any], arguments: Sequence[Any]) -> bytes:
    """Return the import path, command line, source of notebook cells and call, for `unpack`."""
    call = io.BytesIO()
    pickler = _Pickler(call)
    try:
        pickler.dump((function, arguments))
    except Exception as error:
        raise ConfigError(
            f"the function or its arguments cannot be sent to other processes: {error}. "
            "Create such objects inside the function."
        ) from error
    return pickle.dumps((sys.path, sys.argv, pickler.cells, call.getvalue()))


def unpack(payload: bytes | bytearray) -> Any:
    """Ready this process for a call, and return its function and its arguments."""
    sys.path[:], sys.argv[:], cells, call = pickle.loads(payload)
    for name, lines in cells.items():
        # With no time of change, tracebacks and debuggers do not look for the file.
        linecache.cache[name] = sum(map(len, lines)), None, lines, name
    return pickle.loads(call)


def pack_result(result: object) -> bytes:
    try:
        return bytes(cloudpickle.dumps(result))
    except Exception as error:
        raise ConfigError(
            f"the {type(result).__name__} that the function returned cannot be sent back: {error}. "
            "Return numbers, tensors or a model, and no World, loader or open file."
        ) from None
