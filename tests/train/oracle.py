"""Train one job twice: by abreast on real ranks, and by plain PyTorch in this process."""

from contextlib import nullcontext

import torch
from torch import nn

import abreast
from harness import launch


class Job:
    """By default, SGD on a small float64 network. Adam would hide a wrongly scaled gradient.

    Batches of 7, 7, 7 and 2, so that the last leaves ranks empty.
    """

    samples, batch_size, micro_batch_size, steps, lr = 23, 7, None, 12, 0.05

    def __init__(self, **settings):
        vars(self).update(settings)

    def model(self):
        return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 2)).double()

    def data(self):
        return torch.randn(self.samples, 4).double(), torch.randn(self.samples, 2).double()

    def optimizer(self, model):
        return torch.optim.SGD(model.parameters(), self.lr, momentum=0.5, weight_decay=0.01)

    def loss(self, model, x, y):
        return (model(x) - y).square().mean()

    def count(self, x, y):
        """What the loss is a mean over, if not the samples."""
        return None

    def before(self, model, step):
        pass

    def context(self):
        return nullcontext()

    def on_rank(self, world, model, batch):
        for piece in batch:
            with self.context():
                loss, count = self.loss(model, *piece), self.count(*piece)
            loss.backward() if count is None else world.backward(loss, count=count)

    def plainly(self, model, tensors):
        size = len(tensors[0])
        pieces = list(zip(*(t.split(self.micro_batch_size or size) for t in tensors), strict=True))
        counts = [len(p[0]) if self.count(*p) is None else float(self.count(*p)) for p in pieces]
        for piece, count in zip(pieces, counts, strict=True):
            with self.context():
                loss = self.loss(model, *piece)
            if count:
                (loss * (count / sum(counts))).backward()

    def update(self, optimizer):
        optimizer.step()
        optimizer.zero_grad()


def on_ranks(job, bitwise):
    world = abreast.init(seed=0, bitwise=bitwise)
    dataset = torch.utils.data.TensorDataset(*job.data())
    with torch.random.fork_rng():
        torch.manual_seed(1 + world.rank)  # Only rank 0's values may count.
        model = job.model()
    assert world.replicate(model) is model
    optimizer, order = job.optimizer(model), []
    loader = world.loader(
        dataset,
        job.batch_size,
        micro_batch_size=job.micro_batch_size,
        shuffle=True,
        steps=job.steps,
    )
    for batch in loader:
        job.before(model, loader.step)
        job.on_rank(world, model, batch)
        job.update(optimizer)
        order.append(batch.indices)
    return model.state_dict(), order


def in_one_process(job, order):
    torch.manual_seed(0)
    tensors = job.data()
    torch.manual_seed(1)
    model = job.model()
    start = {name: value.clone() for name, value in model.state_dict().items()}
    optimizer = job.optimizer(model)
    for step, indices in enumerate(order):
        job.before(model, step)
        job.plainly(model, [tensor[indices] for tensor in tensors])
        job.update(optimizer)
    return start, model.state_dict()


def assert_learns_alike(job, *, n=3, transport="shm", tolerance=1e-11, bitwise=False):
    """All ranks end on the same bits, within `tolerance` of plain PyTorch. Return their state."""
    results = launch(on_ranks, job, bitwise, n=n, transport=transport)
    state, order = results[0]
    assert len(order) == job.steps
    torch.testing.assert_close(results, [results[0]] * n, rtol=0, atol=0)
    start, expected = in_one_process(job, order)
    torch.testing.assert_close(dict(state), dict(expected), rtol=0, atol=tolerance)
    assert (
        max((expected[k] - start[k]).abs().max() for k in start if start[k].dtype != torch.bool)
        > 10 * tolerance
    )
    return state
