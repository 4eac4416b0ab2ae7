"""Ways to train a sharded model, each beside the same in plain PyTorch.

Batches of 7, 7, 7 and 2, so that pieces are uneven and the last batch leaves ranks empty. SGD with
momentum and weight decay, so that a gradient of zeros shows where there should be None.
"""

from contextlib import nullcontext

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import abreast


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(6, 7), nn.Linear(7, 6)

    def forward(self, x):
        return x + self.down(self.up(x).tanh())


class Net(nn.Module):
    def __init__(self, layer=Layer, depth=3):
        super().__init__()
        self.stem, self.head = nn.Linear(4, 6), nn.Linear(6, 2)
        self.layers = nn.ModuleList(layer() for _ in range(depth))

    def encode(self, x):
        h = self.stem(x)
        for number, layer in enumerate(self.layers):
            h = self.through(number, layer, h, x)
        return h

    def through(self, number, layer, h, x):
        return layer(h)

    def forward(self, x):
        return self.head(self.encode(x))


class Case:
    samples, batch_size, micro_batch_size, steps, tolerance = 23, 7, None, 8, 1e-11
    net, options, loader_options = Net, None, None

    def __init__(self, **settings):
        vars(self).update(settings)

    def model(self):
        return self.net().double()

    def data(self):
        return torch.randn(self.samples, 4).double(), torch.randn(self.samples, 2).double()

    def optimizer(self, model):
        return torch.optim.SGD(model.parameters(), 0.05, momentum=0.5, weight_decay=0.01)

    def loss(self, model, x, y):
        return (model(x) - y).square().mean()

    def count(self, x, y):
        return None

    def context(self, device):
        return nullcontext()

    def before(self, model, step):
        pass

    def prepare(self, world, model, place):
        return place(model, **(self.options or {}))

    def on_rank(self, world, model, batch):
        for piece in batch:
            with self.context(world.device):
                loss, count = self.loss(model, *piece), self.count(*piece)
            loss.backward() if count is None else world.backward(loss, count=count)

    def plainly(self, model, tensors):
        size = len(tensors[0])
        pieces = list(zip(*(t.split(self.micro_batch_size or size) for t in tensors), strict=True))
        counts = [len(p[0]) if self.count(*p) is None else float(self.count(*p)) for p in pieces]
        for piece, count in zip(pieces, counts, strict=True):
            with self.context(torch.device("cpu")):
                loss = self.loss(model, *piece)
            if count:
                (loss * (count / sum(counts))).backward()

    def update(self, model, optimizer, step, clip):
        optimizer.step()
        optimizer.zero_grad()


class Counted(Case):
    """Some pieces have nothing to count, and their loss is NaN."""

    def loss(self, model, x, y):
        return (model(x) - y)[y > 0.5].square().mean()

    def count(self, x, y):
        return (y > 0.5).sum()


class Weighted(Case):
    def on_rank(self, world, model, batch):
        for x, y in batch:
            world.backward((model(x) - y).square().sum(), weight=1 / (2 * batch.size))


class Totalled(Case):
    """`batch.total` runs the model, on the ranks that have a piece."""

    def on_rank(self, world, model, batch):
        outputs = batch.total(lambda piece: model(piece[0]).numel())
        for x, y in batch:
            world.backward((model(x) - y).square().sum(), weight=1 / outputs)


class TwoLosses(Case):
    def loss(self, model, x, y):
        return (model(x) - y).square().mean() + model(x.flip(1)).abs().mean()

    def on_rank(self, world, model, batch):
        for x, y in batch:
            first, second = (model(x) - y).square().mean(), model(x.flip(1)).abs().mean()
            first.backward()
            second.backward()


class Expert(Layer):
    """Its second half serves only a few samples, and its `spare` none."""

    def __init__(self):
        super().__init__()
        self.rare, self.spare = nn.Linear(6, 6), nn.Linear(6, 6)

    def forward(self, h, chosen):
        h = super().forward(h)
        return h + chosen[:, None] * self.rare(h) if chosen.any() else h


class Routed(Net):
    """Pieces use different parameters, and skip different blocks."""

    def __init__(self):
        super().__init__(Expert, 4)

    def through(self, number, layer, h, x):
        takes = x[:, number] > -0.2
        return (
            torch.where(takes[:, None], layer(h, takes & (x[:, 0] > 1.0)), h) if takes.any() else h
        )


class Late(Case):
    """Steps repeat for long enough to be expected. Then a block is left out, and comes back."""

    samples, batch_size, steps = 30, 6, 16

    class net(Net):
        skipped = None

        def through(self, number, layer, h, x):
            takes = (x[:, 0] > 0) | (number != 1 or self.skipped != "some")
            if number == self.skipped or not takes.any():
                return h
            return torch.where(takes[:, None], layer(h), h)

    def before(self, model, step):
        model.skipped = {5: 2, 10: "some", 11: "some"}.get(step)


