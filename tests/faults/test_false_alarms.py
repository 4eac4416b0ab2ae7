"""What is slow, but no fault, must not trip the watchdog."""

import io
import os
import pdb
import subprocess
import sys
import time

import pytest

from harness import both_transports, launch
from tests.faults.faulty import TIMEOUT, hold_the_gil, prepare

LONG = TIMEOUT + 1


def main_first(world):
    with world.main_first():
        time.sleep(LONG if world.is_main else 0)


def gil_on_main(world):
    # Rank 0's hub is silent too, for longer than the others wait for its answer.
    world.on_main(hold_the_gil, TIMEOUT + 3)


def long_map(world):
    # A batch goes to one rank, so the others wait for longer than the timeout.
    def slow(piece):
        time.sleep(LONG / 10 if world.is_main else 0)
        return piece

    assert world.map(slow, world.loader(list(range(30)), 1)).tolist() == list(range(30))


def debugger(world):
    class SlowTypist(io.StringIO):
        def readline(self):
            time.sleep(LONG)
            return "continue\n"

    if world.rank == 1:
        pdb.Pdb(stdin=SlowTypist(), stdout=io.StringIO(), nosigint=True).set_trace()


def suspension(world):
    pids = " ".join(map(str, world.gather(os.getpid())))
    if world.is_main:
        subprocess.run(f"sleep 0.2; kill -STOP {pids}; sleep {LONG}; kill -CONT {pids}", shell=True)


@pytest.mark.parametrize(
    ("activity", "transport"),
    [
        (main_first, "shm"),
        (gil_on_main, "torch"),
        (long_map, "shm"),
        (debugger, "shm"),
        (suspension, "shm"),
        (suspension, "torch"),
    ],
)
def test_it_may_take_longer_than_the_timeout(activity, transport, capfd):
    def work():
        world, _, _ = prepare(TIMEOUT)
        activity(world)
        return world.sum(1)

    assert launch(work, n=3, transport=transport) == [3, 3, 3]
    assert capfd.readouterr().err == ""


@both_transports
def test_ranks_may_finish_far_apart(transport, capfd):
    def work():
        world, _, _ = prepare()
        total = world.sum(1)
        time.sleep(2 * world.rank)
        print("done", file=sys.stderr)
        return total

    assert launch(work, n=2, transport=transport) == [2, 2]
    assert capfd.readouterr().err == "done\ndone\n"


def test_the_same_call_from_different_lines_is_in_step():
    def work():
        world, _, _ = prepare()
        if world.is_main:
            return world.broadcast("news")
        return world.broadcast(None)

    assert launch(work, n=2) == ["news", "news"]
