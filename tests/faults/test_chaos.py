"""Faults of random kind, rank and moment. ABREAST_TEST_CHAOS says how many; each has its seed."""

import itertools
import os
import random
import re
import signal
from typing import NamedTuple
from unittest import mock

import pytest
import torch

import abreast
from abreast.comm.rendezvous.store import Rendezvous
from harness import launch
from tests.faults import faulty

ENDINGS = ["raises", "exits with 0", "exits with 3", "vanishes", "is killed", "crashes"]
STALLS = ["is stuck", "is frozen"]
MOMENTS = {
    "start-up": ENDINGS + STALLS,
    "backward": ENDINGS + STALLS,
    "collective": ENDINGS + STALLS,
    "worker": ["raises", "exits with 3", "is killed", "crashes", *STALLS],
    "between steps": [*ENDINGS, *STALLS, "makes another call"],
}


class Plan(NamedTuple):
    size: int
    transport: str
    culprit: int
    moment: str
    fault: str
    step: int
    delay: float


def draw(seed):
    rng = random.Random(seed)
    size, moment = rng.randint(2, 4), rng.choice(list(MOMENTS))
    transport, fault = rng.choice(["shm", "torch"]), rng.choice(MOMENTS[moment])
    delay = rng.uniform(0.001, 0.05)
    # Start-up has four moments on either transport: before `init`, and three rounds within it.
    culprit, step = rng.randrange(size), rng.randrange(4 if moment == "start-up" else 5)
    return Plan(size, transport, culprit, moment, fault, step, delay)


def train(plan):
    is_culprit = int(os.environ["RANK"]) == plan.culprit

    def strike(moment, step):
        if is_culprit and (moment, step) == (plan.moment, plan.step):
            faulty.commit(plan.fault)

    class Rows:
        def __len__(self):
            return 12 * 1000

        def __getitem__(self, index):
            strike("worker", index // 12)
            return torch.ones(2)

    def ask(meeting, value, answer, original=Rendezvous.ask, rounds=itertools.count(1)):  # noqa: B008
        strike("start-up", next(rounds))
        return original(meeting, value, answer)

    strike("start-up", 0)
    with mock.patch.object(Rendezvous, "ask", ask):
        world, model, optimizer = faulty.prepare(faulty.TIMEOUT if plan.fault in STALLS else None)

    large = torch.ones(2**19)
    workers = 1 if plan.moment == "worker" else 0
    for step, batch in enumerate(world.loader(Rows(), 12, num_workers=workers)):
        for x in batch:
            output = model(x)
            output.register_hook(lambda _, step=step: strike("backward", step))
            output.mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        strike("between steps", step)
        if is_culprit and step == plan.step and plan.fault == "makes another call":
            world.barrier()
        if plan.moment == "collective" and step == plan.step:
            signal.signal(signal.SIGALRM, lambda *_: strike("collective", plan.step))
            signal.setitimer(signal.ITIMER_REAL, plan.delay)
            while True:
                world.max(large)
        world.sum(1)


@pytest.mark.parametrize("seed", range(int(os.environ.get("ABREAST_TEST_CHAOS", "10"))))
def test_the_run_ends_and_the_right_rank_is_blamed(seed):
    plan = draw(seed)
    settings = {"ABREAST_TIMEOUT": "8"} if plan.moment == "start-up" else {}
    with pytest.raises(abreast.RankFailed) as raised:
        launch(train, plan, n=plan.size, transport=plan.transport, env=settings)

    report, who = str(raised.value), f"rank {plan.culprit}"
    context = f"{plan}\n{report}"
    assert len(report.splitlines()) < 40, context
    if plan.fault in STALLS:
        assert isinstance(raised.value.__cause__, abreast.Stalled), context
        blame = rf"waiting for {who}\.|{who} (did not arrive|is not responding)"
        assert re.search(blame, report.splitlines()[0]), context
    elif plan.fault == "makes another call":
        assert re.search(rf"{who} +test_chaos\.py:\d+ +world\.barrier", report), context
    else:
        assert raised.value.rank == plan.culprit, context
        assert who in report.splitlines()[0], context
