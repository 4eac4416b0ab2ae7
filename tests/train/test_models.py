"""Every family of models and losses learns what plain PyTorch learns in one process."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from harness import IS_THOROUGH
from tests.train.oracle import Job, assert_learns_alike


class Tokens(Job):
    """A mean over the labels that are not ignored. A third of the samples have none."""

    def data(self):
        x, _ = super().data()
        labels = torch.randint(-1, 2, (self.samples, 3))
        labels[::3] = -1
        return x, labels

    def model(self):
        return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 6)).double()

    def loss(self, model, x, y):
        losses = F.cross_entropy(model(x).view(-1, 2, 3), y, ignore_index=-1, reduction="none")
        return losses.sum() / self.count(x, y)

    def count(self, x, y):
        return (y >= 0).sum()


WORLDS = [(1, "shm"), (2, "shm"), (3, "torch"), (5, "shm")]
WORLDS += [(1, "torch"), (2, "torch"), (3, "shm"), (5, "torch")] * IS_THOROUGH


@pytest.mark.parametrize(("n", "transport"), WORLDS)
@pytest.mark.parametrize("micro", [None, 2])
@pytest.mark.parametrize("job", [Job, Tokens])
def test_fifty_steps_end_where_one_process_ends(job, micro, n, transport):
    job = job(steps=50, micro_batch_size=micro)
    assert_learns_alike(job, n=n, transport=transport, tolerance=1e-12)


class Residual(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(4, 6), norm, nn.Linear(6, 6)

    def forward(self, x):
        x = self.first(x)
        return self.last(x + self.norm(x).tanh())


class TokensThroughBatchNorm(Tokens):
    """A rank with no token still moves the others' statistics, and gets gradient from them."""

    def model(self):
        return Residual(nn.BatchNorm1d(6)).double()


class NormAndActivation(nn.BatchNorm2d):
    """A subclass with a forward of its own."""

    def forward(self, x):
        self.num_batches_tracked.add_(1)
        statistics = self.running_mean, self.running_var
        return F.batch_norm(x, *statistics, self.weight, self.bias, True, self.momentum).relu()


class BatchNorms(Job):
    def model(self):
        return nn.Sequential(
            nn.Linear(4, 16),
            nn.Unflatten(1, (2, 2, 2, 2)),
            nn.BatchNorm3d(2, momentum=None),
            nn.Flatten(3),
            NormAndActivation(2),
            nn.Conv2d(2, 2, 1),
            nn.BatchNorm2d(2, affine=False),
            nn.Flatten(2),
            nn.BatchNorm1d(2, track_running_stats=False),
            nn.Flatten(1),
            nn.Linear(16, 2),
        ).double()


class Unused(Job):
    """Each sample picks one of three experts. A fourth is never used."""

    def model(self):
        return nn.ModuleList(nn.Linear(4, 2) for _ in range(4)).double()

    def loss(self, model, x, y):
        rows = [model[int(row[0].abs() * 2) % 3](row) for row in x]
        return (torch.stack(rows) - y).square().mean()


class Tied(Job):
    def model(self):
        model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4), nn.Linear(4, 2))
        model[2].weight = model[0].weight
        return model.double()


class SharedGradientMemory(Job):
    """Autograd gives `a` and `b` one block of memory for their gradients."""

    def model(self):
        return nn.ParameterList(torch.randn(100_000).double() for _ in range(2))

    def loss(self, model, x, y):
        w = model[0].view(4, -1) + model[1].view(4, -1)
        return ((x @ w)[:, :2] - y).square().mean()

    def optimizer(self, model):
        return torch.optim.SGD(model.parameters(), self.lr)


class Large(Job):
    """Gradients that take several rounds and several buckets."""

    lr = 0.001

    def model(self):
        layers = [nn.Linear(4, 400), nn.Linear(400, 400), nn.Tanh(), nn.Linear(400, 70)]
        return nn.Sequential(
            *layers, *(nn.Linear(70, 70) for _ in range(12)), nn.Linear(70, 2)
        ).double()


