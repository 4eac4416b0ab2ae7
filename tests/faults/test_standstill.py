"""No rank waits for another, because all are stuck in a sample or in their own code."""

import code
import os
import queue
import sys
import threading
import time
from pathlib import Path

import pytest

import abreast
from abreast import session
from abreast.comm.watchdog.heartbeat import Heartbeat
from abreast.comm.watchdog.standstill import Standstill
from harness import launch

REPORT = "been in the same code for a long time"


class Stuck:
    """Its samples are held up until the log has a report."""

    def __init__(self, log):
        self.log = log

    def __len__(self):
        return 2

    def __getitem__(self, index):
        for _ in range(30):
            if REPORT in self.log.read_text():
                break
            time.sleep(2)  # the sample's line
        return index


@pytest.mark.parametrize(("n", "workers"), [(1, 0), (2, 0), (2, 1)])
def test_stuck_samples_are_reported_once_and_the_run_goes_on(tmp_path, n, workers):
    log = Path(tmp_path, "log")
    log.touch()

    def work():
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), 2)
        session.connect()
        world = abreast.init(timeout=2)
        if watchdog := session.connected().watchdog:
            watchdog.timeout = 60  # So that no rank gives up on one that wakes later.
            sys.modules[Standstill.__module__].report_after = lambda timeout: 0.5
        return [len(x) for batch in world.loader(Stuck(log), 2, num_workers=workers) for x in batch]

    assert launch(work, n=n) == [[2 // n]] * n
    report = log.read_text()
    assert report.count(REPORT) == 1
    assert ("ranks 0-1 have" if n == 2 else "rank 0 has") in report
    assert "time.sleep(2)  # the sample's line" in report


def sightings(activity, ticks):
    """Run `activity` on the main thread, and look at it for `ticks` made-up seconds."""
    standstill, seen = Standstill(Heartbeat()), []
    over, ticked = threading.Event(), queue.SimpleQueue()
    read, write = os.pipe()

    def watch():
        time.sleep(0.2)
        for _ in range(ticks):
            time.sleep(0.002)
            if standstill.tick(1.0, 100.0) and standstill.sighting:
                seen.append(standstill.sighting.stack)
            ticked.put(True)
        over.set()
        ticked.put(False)
        os.close(write)

    with open(read) as sys.stdin:
        threading.Thread(target=watch).start()
        activity(over, ticked)
        over.wait()
    return seen


def blocked(over, ticked):
    over.wait()


def at_work(over, ticked):
    while ticked.get():
        if not ticked.get():
            break


def at_a_prompt(over, ticked):
    with pytest.raises(EOFError):
        input()


def in_a_console(over, ticked):
    code.interact(banner="", exitmsg="")


def in_an_idle_kernel(over, ticked):
    exec(
        compile("over.wait()", "kernelapp.py", "exec"), {"__name__": "ipykernel.app", "over": over}
    )


@pytest.mark.parametrize(
    ("activity", "ticks", "reports"),
    [
        (blocked, 29, 0),
        (blocked, 250, 1),
        (at_work, 90, 0),
        (at_work, 250, 1),
        (at_a_prompt, 120, 0),
        (in_a_console, 120, 0),
        (in_an_idle_kernel, 120, 0),
    ],
)
def test_what_counts_as_stuck(activity, ticks, reports):
    (stacks,) = launch(sightings, activity, ticks, n=1)
    assert [f"in {activity.__name__}" in stack for stack in stacks] == [True] * reports
