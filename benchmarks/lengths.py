"""Batches of real text that are cut by length and dealt by cost, against DDP, on two ranks.

The samples are the paragraphs of Python's manual, as bytes and cut at 512. A timing is a pass over
256 of them in batches of 32, with a four-layer transformer. The peers' pieces are padded ahead.
"""

import os
import statistics
import time
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from functools import partial
from pydoc_data.topics import topics

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

import abreast
from abreast.data.dealing import Dealer
from abreast.order.costs import by_length
from benchmarks.jobs import Rival, Step, started
from benchmarks.models import optimizer_for
from benchmarks.timing import command_line, duration, goal, ratio, table

LONGEST, WIDTH, BATCH, BATCHES, MAX_TOKENS, IGNORED = 512, 64, 32, 8, 768, -100
Piece = tuple[Tensor, Tensor]


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(256, WIDTH), nn.Linear(WIDTH, 256)
        layer = nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, 0.0, batch_first=True)
        self.layers = nn.TransformerEncoder(layer, 4, enable_nested_tensor=False)
        self.mask = nn.Transformer.generate_square_subsequent_mask(LONGEST)

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        mask = self.mask[: x.shape[1], : x.shape[1]]
        logits = self.head(self.layers(self.embedding(x), mask, is_causal=True))
        return F.cross_entropy(logits.flatten(0, 1), y.flatten())


def samples() -> list[Tensor]:
    parts = sorted({p.strip().encode()[:LONGEST] for t in topics.values() for p in t.split("\n\n")})
    rows = [torch.tensor(list(part)) for part in parts if len(part) > 1]
    order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))
    return [rows[index] for index in order[: BATCH * BATCHES]]


def collate(rows: list[Tensor]) -> Piece:
    x = pad_sequence([row[:-1] for row in rows], batch_first=True)
    return x, pad_sequence([row[1:] for row in rows], batch_first=True, padding_value=IGNORED)


def slow_down(model: nn.Module) -> None:
    """Make rank 1 take twice its time for each forward and backward pass."""
    began = 0.0

    def start(*_: object) -> None:
        nonlocal began
        began = time.perf_counter()

    def wait(_: Tensor) -> None:
        until = 2 * time.perf_counter() - began
        while time.perf_counter() < until:
            pass

    if os.environ["RANK"] == "1":
        model.register_forward_pre_hook(start)
        next(model.parameters()).register_hook(wait)  # The last to get its gradient.


def ours(is_uneven: bool = False, **options: object) -> Step:
    world, rows = abreast.init(seed=0), samples()
    model = world.replicate(Model())
    optimizer = optimizer_for(model)
    if is_uneven:
        slow_down(model)
    cut = {"lengths": list(map(len, rows)), "max_tokens": MAX_TOKENS, **options}
    loader = world.loader(rows, BATCH, collate_fn=collate, progress=False, **cut)

    def epoch() -> None:
        for batch in loader:
            for x, y in batch:
                world.backward(model(x, y), count=(y != IGNORED).sum())
            optimizer.step()
            optimizer.zero_grad()

    return epoch


def padded(rows: list[Tensor]) -> Iterable[list[Tensor]]:
    return [rows]


def cut_in_rank(rows: list[Tensor]) -> Iterable[list[Tensor]]:
    order, starts, stops, _ = by_length(np.array(list(map(len, rows))), MAX_TOKENS, None)
    return ([rows[row] for row in order[a:b]] for a, b in zip(starts, stops, strict=True))


def ddp(
    cut: Callable[[list[Tensor]], Iterable[list[Tensor]]],
    is_grouped: bool = False,
    is_uneven: bool = False,
) -> Step:
    dist.init_process_group("gloo")
    rows, bare = samples(), Model()
    if is_uneven:
        slow_down(bare)
    if is_grouped:
        from transformers.trainer_pt_utils import DistributedLengthGroupedSampler

        lengths = list(map(len, rows))
        own = [rows[k] for k in DistributedLengthGroupedSampler(BATCH // 2, lengths=lengths)]
    else:
        own = rows[dist.get_rank() :: 2]
    model = nn.parallel.DistributedDataParallel(bare, gradient_as_bucket_view=True)
    optimizer = optimizer_for(model)
    shares = [own[start : start + BATCH // 2] for start in range(0, len(own), BATCH // 2)]
    batches = [list(map(collate, cut(share))) for share in shares]

    def epoch() -> None:
        for pieces in batches:
            for piece in pieces:
                with nullcontext() if piece is pieces[-1] else model.no_sync():
                    model(*piece).backward()
            optimizer.step()
            optimizer.zero_grad()

    return epoch


def compare(contest: dict[str, tuple[Callable[[], Step], float | None]], rounds: int) -> None:
    """The first is ours. Each other has the speed-up that we aim at, if any."""
    times: dict[str, list[float]] = {name: [] for name in contest}
    with started({name: Rival(make) for name, (make, _) in contest.items()}) as jobs:
        for turn in range(-1, rounds):
            for name in list(jobs)[:: -1 if turn % 2 else 1]:
                seconds = jobs[name].time(1) / BATCHES
                times[name] += [seconds] * (turn >= 0)
    (name, own), *peers = times.items()
    rows = [
        [peer, duration(t), ratio(t, own), goal(t, own, least=least) if least else ""]
        for peer, t in peers
        for least in [contest[peer][1]]
    ]
    table(["", "A step", "Our speed-up", "Goal"], [[name, duration(own), "", ""], *rows])
    print()


def plan(rounds: int) -> None:
    lengths = np.random.default_rng(0).choice(list(map(len, samples())), 4096)
    dealer, times = Dealer(0, 64, None, 4096), []
    for number in range(20 * rounds):
        began = time.perf_counter()
        dealer.hand(number, len(lengths), lengths, None)
        times.append(time.perf_counter() - began)
    verdict = "met" if statistics.median(times) < 2e-3 else "**missed**"
    print(f"Planning 4,096 samples for 64 ranks: {duration(times)}. Under 2 ms: {verdict}.\n")


def main() -> None:
    options = command_line(__doc__, ["cut", "balance", "plan"], rounds=11)
    if "cut" in options.cases:
        contest = {
            "abreast": (ours, None),
            "DDP, padded by rank": (partial(ddp, padded), 2.5),
            "DDP, the same cut inside each rank": (partial(ddp, cut_in_rank), 1.1),
            "DDP, grouped by length (other batches)": (partial(ddp, padded, is_grouped=True), None),
        }
        compare(contest, options.rounds)
    if "balance" in options.cases:
        contest = {
            "abreast, `balance=True`, a rank at half speed": (
                partial(ours, True, balance=True),
                None,
            ),
            "abreast without it": (partial(ours, True), None),
            "DDP, the same cut inside each rank": (partial(ddp, cut_in_rank, is_uneven=True), 1.3),
        }
        compare(contest, options.rounds)
    if "plan" in options.cases:
        plan(options.rounds)


if __name__ == "__main__":
    main()