class SeveralBackwardCalls(Job):
    """A mean over samples, a sum, and a mean over something else, in one gradient."""

    def terms(self, model, x, y):
        error = model(x) - y
        return error.square().mean(), error.abs().sum(), (error * (y > 0)).sum()

    def on_rank(self, world, model, batch):
        positives = batch.total(lambda piece: (piece[1] > 0).sum())
        for piece in batch:
            mean, total, masked = self.terms(model, *piece)
            mean.backward(retain_graph=True)
            world.backward(total, weight=0.01, retain_graph=True)
            world.backward(masked, weight=1 / positives.double().clamp(min=1))

    def plainly(self, model, tensors):
        mean, total, masked = self.terms(model, *tensors)
        (mean + 0.01 * total + masked / (tensors[1] > 0).sum().clamp(min=1)).backward()


class Adversarial(Job):
    """Two models, two optimizers and two loops over each batch, with BatchNorm in one."""

    def model(self):
        critic = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3), nn.Tanh(), nn.Linear(3, 1))
        return nn.ModuleList([nn.Linear(4, 2), critic]).double()

    def optimizer(self, model):
        self.optimizers = [torch.optim.SGD(part.parameters(), self.lr) for part in model]

    def run(self, model, pieces):
        generator, critic = model
        self.optimizers[1].zero_grad()
        for x, y in pieces:
            (F.softplus(critic(generator(x).detach())) + F.softplus(-critic(y))).mean().backward()
        self.optimizers[1].step()
        self.optimizers[0].zero_grad(set_to_none=False)
        for x, _ in pieces:
            F.softplus(-critic(generator(x))).mean().backward()
        self.optimizers[0].step()

    def on_rank(self, world, model, batch):
        self.run(model, batch)

    def plainly(self, model, tensors):
        self.run(model, [tensors])

    def update(self, optimizer):
        pass


class AccumulatedOverBatches(Job):
    def update(self, optimizer):
        self.calls = getattr(self, "calls", 0) + 1
        if self.calls % 3 == 0:
            super().update(optimizer)


class GradientPenalty(Job):
    """A double backward through BatchNorm, where `autograd.grad` must not be weighted."""

    lr = 0.002

    def model(self):
        return Residual(nn.BatchNorm1d(6, eps=0.1)).double()

    def loss(self, model, x, y):
        x = x.clone().requires_grad_()
        (slope,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
        return slope.square().mean()


class OnlySomeInputs(BatchNorms):
    def run(self, model, pieces):
        for piece in pieces:
            self.loss(model, *piece).backward(inputs=list(model[0].parameters()))

    def on_rank(self, world, model, batch):
        self.run(model, batch)

    def plainly(self, model, tensors):
        self.run(model, [tensors])


class Checkpointed(Job):
    reentrant = False

    def model(self):
        inner = nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6), nn.Tanh())
        return nn.Sequential(nn.Linear(4, 6), inner, nn.Linear(6, 2)).double()

    def loss(self, model, x, y):
        x = model[0](x)
        for _ in range(2):
            x = checkpoint(model[1], x, use_reentrant=self.reentrant)
        return (model[2](x) - y).square().mean()


class Thawed(Job):
    def model(self):
        model = super().model()
        model[0].requires_grad_(False)
        return model

    def before(self, model, step):
        model[0].requires_grad_(step >= 3)
        model[2].requires_grad_(not 5 <= step < 8)


class Sparse(Job):
    """One table is sparse. The other is sparse for some samples, and dense for others."""

    def data(self):
        return torch.randint(10, (self.samples, 3)), super().data()[1]

    def model(self):
        return nn.ModuleList(nn.Embedding(10, 2, sparse=True) for _ in range(2)).double()

    def loss(self, model, x, y):
        out = model[0](x).sum(1) + model[1](x).mean(1)
        if (x[:, 0] == 0).any():
            out = out + (x[:, :1] == 0) * model[1].weight.sum(0)
        return (out - y).square().mean()

    def optimizer(self, model):
        return torch.optim.SGD(model.parameters(), self.lr)

    def update(self, optimizer):
        assert optimizer.param_groups[0]["params"][0].grad.is_sparse
        super().update(optimizer)


class Complex(Job):
    def model(self):
        return nn.ModuleList([nn.Linear(4, 3, dtype=torch.complex128), nn.Linear(3, 2).double()])

    def loss(self, model, x, y):
        return (model[1](model[0](x.to(torch.complex128)).conj().abs()) - y).square().mean()