class Adapter(nn.Module):
    def __init__(self):
        super().__init__()
        self.base = Layer().requires_grad_(False)
        self.a, self.b = nn.Linear(6, 1, bias=False), nn.Linear(1, 6, bias=False)

    def forward(self, x):
        return self.base(x) + self.b(self.a(x))


class Frozen(Case):
    """LoRA, with a stem that is thawed later."""

    def model(self):
        return Net(Adapter).double()

    def before(self, model, step):
        model.stem.requires_grad_(step >= 4)


class Scaled(Layer):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.tensor(0.7))

    def forward(self, x):
        return super().forward(x) * self.gain


class Tied(Net):
    """Ties outside the blocks, between a block and the outside, and between blocks. Scalars too."""

    def __init__(self):
        super().__init__(Scaled)
        self.again, self.extra = nn.Linear(4, 6), nn.Linear(6, 7)
        self.again.weight, self.extra.weight = self.stem.weight, self.layers[0].up.weight
        self.layers[2].down.weight = self.layers[1].down.weight
        self.temperature = nn.Parameter(torch.tensor(1.3))

    def forward(self, x):
        return self.head(self.encode(x) + self.extra(self.again(x))[:, 1:]) / self.temperature


class Foreach(Case):
    """As on a GPU, where the optimizer refuses a mix of DTensors and others."""

    net = Tied

    def optimizer(self, model):
        return torch.optim.SGD(model.parameters(), 0.02, momentum=0.5, foreach=True)


def checkpointed(reentrant):
    class Checkpointed(Net):
        def through(self, number, layer, h, x):
            return checkpoint(layer, h, use_reentrant=reentrant)

    return Checkpointed


class Looped(Net):
    def through(self, number, layer, h, x):
        return self.layers[0](layer(h) / 2)


class ByMethod(Case):
    """The model's own `forward` is never called."""

    net = Tied

    def loss(self, model, x, y):
        return (model.head(model.encode(x)) - y).square().mean()


class InPlace(Case):
    """Each block returns a view, which the next layer changes."""

    def model(self):
        layers = nn.Linear(2, 5), nn.ReLU(True), nn.Linear(5, 5), nn.ReLU(True), nn.Linear(5, 1)
        return nn.Sequential(nn.Unflatten(1, (2, 2)), *layers, nn.Flatten()).double()


class Normed(Layer):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(6)

    def forward(self, x):
        return self.norm(super().forward(x))


class WithNorm(Case):
    samples, batch_size = 27, 8

    def model(self):
        return Net(Normed).double()


class Contrastive(Case):
    """A collective of the user's lies between the forward and the backward pass."""

    net = Routed

    def on_rank(self, world, model, batch):
        for x, y in batch:
            output = model(x)
            (output - y - world.concat(output).mean(0)).square().mean().backward()

    def loss(self, model, x, y):
        output = model(x)
        return (output - y - output.mean(0)).square().mean()


class Beside(Case):
    def model(self):
        return nn.Sequential(Net(), nn.Tanh(), nn.Linear(2, 4), Net()).double()

    def prepare(self, world, model, place):
        place(model[0]), world.replicate(model[2]), place(model[3])

    def optimizer(self, model):
        return torch.optim.SGD([{"params": part.parameters()} for part in model], 0.05, 0.5)


class Clipped(Case):
    net = Tied

    def update(self, model, optimizer, step, clip):
        if step % 2:  # So gradients also add up over two batches.
            assert clip(model.parameters(), 0.1) > 0.1
            super().update(model, optimizer, step, clip)


class ClippedByTorch(Case):
    net = Tied

    def update(self, model, optimizer, step, clip):
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        super().update(model, optimizer, step, clip)


class Outside(Case):
    """DDP style: no loop, and every rank has the same rows."""

    def on_rank(self, world, model, batch):
        x, y = (tensor[batch.indices].to(world.device) for tensor in self.tensors)
        with world.no_sync():
            (self.loss(model, x, y) / 4).backward()
        (self.loss(model, x, y) * 0.75).backward()


class Autocast(Case):
    micro_batch_size, tolerance = 2, 1e-5
    steps = 1

    def model(self):
        return Net()

    def data(self):
        return [tensor.float() for tensor in super().data()]

    def context(self, device):
        return torch.autocast(device.type, torch.bfloat16)

    batch_size = 8  # So that a piece's weight is a power of two, which bfloat16 does not round.


class Narrow(Layer):
    def __init__(self):
        super().__init__()
        self.shift = nn.Parameter(torch.randn(6))

    def forward(self, x):
        return super().forward(x) + self.shift


class TwoDtypes(Case):
    tolerance = 1e-6

    def model(self):
        model = Net(Narrow).double()
        model.spare = nn.Parameter(torch.ones(3))
        for layer in model.layers:
            layer.shift.data = layer.shift.data.float()
        return model


class Compiled(Case):
    samples, batch_size, micro_batch_size, steps = 12, 6, 2, 3

    def prepare(self, world, model, place):
        for layer in model.layers:
            layer.compile(backend="aot_eager")
        return place(model)


