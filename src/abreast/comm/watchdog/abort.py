"""Free an accelerator from collectives that cannot end, so that a failed job holds no GPU."""

from __future__ import annotations

import ctypes
import threading
from contextlib import suppress

from abreast.runtime.torch_private import abort_process_groups

_SECONDS_TO_ABORT = 10.0


def collectives() -> None:
    """Abort them all. In a thread, since NCCL can hang in that too."""

    def abort() -> None:
        with suppress(Exception):  # The run has failed already, and that is the error to tell.
            abort_process_groups()

    thread = threading.Thread(target=abort, name="abreast abort", daemon=True)
    try:
        thread.start()
    except RuntimeError:  # Python 3.12 starts none at exit.
        abort()
    else:
        thread.join(_SECONDS_TO_ABORT)


def hold_main_thread() -> None:
    """Let the main thread run no further line.

    An abort ends its wait for the device, and it would go on with sums that were never made.
    """
    ctypes.pythonapi.Py_AddPendingCall(_WAIT_FOR_EVER, None)


_WAIT_FOR_EVER = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(lambda _: threading.Event().wait())
