"""One rank of `benchmarks.exactness`: runs a library's jobs, and saves what each ended with."""

from __future__ import annotations

import os
import sys
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

import abreast
from benchmarks import exactness_peers
from benchmarks.exactness_jobs import (
    BATCH,
    EPOCHS,
    JOBS,
    Job,
    Result,
    alone,
    count,
    make_optimizer,
    score,
)


def run_abreast(job: Job, remedies: bool) -> Result:
    world = abreast.init(seed=0, bitwise=remedies and job.is_about_bits)
    model = world.replicate(job.build())
    loader = world.loader(job.dataset(), BATCH, micro_batch_size=job.micro_batch)
    if job.is_evaluation:
        return {"loss": world.map(partial(score, model), loader).mean()}

    def concat(rows: Tensor) -> tuple[Tensor, int]:
        return world.concat(rows), batch.offset

    optimizer = make_optimizer(model)
    for _ in range(EPOCHS):
        for batch in loader:
            for piece in batch:
                loss = job.loss(model, piece, concat if remedies else alone)
                if remedies and job.has_tokens:
                    world.backward(loss, count=count(piece))
                else:
                    loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    return model.state_dict()


def run_all(library: str, folder: Path, cases: list[str]) -> None:
    """Each case is a job's number, followed by `+` if the remedies are on."""
    run = run_abreast if library == "abreast" else partial(exactness_peers.run, library)
    for case in cases:
        job, remedies = JOBS[int(case.rstrip("+"))], case.endswith("+")
        torch.set_default_dtype(job.dtype)
        if library != "abreast":
            torch.use_deterministic_algorithms(remedies)
        outcome: Result | str
        try:
            outcome = run(job, remedies)
        except (RuntimeError, ValueError) as error:
            outcome = str(error)
        torch.save(outcome, folder / f"{case}.{os.environ['RANK']}.pt")
    if library != "abreast" and dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()


if __name__ == "__main__":
    run_all(sys.argv[1], Path(sys.argv[2]), sys.argv[3:])
