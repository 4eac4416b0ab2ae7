"""The time from the command to the end of the first step, on two ranks, against torchrun."""

import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.jobs import LOOPBACK, spare_port
from benchmarks.timing import command_line, duration, ratio, table

SCRIPT = """
import time
import torch
{setup}
optimizer = torch.optim.AdamW(model.parameters())
{backward}
optimizer.step()
print(f"stepped at {{time.time()}}", flush=True)
{end}
"""
OURS = SCRIPT.format(
    setup="import abreast\nworld = abreast.init()\nmodel = world.replicate(torch.nn.Linear(8, 1))",
    backward="for x in next(iter(world.loader(torch.ones(8, 8), 8))):\n"
    "    model(x).mean().backward()",
    end="",
)
DDP = SCRIPT.format(
    setup="torch.distributed.init_process_group('gloo')\n"
    "model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))",
    backward="model(torch.ones(4, 8)).mean().backward()",
    end="torch.distributed.destroy_process_group()",
)
PEERS = {"the same script": OURS, "a DDP script": DDP}


def first_step(source: str, under_torchrun: bool) -> float:
    launcher = ["abreast", "run", "-n", "2"]
    if under_torchrun:
        launcher = ["torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
        launcher.append(f"--master-port={spare_port()}")
    with tempfile.TemporaryDirectory() as folder:
        (script := Path(folder, "train.py")).write_text(source)
        start = time.time()
        done = subprocess.run(
            [sys.executable, "-m", *launcher, script],
            env={**os.environ, **LOOPBACK, "ABREAST_DEVICE": "cpu"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=300,
        )
    moments = re.findall(r"stepped at (\d+\.\d+)", done.stdout)
    if len(moments) != 2:
        sys.exit(f"{launcher[0]} did not take both ranks to their first step:\n{done.stderr}")
    return max(map(float, moments)) - start


def main() -> None:
    options = command_line(__doc__, PEERS, rounds=7)
    runs = {"ours": (OURS, False)} | {name: (PEERS[name], True) for name in options.cases}
    times: dict[str, list[float]] = {name: [] for name in runs}
    for turn in range(options.rounds):
        for name in list(runs)[:: -1 if turn % 2 else 1]:
            times[name].append(first_step(*runs[name]))
    ours = times.pop("ours")
    rows = [
        [name, duration(theirs), duration(ours), ratio(ours, theirs)]
        for name, theirs in times.items()
    ]
    table(["torchrun starts", "torchrun", "abreast run", "Ratio"], rows)


if __name__ == "__main__":
    main()
