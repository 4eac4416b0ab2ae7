"""How soon a fault ends the run, and whether the checks raise false alarms.

    python -m benchmarks.faults              # the time to the end, in a few minutes
    python -m benchmarks.faults --soak 600   # 6 ranks train for 600 s; any report is a failure

Time to the end: three ranks train under `abreast run`. Rank 1 prints the clock and commits the
fault, and the time runs until the command has exited. The goal is 2 s.
"""

import argparse
import os
import signal
import statistics
import subprocess
import sys
import time

import abreast

FAULTS = ["raises", "is killed", "crashes", "exits with 0", "calls another", "sends another shape"]
SOAK_TIMEOUT = 10


def setup(batch_size, steps, **options):
    import torch
    from torch import nn

    world = abreast.init(seed=0, device="cpu")
    layers = [nn.Conv2d(3, 32, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(32, 64, 3), nn.ReLU()]
    layers += [nn.MaxPool2d(2), nn.Flatten(), nn.Linear(64 * 6 * 6, 10)]
    model = world.replicate(nn.Sequential(*layers))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    data = torch.utils.data.TensorDataset(torch.randn(2048, 3, 32, 32), torch.randint(10, [2048]))

    def training():
        for batch in world.loader(data, batch_size, shuffle=True, steps=steps, **options):
            for x, y in batch:
                nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()
            optimizer.zero_grad()
            yield

    return world, training()


def commit(fault):
    import torch

    world, training = setup(12, 1000)
    for step, _ in enumerate(training):
        if world.rank == 1 and step == 5:
            print(time.time())
            if fault == "raises":
                raise ValueError("a fault on purpose")
            if fault == "exits with 0":
                sys.exit(0)
            if fault == "calls another":
                world.barrier()
            elif fault == "sends another shape":
                world.sum(torch.ones(3))
            else:
                os.kill(os.getpid(), signal.SIGKILL if fault == "is killed" else signal.SIGSEGV)
        world.sum(torch.ones(2))


def train_for(seconds):
    world, training = setup(24, 10**9, num_workers=1, progress=False)  # It would write to stderr.
    start = time.monotonic()
    for step, _ in enumerate(training, 1):
        if step % 100 == 0:
            world.map(abs, range(50))
            world.on_main(time.sleep, 0.1)
        if world.max(time.monotonic() - start) > seconds:
            world.print(step)
            return


def run(n, arguments, **environment):
    command = [sys.executable, "-m", "abreast", "run", "-n", str(n), __file__, *arguments]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)


def seconds_to_the_end(fault, transport):
    done = run(3, ["--commit", fault], ABREAST_TRANSPORT=transport)
    seconds = time.time() - float(done.stdout)
    if done.returncode == 0 or "rank 1" not in done.stderr:
        raise SystemExit(f"rank 1 {fault}, but the report was:\n{done.stderr}")
    return seconds


def soak(seconds):
    done = run(6, ["--train-for", str(seconds)], ABREAST_TIMEOUT=str(SOAK_TIMEOUT))
    if done.returncode or done.stderr:
        raise SystemExit(f"a false alarm (exit code {done.returncode}):\n{done.stderr}")
    print("| Ranks | Seconds | Timeout | Steps | Alarms |\n|---|---|---|---|---|")
    print(f"| 6 | {seconds:g} | {SOAK_TIMEOUT} s | {done.stdout.strip()} | 0 |")


def main(repeats: int = 1) -> None:
    print("| Rank 1 | To the end, shared memory | To the end, gloo |\n|---|---|---|")
    for fault in FAULTS:
        runs = [[seconds_to_the_end(fault, t) for t in ("shm", "torch")] for _ in range(repeats)]
        shared, gloo = map(statistics.median, zip(*runs, strict=True))
        print(f"| {fault} | {shared:.2f} s | {gloo:.2f} s |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--repeats", type=int, default=1, help="report the median of so many runs")
    parser.add_argument("--soak", type=float, metavar="SECONDS", help="look for false alarms")
    parser.add_argument("--commit", choices=FAULTS, help=argparse.SUPPRESS)
    parser.add_argument("--train-for", type=float, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.commit:
        commit(options.commit)
    elif options.train_for:
        train_for(options.train_for)
    elif options.soak:
        soak(options.soak)
    else:
        main(options.repeats)
