"""`abreast.launch`, and the report that it shares with the command."""

import gc
import os
import signal
import sys
import threading
import time

import pytest
import torch.distributed as dist

import abreast
from abreast.launch.report import Story, compose, story_of_exception
from harness import launch


def test_fresh_processes_return_their_values_in_rank_order():
    offset = 10
    results = abreast.launch(
        lambda size: (int(os.environ["RANK"]) + offset, bytes(size)), 2**20, n=3
    )
    assert results == [(rank + 10, bytes(2**20)) for rank in range(3)]


def test_the_function_sees_the_callers_command_line(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py", "--lr", "0.1"])
    assert launch(lambda: sys.argv, n=2) == [["train.py", "--lr", "0.1"]] * 2


def test_rank_failed_is_raised_from_the_ranks_own_exception():
    def work():
        if os.environ["RANK"] == "1":
            raise KeyError("label")

    with pytest.raises(abreast.RankFailed, match=r"rank 1 raised at test_call\.py:\d+") as raised:
        launch(work, n=2)
    assert 'raise KeyError("label")' in str(raised.value)
    assert (raised.value.rank, repr(raised.value.__cause__)) == (1, "KeyError('label')")


def test_an_exception_that_cannot_travel_is_still_reported():
    def work():
        raise ValueError("the cause", threading.Lock())

    with pytest.raises(abreast.RankFailed, match=r"ValueError: \('the cause'"):
        launch(work, n=1)


def test_a_crash_is_blamed_though_torchs_own_call_fails_first_on_another_rank(tmp_path):
    def work():
        rank = int(os.environ["RANK"])
        received = []
        signal.signal(signal.SIGTERM, lambda number, _: received.append(number))
        dist.init_process_group("gloo", f"file://{tmp_path}/meet", rank=rank, world_size=2)
        dist.barrier()
        if rank == 0:
            dist.barrier()
        # A crash closes sockets some time before the process is seen to end.
        dist.destroy_process_group()
        while not received:
            time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGUSR2)

    with pytest.raises(abreast.RankFailed, match=r"(?s)^rank 1 was killed.*rank 0 +RuntimeError"):
        launch(work, n=2)


def test_the_message_of_an_exit_is_in_the_report():
    with pytest.raises(abreast.RankFailed, match=r"rank 1 exited with code 1\.\nno such config"):
        launch(lambda: os.environ["RANK"] == "0" or sys.exit("no such config"), n=2)


def test_a_result_that_cannot_travel_is_explained():
    with pytest.raises(abreast.RankFailed, match="the World that the function returned cannot be"):
        launch(abreast.init, n=2)


@pytest.mark.skipif(sys.version_info >= (3, 14), reason="its collector works otherwise")
def test_full_collections_are_put_off_at_the_start_and_then_come_back():
    def work():
        def count_full_passes():
            before = gc.get_stats()[2]["collections"]
            kept.append([[] for _ in range(300_000)])
            return gc.get_stats()[2]["collections"] - before

        kept = []
        early = count_full_passes()
        sys.modules["abreast.launch.garbage"].process_time = lambda: 11
        return early, count_full_passes(), gc.callbacks

    ((early, late, callbacks),) = abreast.launch(work, n=1)
    assert early == 0 and late > 0 and not callbacks


def test_a_rank_that_returns_nothing_is_named():
    with pytest.raises(abreast.RankFailed, match="rank 1 exited before returning a value"):
        launch(lambda: os.environ["RANK"] == "0" or sys.exit(0), n=2)


def test_a_rank_that_never_reaches_init_is_named():
    with pytest.raises(abreast.RankFailed, match=r"rank 1 left before `abreast\.init\(\)`"):
        launch(lambda: os.environ["RANK"] == "1" or abreast.init(), n=2)


@pytest.mark.parametrize(
    ("arguments", "n", "cause"),
    [
        ([print], 0, "n must be a whole number, 1 or more, not 0"),
        ([print], 2.0, "n must be a whole number"),
        (["train.py"], 2, "takes a function"),
        ([print, threading.Lock()], 2, "cannot be sent to other processes"),
    ],
)
def test_bad_arguments_are_refused(arguments, n, cause):
    with pytest.raises(abreast.ConfigError, match=cause):
        abreast.launch(*arguments, n=n)


def test_a_report_is_short_at_any_size_and_starts_with_the_first_cause():
    def story(text):
        try:
            raise ValueError(text) from OSError("earlier")
        except ValueError as error:
            return story_of_exception(error)

    stories = {5: Story("rank 1 left", "raised", echo=True)}
    stories |= {rank: story("a long tale\n" * 500) for rank in range(1, 1000, 3)}
    stories |= {rank: story(f"trouble {rank}\nand more") for rank in range(0, 1000, 3)}
    lines = compose(stories).splitlines()
    assert len(lines) < 40
    assert lines[0].startswith("ranks 1, 4, 7, 10, 13, 16, 19, 22 and 325 more raised")
    assert "  rank 3 " in "\n".join(lines)
