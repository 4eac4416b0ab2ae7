"""The watchdog reads the frames of a thread that runs on meanwhile."""

import gc
import sys
import threading
from contextlib import nullcontext
from unittest import mock

import pytest

from abreast import errors
from abreast.comm.watchdog import diagnosis
from abreast.comm.watchdog.heartbeat import Heartbeat
from harness import launch


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="collections wait for a safe moment there")
@pytest.mark.parametrize("is_guarded", [True, False])
def test_no_collection_starts_while_the_main_threads_frames_are_read(is_guarded):
    """Without the guard some must, or this would not be looking in the right places."""
    readers = [diagnosis.callers.__name__, errors._user_frame.__name__, "walk_stack"]

    def work():
        collections = []

        def note(phase, _):
            if sys._getframe(1).f_code.co_name in readers:
                collections.append(phase)

        def look():
            diagnosis.is_in_debugger()
            diagnosis.see_self(Heartbeat())

        def descend(depth):
            if depth:
                return descend(depth - 1)
            (watchdog := threading.Thread(target=look)).start()
            watchdog.join()

        gc.set_threshold(5, 1000, 1000)
        gc.callbacks.append(note)
        with nullcontext() if is_guarded else mock.patch.object(gc, "set_threshold"):
            descend(100)
        gc.callbacks.remove(note)
        return collections, gc.get_threshold()

    ((collections, thresholds),) = launch(work, n=1)
    assert bool(collections) != is_guarded and thresholds == (5, 1000, 1000)
