"""The models that are timed, each with made-up data of the right shape."""

from collections.abc import Callable
from itertools import chain
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import TensorDataset

import abreast

BATCHES = 64
# So slowly that nothing is memorised: gradients near zero are denormal, and slow.
ADAMW: dict[str, Any] = {"lr": 1e-6, "fused": True}


class Work(NamedTuple):
    model: Callable[[], nn.Module]
    batch_size: int
    inputs: Callable[[int], Tensor]
    batches: int = BATCHES
    labels: tuple[int, ...] = ()
    """The shape of one sample's labels."""

    def dataset(self) -> TensorDataset:
        samples = self.batches * self.batch_size
        return TensorDataset(self.inputs(samples), torch.randint(10, (samples, *self.labels)))

    def weights(self) -> int:
        with torch.device("meta"):
            return sum(p.numel() for p in self.model().parameters())


def mlp(*widths: int) -> nn.Module:
    layers: list[nn.Module] = []
    for above, below in zip(widths, [*widths[1:], 10], strict=True):
        layers += [nn.Linear(above, below), nn.ReLU()]
    return nn.Sequential(*layers[:-1])


def transformer() -> nn.Module:
    layer = nn.TransformerEncoderLayer(256, 4, 1024, dropout=0.0, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 6, enable_nested_tensor=False)
    return nn.Sequential(nn.Embedding(1000, 256), encoder, nn.Flatten(), nn.Linear(64 * 256, 10))


def conv_net(norm: Callable[[int], nn.Module] | None = None) -> nn.Module:
    layers: list[nn.Module] = []
    for above, below in ((3, 32), (32, 64), (64, 128)):
        layers += [nn.Conv2d(above, below, 3, padding=1), *([norm(below)] if norm else [])]
        layers += [nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(*layers, nn.Flatten(), mlp(128 * 4 * 4, 128))


def narrow_mlp() -> nn.Module:
    blocks = [(nn.Linear(64, 64), nn.BatchNorm1d(64), nn.ReLU()) for _ in range(20)]
    return nn.Sequential(*chain(*blocks), nn.Linear(64, 10))


class Logits(nn.Module):
    """A model of `transformers` with random weights, whose classes come second."""

    def __init__(self, kind: str, **settings: Any) -> None:
        import transformers

        super().__init__()
        model = getattr(transformers, kind)
        self.model = model(model.config_class(**settings))

    def forward(self, x: Tensor) -> Tensor:
        return self.model(x).logits.movedim(-1, 1)


WORKS = {
    "small MLP": Work(lambda: mlp(64, 208, 208), 128, lambda n: torch.randn(n, 64)),
    "large MLP": Work(lambda: mlp(1024, 2048, 2048, 1024), 64, lambda n: torch.randn(n, 1024)),
    "embedding bag": Work(
        lambda: nn.Sequential(nn.EmbeddingBag(125_000, 64), nn.Linear(64, 10)),
        256,
        lambda n: torch.randint(125_000, (n, 20)),
    ),
    "transformer": Work(transformer, 8, lambda n: torch.randint(1000, (n, 64))),
    "conv net": Work(conv_net, 64, lambda n: torch.randn(n, 3, 32, 32)),
}
NORMALISED = {
    "conv net, 3 norms": WORKS["conv net"]._replace(model=lambda: conv_net(nn.BatchNorm2d)),
    "narrow MLP, 20 norms": WORKS["small MLP"]._replace(model=narrow_mlp),
}
FOR_GPUS = {
    "ResNet-50": Work(
        lambda: Logits("ResNetForImageClassification", num_labels=1000),
        256,
        lambda n: torch.randn(n, 3, 224, 224),
        batches=8,
    ),
    "GPT-2": Work(
        lambda: Logits("GPT2LMHeadModel", use_cache=False),
        16,
        lambda n: torch.randint(50_257, (n, 512)),
        labels=(512,),
    ),
}
EVERY_WORK = WORKS | NORMALISED | FOR_GPUS


def optimizer_for(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), **ADAMW)


def our_step(
    world: abreast.World,
    work: Work,
    micro_batch_size: int | None = None,
    counted: bool = False,
    *,
    sharded: bool = False,
    shards_model: bool = False,
    dataset: TensorDataset | None = None,
    **options: Any,
) -> Callable[[], None]:
    """Return a function that takes one step with abreast, its shuffling loader included."""
    model = (world.shard_model if shards_model else world.replicate)(work.model(), **options)
    optimizer = optimizer_for(model)
    if sharded:
        world.shard_optimizer(optimizer)
    loading = {"micro_batch_size": micro_batch_size, "shuffle": True, "steps": 10**9}
    batches = iter(
        world.loader(dataset or work.dataset(), work.batch_size, **loading, progress=False)
    )

    def step() -> None:
        for x, y in next(batches):
            loss = F.cross_entropy(model(x), y)
            world.backward(loss, count=3 * len(y)) if counted else loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step
