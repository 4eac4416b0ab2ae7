"""A training job in which one rank commits a fault. As a script, it takes the fault's name."""

import ctypes
import os
import resource
import signal
import sys
import time
from pathlib import Path

import torch

import abreast
from abreast import session

TIMEOUT = 3
NAN_SAMPLE = 15


def line(marker):
    """Return the place in this file that ends with the comment `marker`, as reports name it."""
    lines = Path(__file__).read_text().splitlines()
    (number,) = [n for n, text in enumerate(lines, 1) if text.endswith(f"  # {marker}")]
    return f"faulty.py:{number}"


def commit(fault):
    if fault == "raises":
        raise ValueError("a fault on purpose")  # raises
    if fault == "exits with 0":
        sys.exit(0)
    if fault == "exits with 3":
        sys.exit(3)
    if fault == "vanishes":
        os._exit(0)
    if fault == "is killed":
        os.kill(os.getpid(), signal.SIGKILL)
    if fault == "crashes":
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        ctypes.string_at(0)
    if fault == "is frozen":
        os.kill(os.getpid(), signal.SIGSTOP)
    if fault == "is stuck":
        time.sleep(1000)  # stuck
    if fault == "holds the GIL":
        hold_the_gil(1000)


def hold_the_gil(seconds):
    ctypes.PyDLL(None).system(b"sleep %d" % seconds)


def prepare(timeout=None):
    """Return a world, a model and its optimizer. A short timeout starts once all are ready."""
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    session.connect()
    world = abreast.init(seed=0, timeout=timeout)
    return world, world.replicate(model), optimizer


def train(fault, steps=110):
    stalls = fault in ("is stuck", "is frozen", "holds the GIL", "works alone")
    world, model, optimizer = prepare(TIMEOUT if stalls else None)
    if fault == "raises once":
        fault = "raises" if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0" else "none"
    rows = torch.ones(6 * steps, 2)
    if fault == "has a NaN":
        rows[NAN_SAMPLE, 0] = torch.nan
    workers = 1 if fault == "loses its launcher" else 0
    for step, batch in enumerate(world.loader(rows, 6, num_workers=workers)):
        for x in batch:
            model(x).mean().backward()  # backward
        optimizer.step()
        optimizer.zero_grad()

        metrics = {"loss": {"train": torch.ones(2)}}
        if step == 2 and fault == "works alone":
            world.on_main(time.sleep, TIMEOUT + 2)
        if step == 2 and fault == "loses its launcher":
            print("ready", flush=True)
            time.sleep(1000)
        if step == 2 and world.rank == 1:
            commit(fault)
            if fault == "skips a call":
                continue
            if fault == "makes another call":
                world.barrier()  # barrier
            if fault == "has another shape":
                metrics["loss"]["train"] = torch.ones(3)
            if fault == "has another dtype":
                metrics["loss"]["train"] = torch.ones(2, dtype=torch.int32)
            if fault == "has another key":
                metrics = {"loss": {"test": torch.ones(2)}}
            if fault == "changes a weight":
                model.bias.data += 1e-6
        world.sum(metrics)  # sum
    world.print("finished")


if __name__ == "__main__":
    train(sys.argv[1])
