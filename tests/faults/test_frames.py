"""The watchdog reads the frames of a thread that runs on meanwhile."""

import gc
import sys
import threading

import pytest

from abreast.comm.watch import diagnosis
from abreast.comm.watch.pulse import Pulse
from harness import launch


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="collections wait for a safe moment there")
def test_no_collection_starts_while_the_main_threads_frames_are_read():
    def work():
        collections = []

        def note(phase, _):
            if sys._getframe(1).f_code.co_name in ("_callers", "walk_stack", "_user_frame"):
                collections.append(phase)

        def look():
            diagnosis.is_in_debugger()
            diagnosis.see_self(Pulse())

        def descend(depth):
            if depth:
                return descend(depth - 1)
            (watchdog := threading.Thread(target=look)).start()
            watchdog.join()

        gc.set_threshold(5, 1000, 1000)
        gc.callbacks.append(note)
        descend(100)
        gc.callbacks.remove(note)
        return collections, gc.get_threshold()

    assert launch(work, n=1) == [([], (5, 1000, 1000))]
