"""The jobs of `benchmarks.exactness`, and what plain PyTorch makes of them in one process."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, Dataset, TensorDataset

BATCH, EPOCHS, WIDTH, IGNORED = 24, 10, 32, -100

Result = dict[str, Tensor]
Piece = Sequence[Tensor]
Concat = Callable[[Tensor], tuple[Tensor, int]]
"""Given a piece's rows, returns those of all the pieces in view, and the place of its own."""


def alone(rows: Tensor) -> tuple[Tensor, int]:
    return rows, 0


def mlp(*middle: nn.Module, outputs: int = 10) -> nn.Module:
    return nn.Sequential(nn.Linear(64, WIDTH), *middle, nn.Tanh(), nn.Linear(WIDTH, outputs))


class Experts(nn.Module):
    """Sends each sample through the layer of its brightest pixel, so most layers see none."""

    def __init__(self) -> None:
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(64, 10) for _ in range(64))

    def forward(self, x: Tensor) -> Tensor:
        return torch.stack([self.experts[int(row.argmax())](row) for row in x])


class Twice(nn.Module):
    """Applies one layer twice, under reentrant activation checkpointing."""

    def __init__(self) -> None:
        super().__init__()
        self.layer = nn.Linear(WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        for _ in range(2):
            x = checkpoint(self.layer, x, use_reentrant=True)
        return x


class Noisy(TensorDataset):
    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        x, y = super().__getitem__(index)
        return x + 0.1 * torch.randn_like(x), y


def classify(model: nn.Module, piece: Piece, concat: Concat) -> Tensor:
    x, y = piece
    return F.cross_entropy(model(x).view(-1, 10), y.flatten(), ignore_index=IGNORED)


def contrast(model: nn.Module, piece: Piece, concat: Concat) -> Tensor:
    queries, keys = model(piece[0]).chunk(2, dim=1)
    keys, offset = concat(keys)
    return F.cross_entropy(queries @ keys.T, offset + torch.arange(len(queries)))


def penalise(model: nn.Module, piece: Piece, concat: Concat) -> Tensor:
    x = piece[0].clone().requires_grad_()
    losses = F.cross_entropy(model(x), piece[1], reduction="none")
    (slopes,) = torch.autograd.grad(losses.sum(), x, create_graph=True)
    return (losses + slopes.square().sum(1)).mean()


def score(model: nn.Module, piece: Piece) -> Tensor:
    return F.cross_entropy(model(piece[0]), piece[1], reduction="none").detach()


def count(piece: Piece) -> Tensor:
    return (piece[1] != IGNORED).sum()


@dataclass(frozen=True)
class Job:
    name: str
    model: Callable[[], nn.Module] = mlp
    loss: Callable[[nn.Module, Piece, Concat], Tensor] = classify
    samples: int = 4 * BATCH
    micro_batch: int | None = None
    dtype: torch.dtype = torch.float64
    ddp_options: dict[str, Any] = field(default_factory=dict)
    """What DDP's documentation prescribes for such a model."""
    has_tokens: bool = False
    is_random: bool = False
    is_evaluation: bool = False

    @property
    def is_about_bits(self) -> bool:
        return self.dtype is torch.float32

    @property
    def is_its_own_reference(self) -> bool:
        """No library promises a plain loop's random numbers or rounding, only its own."""
        return self.is_random or self.is_about_bits

    def dataset(self) -> Dataset[Any]:
        images, labels = (torch.tensor(a[: self.samples]) for a in load_digits(return_X_y=True))
        if self.has_tokens:  # Digit d stands for the sequence d, d - 1, ..., 0.
            labels = labels[:, None] - torch.arange(10)
            labels[labels < 0] = IGNORED
        return (Noisy if self.is_random else TensorDataset)((images / 16).to(self.dtype), labels)

    def build(self) -> nn.Module:
        torch.manual_seed(0)
        return self.model().to(self.dtype)


def make_optimizer(model: nn.Module) -> torch.optim.Optimizer:
    # Not Adam, which hides a wrongly scaled gradient.
    return torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9, weight_decay=0.01)


def plain(job: Job) -> Result:
    """Run the job in this process, a whole batch at a time, with no library but torch."""
    model, loader = job.build(), DataLoader(job.dataset(), BATCH)
    if job.is_evaluation:
        return {"loss": torch.cat([score(model, batch) for batch in loader]).mean()}
    optimizer = make_optimizer(model)
    for _ in range(EPOCHS):
        for batch in loader:
            job.loss(model, batch, alone).backward()
            optimizer.step()
            optimizer.zero_grad()
    return model.state_dict()


JOBS = [
    Job("Even batches (the control)"),
    Job("A last batch of 4 samples", samples=4 * BATCH + 4),
    Job("A last batch of 1 sample", samples=4 * BATCH + 1),
    Job(
        "Token counts, with accumulation", lambda: mlp(outputs=100), micro_batch=4, has_tokens=True
    ),
    Job("BatchNorm", lambda: mlp(nn.BatchNorm1d(WIDTH))),
    Job("Contrastive negatives", loss=contrast),
    Job("Conditionally used parameters", Experts, ddp_options={"find_unused_parameters": True}),
    Job("A layer checkpointed twice", lambda: mlp(Twice()), ddp_options={"static_graph": True}),
    Job("A gradient penalty", loss=penalise),
    Job("Mean loss of 103 test samples", samples=103, is_evaluation=True),
    Job("Dropout and augmentation", lambda: mlp(nn.Dropout(0.2)), micro_batch=4, is_random=True),
    Job("Rounding in float32", micro_batch=4, dtype=torch.float32),
]
