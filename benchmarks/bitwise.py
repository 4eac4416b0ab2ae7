"""What `bitwise=True` costs in time and memory, at the same micro-batches and one thread.

It is a setting of the process, so two jobs of two ranks are alive at once, and take turns.
Memory is the most that torch has allocated at once, on any rank, during one step of a model
whose gradient is 16 MB.
"""

import math
import socket
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate

import torch
import torch.nn.functional as F

import abreast
from benchmarks.models import WORKS, our_step
from benchmarks.timing import duration, ratio, table

ROUNDS = 41
CASES = [  # The model, the micro-batch size, and whether `count=` is used.
    ("small MLP", 16, False),
    ("small MLP", 22, True),
    ("large MLP", 8, False),
    ("large MLP", 11, True),
    ("embedding bag", 32, False),
    ("transformer", 1, True),
    ("conv net", 8, False),
]


def take_turns(bitwise: bool, address: str) -> None:
    world = abreast.init(seed=0, device="cpu", bitwise=bitwise)
    torch.set_num_threads(1)
    with socket.socket(socket.AF_UNIX) as referee:
        referee.connect(address)
        for name, micro_batch_size, counted in CASES:
            step = our_step(world, WORKS[name], micro_batch_size, counted)
            steps = 15 if name == "small MLP" else 2
            for _ in range(ROUNDS + 1):
                referee.recv(1)
                world.barrier()
                start = time.perf_counter()
                for _ in range(steps):
                    step()
                referee.sendall(b"%32.9f" % ((time.perf_counter() - start) / steps))


def time_rows() -> list[list[object]]:
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as pool:
        jobs = []
        for bitwise in (False, True):
            with socket.create_server(f"{folder}/{bitwise}", family=socket.AF_UNIX) as server:
                pool.submit(abreast.launch, take_turns, bitwise, server.getsockname(), n=2)
                server.settimeout(120)
                jobs.append([server.accept()[0] for _ in range(2)])

        def turn(ranks: list[socket.socket]) -> float:
            for rank in ranks:
                rank.sendall(b"!")
            return max(float(rank.recv(32, socket.MSG_WAITALL)) for rank in ranks)

        rows = []
        for name, micro_batch_size, counted in CASES:
            orders = [(-1) ** number for number in range(ROUNDS + 1)]
            rounds = [[turn(ranks) for ranks in jobs[::order]][::order] for order in orders]
            default, exact = zip(*rounds[1:], strict=True)
            passes = math.ceil(WORKS[name].batch_size / micro_batch_size)
            label = f"{name}, `count=`" if counted else name
            rows.append([label, passes, duration(default), duration(exact), ratio(exact, default)])
    return rows


def copies_of_the_gradient(counts: list[int]) -> list[float]:
    world = abreast.init(seed=0, device="cpu", bitwise=True)
    weight, copies = world.replicate(torch.nn.Parameter(torch.zeros(2048, 2048))), []
    for passes in counts:
        weight.grad = None
        with torch.profiler.profile(profile_memory=True) as profile:
            for batch in world.loader(torch.ones(passes, 2048), passes, micro_batch_size=1):
                for x in batch:
                    F.linear(x, weight).mean().backward()
        events = sorted(profile.profiler.kineto_results.events(), key=lambda e: e.start_ns())
        peak = max(accumulate(event.nbytes() for event in events if event.name() == "[memory]"))
        copies.append(world.max(peak) / weight.nbytes)
    return copies


def main() -> None:
    table(["Model", "Micro-batches", "Default", "Bitwise", "Ratio"], time_rows())
    counts = [3, 8, 23, 64]
    columns = [abreast.launch(copies_of_the_gradient, counts, n=n)[0] for n in (1, 3)]
    print()
    table(
        ["Micro-batches M", "Copies at N = 1", "Copies at N = 3", "2·log2(M) + 2"],
        [
            [m, *(f"{value:.1f}" for value in (*copies, 2 * math.log2(m) + 2))]
            for m, *copies in zip(counts, *columns, strict=True)
        ],
    )


if __name__ == "__main__":
    main()
