"""A cost model of a step on many hosts: checked against runs here, then projected to 1,024 GPUs.

The hosts here are network namespaces on links of 1 Gbit/s, which takes root.
"""

import math
from functools import partial
from statistics import median
from typing import NamedTuple

import abreast
from abreast.comm.backends.hierarchy import nodes_of
from benchmarks import rivals
from benchmarks.hosts import on_hosts
from benchmarks.jobs import Rival, Step, take_turns
from benchmarks.models import WORKS
from benchmarks.timing import command_line, duration, table
from tests.hosts.namespaces import Network, why_not

BACKWARD_SHARE = 0.5


class Cluster(NamedTuple):
    hosts: int
    per_host: int
    local: float
    link: float
    """Bytes a second, within a host and between hosts."""
    hop: float
    """The latency of a link, in seconds."""
    bucket: int
    report: float
    """The seconds that one round of step reports takes."""

    def step(self, compute: float, gradient: float) -> float:
        """Return the seconds of a step that takes `compute` without communication."""
        inside = 2 * (self.per_host - 1) / self.per_host * gradient / self.local
        between = 2 * (self.hosts - 1) / self.hosts * gradient / self.link
        latency = math.ceil(gradient / self.bucket) * 2 * (self.hosts - 1) * self.hop
        exchange = inside + between + latency
        last_bucket = exchange * min(self.bucket / gradient, 1)
        exposed = max(exchange - BACKWARD_SHARE * compute, last_bucket)
        return compute + exposed + self.report


HERE = {"local": 2e9, "link": 1e9 / 8 * 1448 / 1514, "hop": 1e-4, "bucket": 8 * 2**20}
RUNS = {"2 x 1": (2, 1), "2 x 2": (2, 2), "4 x 1": (4, 1)}
GPUS = {"per_host": 8, "local": 300e9, "link": 100e9, "hop": 5e-6, "bucket": 25 * 2**20}
SECONDS_A_NODE = 5e-4  # Up or down one node of gloo's, on TCP.
JOBS = {  # Seconds of computing, and bytes of gradient.
    "25 M weights, 0.1 s": (0.1, 100e6),
    "350 M weights, 0.3 s": (0.3, 1.4e9),
    "1.3 B weights, 1 s": (1.0, 5.2e9),
}


def report() -> Step:
    return abreast.init().barrier


def check(label: str, model: str, rounds: int) -> list[str]:
    hosts, per_host = RUNS[label]
    steps = {"step": partial(rivals.ours, model), "compute": partial(rivals.plain, model)}
    with Network(hosts, rate="1gbit") as network:
        pids, address = [host.pid for host in network.hosts], network.hosts[0].address
        jobs = {
            name: Rival(partial(on_hosts, pids, address, step, per_host), hosts * per_host)
            for name, step in {**steps, "report": report}.items()
        }
        times = {name: median(t) for name, t in take_turns(jobs, rounds, seconds=0.3).items()}
    cluster = Cluster(hosts, per_host, report=times["report"], **HERE)
    expected = cluster.step(times["compute"], WORKS[model].weights() * 4)
    seconds = times["compute"], times["report"], expected, times["step"]
    return [label, model, *(duration([s]) for s in seconds), f"{times['step'] / expected:.2f}"]


def depth(hosts: int) -> int:
    """Return how many nodes lie between the farthest host and the top."""
    heights = dict.fromkeys(range(hosts), 0)
    for head, *others in nodes_of(range(hosts)):
        heights[head] = 1 + max(heights[other] for other in others)
    return heights[0]


def project(gpus: int) -> list[object]:
    hosts = gpus // GPUS["per_host"]
    cluster = Cluster(hosts, report=(2 * depth(hosts) + 1) * SECONDS_A_NODE, **GPUS)
    steps = [(cluster.step(compute, gradient), compute) for compute, gradient in JOBS.values()]
    return [gpus, *(f"{duration([step])} ({compute / step:.0%})" for step, compute in steps)]


def main() -> None:
    options = command_line(__doc__, RUNS, rounds=5)
    if reason := why_not():
        print(f"The check is skipped: {reason}.")
    else:
        header = ["Hosts x ranks", "Model", "C", "S", "Predicted", "Measured", "Ratio"]
        runs = [(label, model) for model in ("large MLP", "conv net") for label in options.cases]
        table(header, (check(*run, options.rounds) for run in runs))
    print("\nA projection, not a measurement:\n")
    table(["GPUs", *JOBS], map(project, (8, 64, 256, 1024)))


if __name__ == "__main__":
    main()
