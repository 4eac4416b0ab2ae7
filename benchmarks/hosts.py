"""Two hosts of two ranks, on a link of 1 Gbit/s: bytes and step time against tuned DDP.

The hosts are network namespaces, which takes root. Bytes are all that left either host in a step,
headers included. With bfloat16, DDP has its hook for that and abreast has `reduce_dtype`.
"""

import os
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from statistics import median

import torch

from benchmarks import rivals
from benchmarks.jobs import Job, Rival, Step
from benchmarks.models import WORKS
from benchmarks.timing import command_line, duration, goal, in_turns, ratio, table
from tests.hosts.namespaces import INTERFACE, Network, move_to, why_not

PER_HOST = 2
MODEL = "large MLP"
RIVALS = {
    "DDP": partial(rivals.ddp, MODEL),
    "abreast": partial(rivals.ours, MODEL),
    "DDP, bfloat16": partial(rivals.ddp, MODEL, bfloat16=True),
    "abreast, bfloat16": partial(rivals.ours, MODEL, reduce_dtype=torch.bfloat16),
}
MOST_BYTES, LEAST_SPEED_UP = 0.7, 1.3

Rounds = dict[str, list[float]]


def on_hosts(
    pids: list[int], address: str, prepare: Callable[[], Step], per_host: int = PER_HOST
) -> Step:
    host, local_rank = divmod(int(os.environ["RANK"]), per_host)
    move_to(pids[host])
    os.environ.update(LOCAL_RANK=str(local_rank), LOCAL_WORLD_SIZE=str(per_host))
    os.environ.update(MASTER_ADDR=address, GLOO_SOCKET_IFNAME=INTERFACE)
    return prepare()


def measure(names: list[str], rounds: int) -> tuple[Rounds, Rounds]:
    """Return each rival's seconds and bytes per step, in each round."""
    sent: Rounds = defaultdict(list)
    with Network(2, rate="1gbit") as network, ExitStack() as stack:
        hosts = network.hosts
        place = partial(on_hosts, [host.pid for host in hosts], hosts[0].address)

        def burst(name: str, job: Job, steps: int) -> float:
            before = sum(host.bytes_sent() for host in hosts)
            seconds = job.time(steps)
            sent[name].append((sum(host.bytes_sent() for host in hosts) - before) / steps)
            return seconds

        bursts = {}
        for name in names:
            job = Job(Rival(partial(place, RIVALS[name]), ranks=len(hosts) * PER_HOST))
            bursts[name] = partial(burst, name, stack.enter_context(job))
        times = in_turns(bursts, rounds, seconds=0.8)
    return times, {name: counts[-rounds:] for name, counts in sent.items()}


def row(name: str, times: Rounds, sent: Rounds) -> list[object]:
    share, speed_up = (sent[name], sent["DDP"]), (times["DDP"], times[name])
    goals = goal(*share, most=MOST_BYTES), goal(*speed_up, least=LEAST_SPEED_UP)
    return [
        name,
        *(f"{median(sent[name]) / 1e6:.1f} MB", ratio(*share)),
        *(duration(times[name]), ratio(*speed_up)),
        "bytes {}; speed-up {}".format(*goals) if name == "abreast" else "",
    ]


def main() -> None:
    options = command_line(__doc__, RIVALS, rounds=9)
    if reason := why_not():
        print(f"Skipped: {reason}.")
        return
    # torch would warn for each rank that such a network has no name for its address.
    os.environ.update(TORCH_CPP_LOG_LEVEL="ERROR", ABREAST_PROGRESS="off")
    names = list(dict.fromkeys(["DDP", *options.cases]))
    times, sent = measure(names, options.rounds)
    print(f"The {MODEL}: {WORKS[MODEL].weights() * 4 / 1e6:.1f} MB of gradients.\n")
    header = ["", "On the link", "Of DDP's", "Step", "Speed-up", "Goals"]
    table(header, (row(name, times, sent) for name in names))


if __name__ == "__main__":
    main()
