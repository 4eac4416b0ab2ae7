"""Lightning 1.9's own classes beside ours, and its Trainer on both."""

import sys
from contextlib import ExitStack, contextmanager
from dataclasses import make_dataclass
from unittest import mock

import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.overrides import distributed as theirs
from pytorch_lightning.plugins.environments import TorchElasticEnvironment
from pytorch_lightning.strategies import DDPStrategy
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

from abreast.compat import demucs
from abreast.compat import lightning as ours
from harness import launch

pytestmark = pytest.mark.timeout(600)


@contextmanager
def ours_in_their_place():
    """Lightning's modules import these by name, so each of them is patched."""
    originals = {name: getattr(theirs, name) for name in ours.__all__}
    with ExitStack() as stack:
        for path, module in list(sys.modules.items()):
            for name, original in originals.items():
                if path.startswith("pytorch_lightning") and vars(module).get(name) is original:
                    stack.enter_context(mock.patch.object(module, name, getattr(ours, name)))
        yield


class Regression(pl.LightningModule):
    def __init__(self, automatic=True):
        super().__init__()
        self.automatic_optimization = automatic
        self.net = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))
        self.steps, self.used = [], set()

    def loss(self, rows):
        return (self.net(rows[:, :3]) - rows[:, 3:]).square().mean()

    def training_step(self, rows, number):
        self.used.add(type(self.trainer.model.module))
        loss = self.loss(rows)
        if self.automatic_optimization:
            return loss
        self.optimizers().zero_grad()
        self.manual_backward(loss)
        self.optimizers().step()

    def validation_step(self, rows, number):
        self.steps.append(("validation", self.loss(rows).item(), str(self.dtype)))

    def test_step(self, rows, number):
        self.steps.append(("test", self.loss(rows).item(), str(self.dtype)))

    def predict_step(self, rows, number):
        batches = self.trainer.predict_dataloaders[0].batch_sampler
        self.used |= {type(batches), type(batches.sampler)}
        return self.net(rows[:, :3]).flatten().tolist()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


class Indices(pl.callbacks.BasePredictionWriter):
    def write_on_epoch_end(self, trainer, module, predictions, batch_indices):
        self.seen = batch_indices[0]


def fit_and_predict(automatic, find_unused, precision):
    torch.manual_seed(0)
    model, rows, indices = Regression(automatic), torch.randn(11, 4), Indices("epoch")
    start = model.net[0].weight.tolist()
    trainer = pl.Trainer(
        accelerator="cpu",
        devices=2,
        strategy=DDPStrategy(find_unused_parameters=find_unused),
        plugins=[TorchElasticEnvironment()],
        precision=precision,
        max_epochs=2,
        callbacks=[indices],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(model, DataLoader(rows, 2, shuffle=True), DataLoader(rows, 4))
    trainer.test(model, DataLoader(rows, 4), verbose=False)
    predictions = trainer.predict(model, DataLoader(rows, 4))
    assert model.net[0].weight.tolist() != start
    weights = [parameter.tolist() for parameter in model.parameters()]
    return (weights, indices.seen, predictions, model.steps), model.used


def test_the_trainer_fits_and_predicts_to_the_same_bits_with_our_classes():
    names = [
        "LightningDistributedModule",
        "IndexBatchSamplerWrapper",
        "UnrepeatedDistributedSamplerWrapper",
    ]

    def main():
        demucs.init()  # Lightning takes the group that is up. Its own listens on every interface.
        results = []
        for case in [(True, True, 32), (True, False, 64), (False, True, 32), (False, False, 32)]:
            expected, used = fit_and_predict(*case)
            assert used == {getattr(theirs, name) for name in names}
            with ours_in_their_place():
                actual, used = fit_and_predict(*case)
            assert used == {getattr(ours, name) for name in names}
            assert actual == expected, case
            results.append(actual[:2])
        return results

    for first, second in zip(*launch(main, n=2), strict=True):
        assert first[0] == second[0]
        assert (first[1], second[1]) == ([[0, 2, 4, 6], [8, 10]], [[1, 3, 5, 7], [9]])


@pytest.mark.parametrize("size", [0, 3, 10])
@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("name", ["", "Wrapper"])
def test_the_samplers_yield_the_same(name, shuffle, size):
    def passes(module, rank):
        kind = getattr(module, f"UnrepeatedDistributedSampler{name}")
        sampler = kind(range(50, 50 + size), 3, rank, shuffle=shuffle, drop_last=True)
        batches = module.IndexBatchSamplerWrapper(BatchSampler(sampler, 2, False))
        for epoch in range(3):
            sampler.set_epoch(epoch)
            yield list(batches), batches.seen_batch_indices, len(batches), batches.batch_size
            yield len(sampler), sampler.num_samples, sampler.total_size, batches.drop_last

    for rank in range(3):
        assert list(passes(ours, rank)) == list(passes(theirs, rank))


@pytest.mark.parametrize(
    "move",
    [
        lambda m: m.double(),
        lambda m: m.half().float().cpu(),
        lambda m: m.type(torch.half),
        lambda m: m.to("meta", torch.double),
        lambda m: m.to(torch.ones(1).half()),
        lambda m: m.to(dtype=torch.half, non_blocking=True),
    ],
)
def test_the_wrapper_moves_a_lightning_module_the_same(move):
    def facts(module):
        wrapper = move(module.LightningDistributedModule(Regression()))
        places = [(each.device, each.dtype) for each in (wrapper, wrapper.lightning_module)]
        return places, {key: (t.device, t.dtype) for key, t in wrapper.state_dict().items()}

    assert facts(ours) == facts(theirs)


def test_the_defects_are_real_and_are_gone():
    def facts(module):
        model = Regression()
        model.own = nn.Parameter(torch.tensor(float(demucs.rank)))
        model._ddp_params_and_buffers_to_ignore = ["own"]
        DistributedDataParallel(module.LightningDistributedModule(model))
        inner = DistributedSampler(range(5))
        module.UnrepeatedDistributedSamplerWrapper(inner).set_epoch(3)
        try:
            empty = list(module.UnrepeatedDistributedSampler(range(2), 3, 2))
        except AssertionError:
            empty = "raises"
        return {
            "ignored parameter": model.own.item(),
            "seed 7": list(module.UnrepeatedDistributedSampler(range(5), seed=7)),
            "inner epoch": inner.epoch,
            "empty rank": empty,
            "set_epoch": hasattr(module.IndexBatchSamplerWrapper([]), "set_epoch"),
            "tensors": len(list(module._find_tensors([make_dataclass("Out", "x")(model.own)]))),
        }

    def main():
        demucs.init()
        before, after = facts(theirs), facts(ours)
        return {key: (before[key], after[key]) for key in before}

    assert launch(main, n=2)[1] == {
        "ignored parameter": (0, 1),
        "seed 7": ([0, 3], [1, 2]),
        "inner epoch": (0, 3),
        "empty rank": ("raises", []),
        "set_epoch": (False, True),
        "tensors": (0, 1),
    }
