"""A step with `world.shard_model` on two ranks, against FSDP2 with the same blocks.

With `--large`, train 400 M weights with AdamW on four ranks instead, save and restore them, and
compare the memory with that of one replica. That takes 12 GB and a few minutes.
"""

import tempfile
from functools import partial

import torch
from torch import nn

import abreast
from benchmarks import rivals
from benchmarks.jobs import Job, Rival, Step, started
from benchmarks.timing import command_line, duration, goal, in_turns, megabytes, ratio, table

MODELS = ["transformer", "large MLP"]


def measure(name: str, rounds: int) -> list[str]:
    contest = {
        "abreast": Rival(partial(rivals.ours, name, shards_model=True)),
        "FSDP2": Rival(partial(rivals.fsdp, name)),
        "kept whole": Rival(partial(rivals.fsdp, name, reshards=False)),
        "our heap": Rival(partial(rivals.with_our_heap, rivals.fsdp, name)),
    }
    with started(contest) as jobs:
        times = in_turns({label: job.time for label, job in jobs.items()}, rounds, seconds=0.2)
        ours, theirs = [jobs["abreast"].peak()], [jobs["FSDP2"].peak()]
    speed = times["FSDP2"], times["abreast"]
    goals = [goal(*speed, least=1.3), goal(ours, theirs, most=1.1)]
    return [
        name,
        *map(duration, speed),
        *(ratio(times[label], times["abreast"]) for label in list(contest)[1:]),
        f"{megabytes(ours)} / {megabytes(theirs)}",
        "; ".join(goals) if name == "transformer" else "",
    ]


def reset(module: nn.Module) -> None:
    for name in ("reset_parameters", "_reset_parameters"):
        getattr(module, name, lambda: None)()


def large_step(folder: str | None) -> Step:
    """32 layers of width 1024. With a `folder`, in which to save it, it is sharded."""
    world = abreast.init(seed=0)
    with torch.device("meta" if folder else "cpu"):
        layer = partial(nn.TransformerEncoderLayer, 1024, 16, 4096, dropout=0.0, batch_first=True)
        model = nn.Sequential(*(layer() for _ in range(32)))
    world.shard_model(model, init=reset) if folder else world.replicate(model)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5)
    batches = iter(world.loader(torch.randn(64, 16, 1024), 4, progress=False))

    def step() -> None:
        for x in next(batches):
            (model(x) - x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    def save_and_restore() -> None:
        with world.checkpointer(folder, {"model": model, "optimizer": optimizer}) as saver:
            saver.save()
            saver.restore()

    step.save_and_restore = save_and_restore
    return step


def _save_and_restore(step: Step) -> None:
    step.save_and_restore()


def large() -> None:
    with Job(Rival(partial(large_step, None), ranks=1)) as job:
        job.time(3)
        rows = [["One replica", megabytes([job.peak()])]]
    with tempfile.TemporaryDirectory() as folder, Job(Rival(partial(large_step, folder), 4)) as job:
        job.time(3)
        rows.append(["Each of four ranks", megabytes([job.peak()])])
        job.ask(_save_and_restore)
        rows.append(["The same, after a save and a restore", megabytes([job.peak()])])
    table(["403 M weights, AdamW", "Peak memory"], rows)


def main() -> None:
    options = command_line(__doc__, MODELS, rounds=15, large={"action": "store_true"})
    if options.large:
        large()
        return
    header = ["Model", "FSDP2", "abreast", "Speed-up", "Over FSDP2, kept whole"]
    header += ["Over FSDP2, our heap", "Peak memory: ours / FSDP2's", "Goals"]
    table(header, (measure(name, options.rounds) for name in options.cases))


if __name__ == "__main__":
    main()