class ChannelsLast(Job):
    def data(self):
        return torch.randn(self.samples, 3, 4, 4).double(), super().data()[1]

    def model(self):
        layers = nn.Conv2d(3, 64, 2), nn.BatchNorm2d(64), nn.Conv2d(64, 64, 3), nn.Flatten()
        return (
            nn.Sequential(*layers, nn.Linear(64, 2)).double().to(memory_format=torch.channels_last)
        )

    def update(self, optimizer):
        assert all(p.grad.stride() == p.stride() for p in optimizer.param_groups[0]["params"])
        super().update(optimizer)


class Contrastive(Job):
    def on_rank(self, world, model, batch):
        for x, y in batch:
            z = model(x)
            z = z - world.mean(z.mean(0)) / world.sum(z.square().sum()).sqrt()
            scores = z @ world.concat({"keys": z * y})["keys"].T
            F.cross_entropy(scores, torch.arange(len(x), device=x.device) + batch.offset).backward()

    def loss(self, model, x, y):
        z = model(x)
        z = z - z.mean(0) / z.square().sum().sqrt()
        return F.cross_entropy(z @ (z * y).T, torch.arange(len(x)))


class SpectralNorm(Job):
    """Its buffers change in the forward pass, which an empty rank misses."""

    def model(self):
        model = super().model()
        nn.utils.parametrizations.spectral_norm(model[0])
        return model


class PenaltyOutsideTheLoop(Job):
    def on_rank(self, world, model, batch):
        (0.1 * model[0].weight.square().sum()).backward()
        super().on_rank(world, model, batch)
        (0.1 * model[2].weight.abs().sum()).backward()

    def plainly(self, model, tensors):
        super().plainly(model, tensors)
        (0.1 * model[0].weight.square().sum() + 0.1 * model[2].weight.abs().sum()).backward()


JOBS = {
    "tokens through BatchNorm": TokensThroughBatchNorm(),
    "BatchNorm": BatchNorms(),
    "unused": Unused(),
    "tied": Tied(),
    "shared gradient memory": SharedGradientMemory(steps=4),
    "large": Large(steps=4),
    "several backward calls": SeveralBackwardCalls(),
    "adversarial": Adversarial(),
    "accumulated over batches": AccumulatedOverBatches(),
    "gradient penalty": GradientPenalty(),
    "only some inputs": OnlySomeInputs(),
    "checkpointed": Checkpointed(lr=0.01),
    "checkpointed reentrantly": Checkpointed(lr=0.01, reentrant=True),
    "thawed": Thawed(),
    "sparse": Sparse(),
    "complex": Complex(),
    "channels last": ChannelsLast(steps=4, lr=0.01),
    "contrastive": Contrastive(),
    "spectral norm": SpectralNorm(),
    "penalty outside the loop": PenaltyOutsideTheLoop(),
}


OVER_GLOO = list(JOBS)[:: 1 if IS_THOROUGH else 3]


@pytest.mark.parametrize(
    ("name", "transport"), [*((n, "shm") for n in JOBS), *((n, "torch") for n in OVER_GLOO)]
)
def test_it_learns_what_one_process_learns(name, transport):
    assert_learns_alike(fresh(name), transport=transport)


def fresh(name, **settings):
    return type(JOBS[name])(**vars(JOBS[name]), **settings)


# Not those whose oracle takes the batch whole, or whose result depends on a buffer's history.
CUT = [name for name in JOBS if name not in ("adversarial", "only some inputs", "spectral norm")]
CUT.remove("shared gradient memory")  # Plain PyTorch gets its accumulation wrong.


@pytest.mark.parametrize("name", CUT)
def test_in_micro_batches_too_and_with_the_same_bits_on_request(name):
    def job():
        return fresh(name, samples=26, batch_size=14, micro_batch_size=3)

    assert_learns_alike(job(), n=2)
    runs = (1, "shm"), (3, "shm"), (2, "torch")
    states = [assert_learns_alike(job(), n=n, transport=t, bitwise=True) for n, t in runs]
    torch.testing.assert_close(states, [states[0]] * 3, rtol=0, atol=0)
