"""Hosts that come late, never come, die, or are cut off."""

import re
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.hosts.runs import beginnings, documented, final_hash, start

STEPS_PER_EPOCH = 60


def start_ranks(stack, hosts, size, command, **variables):
    """Start each rank by itself, so that no launcher ends one for another's sake."""
    variables.update(WORLD_SIZE=str(size), MASTER_ADDR="host0", MASTER_PORT="29400")
    return [
        stack.enter_context(start(host, command, RANK=str(rank), **variables))
        for rank, host in hosts.items()
    ]


@pytest.mark.timeout(400)
def test_an_elastic_job_gains_a_host_loses_it_and_ends_on_the_same_bits(network, expected):
    # By default torchrun takes half a minute to settle on who is there.
    hurry = "--rdzv-conf last_call_timeout=1,keep_alive_interval=1,keep_alive_max_attempt=5"
    command = documented("--max-restarts").replace("torchrun", f"torchrun {hurry}")
    first, second = network.hosts
    Path("slow").touch()
    with start(first, command, PER_HOST="1") as job:
        job.wait_for("under way")
        with start(second, command, PER_HOST="2"):
            job.wait_for("under way", times=2)
            second.power_off()
        job.wait_for("began at step", times=3)
        Path("slow").unlink()
        assert job.end() == 0, "\n".join(job.lines)

    text = "\n".join(job.lines)
    steps, hosts = zip(*beginnings(text), strict=True)
    assert hosts == (["host0"], ["host0", "host1", "host1"], ["host0"])
    assert 0 == steps[0] < steps[1] < steps[2] and steps[2] % STEPS_PER_EPOCH
    before_the_loss = text.rpartition("began at step")[0]
    assert int(re.findall(r"did step (\d+)", before_the_loss)[-1]) - steps[2] <= 1, text
    assert final_hash(text) == expected


CUT_OFF = """
import torch, abreast.session
abreast.session.connect()
world = abreast.init(timeout=4)
world.print("under way", flush=True)
while True:
    world.sum(torch.ones(1000))
"""


def test_a_cut_link_ends_every_rank_at_the_timeout_and_names_those_beyond_it(network):
    first, second = network.hosts
    Path("sums.py").write_text(CUT_OFF)
    with ExitStack() as stack:
        ranks = start_ranks(stack, {0: first, 1: first, 2: second, 3: second}, 4, "python sums.py")
        ranks[0].wait_for("under way")
        network.cut(second)
        began = time.monotonic()
        assert [rank.end() for rank in ranks] == [1] * 4
        assert time.monotonic() - began > 3.5

    near, far = ("\n".join(a.lines + b.lines) for a, b in (ranks[:2], ranks[2:]))
    assert "Stalled: nothing has moved for 4 s: ranks 0-1 are waiting for ranks 2-3" in near
    assert re.search("ranks 2-3 +not responding: frozen, cut off", near)
    assert re.search("Stalled: nothing has moved for 4 s: .* waiting for rank 0", far)


def test_a_start_up_says_who_is_missing_where_the_ranks_meet_and_that_localhost_is_no_place(
    network,
):
    first, second = network.hosts
    command = "python -c 'import abreast; abreast.init(timeout=10)'"
    with ExitStack() as stack:
        (main,) = start_ranks(stack, {0: first}, 3, f"MASTER_ADDR=localhost {command}")
        (stray,) = start_ranks(stack, {2: second}, 3, command)
        assert (main.end(), stray.end()) == (1, 1)

    for job, who, host, fix in (
        (main, "ranks 1-2", "localhost", "give it MASTER_ADDR=host0 too."),
        (stray, "rank 0", "host0", "its own MASTER_ADDR must be that too, not localhost."),
    ):
        early, last = [line for line in job.lines if f"{who} did not arrive" in line]
        assert f"in 5 s. The 3 ranks meet at {host}:29400." in early
        assert early.endswith(f"{fix} Still waiting.") and last.endswith(fix)
        assert "Stalled" in last and f"in 10 s. The 3 ranks meet at {host}:29400." in last


def test_rank_0_may_call_its_host_localhost_if_it_is_told_that_others_are_elsewhere(network):
    command = "LOCAL_WORLD_SIZE=1 python -c 'import abreast; print(abreast.init().sum(1))'"
    first, second = network.hosts
    with ExitStack() as stack:
        ranks = start_ranks(stack, {0: first}, 2, f"MASTER_ADDR=localhost {command}")
        ranks += start_ranks(stack, {1: second}, 2, command)
        assert [(rank.end(), rank.lines[-1]) for rank in ranks] == [(0, "2")] * 2