class Dropping(Case):
    def loss(self, model, x, y):
        return (model(F.dropout(x)) - y).square().mean()


def by_tokens():
    lengths = [1 + 7 * index % 5 for index in range(23)]
    return Counted(loader_options={"lengths": lengths, "max_tokens": 6})


CASES = {
    "uneven pieces": Case(),
    "micro-batches": Case(micro_batch_size=2),
    "one block": Case(options={"blocks": []}),
    "blocks within blocks": Case(options={"blocks": [Layer, nn.Linear]}),
    "count": Counted(),
    "count, micro-batches": Counted(micro_batch_size=1),
    "weight": Weighted(micro_batch_size=3),
    "batch.total": Totalled(),
    "max_tokens": by_tokens(),
    "two backward passes": TwoLosses(),
    "different ways": Case(net=Routed),
    "different ways, micro-batches": Case(net=Routed, micro_batch_size=1),
    "a routine that breaks": Late(),
    "frozen": Frozen(),
    "tied and scalar": Foreach(),
    "checkpointed": Case(net=checkpointed(False), micro_batch_size=3),
    "checkpointed, reentrant": Case(net=checkpointed(True)),
    "a block that runs again": Case(net=Looped),
    "by another method": ByMethod(micro_batch_size=2),
    "in place": InPlace(),
    "BatchNorm": WithNorm(),
    "BatchNorm, micro-batches": WithNorm(micro_batch_size=4),
    "contrastive": Contrastive(),
    "beside others": Beside(micro_batch_size=2),
    "clipped": Clipped(),
    "clipped by torch": ClippedByTorch(),
    "outside the loop": Outside(net=Tied),
    "outside the loop, reentrant": Outside(net=checkpointed(True)),
    "autocast": Autocast(),
    "two dtypes": TwoDtypes(),
}
if torch.__version__ < "2.10":  # Its clipping adds 1e-6 to each rank's part of the norm.
    del CASES["clipped by torch"]


def whole(model):
    state = model.state_dict().items()
    return {k: v.full_tensor().cpu() if hasattr(v, "full_tensor") else v.cpu() for k, v in state}


def slices(model):
    """Return this rank's state with no collective: (rows,) for a slice, or else the tensor."""

    def part(value):
        if not hasattr(value, "to_local"):
            return value.cpu()
        return (
            (value.to_local().cpu(),) if value.placements[0].is_shard() else value.to_local().cpu()
        )

    return {name: part(value) for name, value in model.state_dict().items()}


def joined(parts):
    """Put all ranks' `slices` together. What is no slice must be equal on all."""
    state = {}
    for name, first in parts[0].items():
        if isinstance(first, tuple):
            state[name] = torch.cat([theirs[name][0] for theirs in parts])
        else:
            assert all(torch.equal(theirs[name], first) for theirs in parts), name
            state[name] = first
    return state


def on_rank(case, shards=True):
    world = abreast.init()
    torch.manual_seed(0)
    case.tensors = case.data()
    with torch.random.fork_rng([]):
        torch.manual_seed(1 + world.rank)  # Only rank 0's values may count.
        model = case.model()
    case.prepare(world, model, world.shard_model if shards else world.replicate)
    optimizer, order = case.optimizer(model), []
    loader = world.loader(
        torch.utils.data.TensorDataset(*case.tensors),
        case.batch_size,
        micro_batch_size=case.micro_batch_size,
        shuffle=True,
        seed=5,
        steps=case.steps,
        **(case.loader_options or {}),
    )
    for step, batch in enumerate(loader):
        case.before(model, step)
        case.on_rank(world, model, batch)
        case.update(model, optimizer, step, world.clip_grad_norm_)
        order.append(batch.indices)
    return slices(model), order


def on_ranks(cases, bitwise=False, shards=True):
    abreast.init(seed=0, bitwise=bitwise)
    results = {}
    for name, case in cases.items():
        try:
            results[name] = on_rank(case, shards)
        except Exception as error:
            error.args = (f"in the case {name!r}", *error.args)
            raise
    return results


def in_one_process(case, order):
    torch.manual_seed(0)
    tensors = case.data()
    torch.manual_seed(1)
    model = case.model()
    optimizer = case.optimizer(model)
    start = {name: value.clone() for name, value in model.state_dict().items()}
    for step, indices in enumerate(order):
        case.before(model, step)
        case.plainly(model, [tensor[indices] for tensor in tensors])
        case.update(model, optimizer, step, nn.utils.clip_grad_norm_)
    assert max((v - start[k]).abs().max() for k, v in model.state_dict().items()) > 1e-3
    return dict(model.state_dict())


def assert_all_learn_alike(cases, results):
    for name, case in cases.items():
        torch.testing.assert_close(
            joined([theirs[name][0] for theirs in results]),
            in_one_process(case, results[0][name][1]),
            rtol=0,
            atol=case.tolerance,
            msg=lambda message, name=name: f"{name}: {message}",
        )
