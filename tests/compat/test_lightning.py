from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import BatchSampler, Dataset, DistributedSampler

from abreast.compat import demucs
from abreast.compat.lightning import (
    IndexBatchSamplerWrapper,
    LightningDistributedModule,
    UnrepeatedDistributedSampler,
    UnrepeatedDistributedSamplerWrapper,
    _DatasetSamplerWrapper,
    _find_tensors,
    _LightningModuleWrapperBase,
    prepare_for_backward,
)
from harness import launch

FLAGS = "training", "testing", "sanity_checking", "validating", "predicting"


class Lit(nn.Module):
    """What the wrapper takes for a LightningModule."""

    automatic_optimization = True

    def __init__(self):
        super().__init__()
        self._trainer, self.l = None, nn.Linear(1, 1, bias=False)

    def forward(self, *args, **kwargs):
        return "forward", args, kwargs

    def __getattr__(self, name):
        if name.endswith("_step"):
            return lambda *args, **kwargs: (name, args, kwargs)
        return super().__getattr__(name)


def trainer(*flags):
    model = SimpleNamespace(require_backward_grad_sync=True)
    return SimpleNamespace(model=model, **{flag: flag in flags for flag in FLAGS})


def test_the_wrapper_holds_a_lightning_module_or_something_around_one():
    module = Lit()
    wrapper = LightningDistributedModule(module)
    assert isinstance(wrapper, _LightningModuleWrapperBase)
    assert wrapper.lightning_module is wrapper._forward_module is module
    assert list(wrapper.state_dict()) == ["_forward_module.l.weight"]
    around = nn.ModuleDict({"module": module})
    assert _LightningModuleWrapperBase(forward_module=around).lightning_module is module
    with pytest.warns(DeprecationWarning, match="forward_module"):
        assert LightningDistributedModule(Lit(), pl_module=module).lightning_module is module


@pytest.mark.parametrize("arguments", [(), (nn.ReLU(),), (SimpleNamespace(_trainer=None),)])
def test_anything_else_is_refused(arguments):
    with pytest.raises(ValueError, match="must be a LightningModule"):
        LightningDistributedModule(*arguments)


@pytest.mark.parametrize(
    ("flags", "method"),
    [
        (None, "forward"),
        ((), "forward"),
        (FLAGS, "training_step"),
        (FLAGS[1:], "test_step"),
        (("sanity_checking", "predicting"), "validation_step"),
        (FLAGS[3:], "validation_step"),
        (FLAGS[4:], "predict_step"),
    ],
)
@pytest.mark.parametrize("automatic", [True, False])
def test_forward_is_the_step_of_the_first_true_flag(flags, method, automatic):
    module = Lit()
    module._trainer = None if flags is None else trainer(*flags)
    module.automatic_optimization = automatic
    assert LightningDistributedModule(module)(1, a=2) == (method, (1,), {"a": 2})
    if flags is not None:
        syncs = module._trainer.model.require_backward_grad_sync
        assert syncs is (automatic or method != "training_step")


def test_the_step_is_that_of_the_child_around_the_lightning_module():
    around = nn.ModuleDict({"module": Lit()})
    around.module._trainer, around.test_step = trainer("testing"), lambda: "around"
    assert LightningDistributedModule(around)() == "around"


@pytest.mark.parametrize(
    ("move", "device", "dtype"),
    [
        (lambda m: m, "cpu", torch.float32),
        (lambda m: m.double(), "cpu", torch.float64),
        (lambda m: m.half().cpu(), "cpu", torch.float16),
        (lambda m: m.half().float(), "cpu", torch.float32),
        (lambda m: m.type(torch.float64), "cpu", torch.float64),
        (lambda m: m.to("meta").to(torch.half, True), "meta", torch.float16),
        (lambda m: m.to(dtype=torch.half).to(device="meta"), "meta", torch.float16),
        (lambda m: m.to(torch.ones(1, device="meta").double()), "meta", torch.float64),
        pytest.param(
            lambda m: m.cuda(),
            "cuda:0",
            torch.float32,
            marks=[
                pytest.mark.gpu,
                pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA"),
            ],
        ),
    ],
)
def test_moves_are_recorded_here_and_in_nested_lightning_modules(move, device, dtype):
    module = Lit()
    module.inner = Lit()
    for each in (module, module.inner):
        each._device, each._dtype = torch.device("cpu"), torch.float32
    wrapper = LightningDistributedModule(module)
    assert move(wrapper) is wrapper
    expected = torch.device(device), dtype
    assert (wrapper.device, wrapper.dtype) == expected
    assert (module.inner._device, module.inner._dtype) == expected
    assert (module.l.weight.device, module.l.weight.dtype) == expected
    assert not hasattr(module.l, "_device")


@pytest.mark.parametrize("name", ["device", "dtype"])
def test_device_and_dtype_are_read_only(name):
    with pytest.raises(AttributeError):
        setattr(LightningDistributedModule(Lit()), name, None)


def test_ddp_leaves_an_ignored_parameter_alone():
    def main():
        demucs.init()
        module = Lit()
        module.own = nn.Parameter(torch.tensor(float(demucs.rank)))
        module.l.weight.data.fill_(demucs.rank)
        module._ddp_params_and_buffers_to_ignore = ["own"]
        DistributedDataParallel(LightningDistributedModule(module))
        return module.own.item(), module.l.weight.item()

    assert launch(main, n=2) == [(0, 0), (1, 0)]


@dataclass
class Output:
    loss: object


def test_tensors_are_found_depth_first_and_in_dataclasses():
    a, b, c = torch.arange(3)
    assert list(_find_tensors({"p": a, "q": [b, (c, "x")]})) == [0, 1, 2]
    assert list(_find_tensors([Output({"z": c, "a": a}), None])) == [2, 0]
    assert list(_find_tensors(b)) == [1] and list(_find_tensors("text")) == []


def test_prepare_for_backward_turns_averaging_on_after_no_sync():
    def gradient(prepare, has_unused):
        layer = nn.Linear(1, 1, bias=False)
        if has_unused:
            layer.unused = nn.Parameter(torch.ones(1))
        model = DistributedDataParallel(layer, find_unused_parameters=has_unused)
        for _ in range(3):  # DDP rebuilds its buckets after the first pass.
            layer.zero_grad()
            with model.no_sync():
                output = model(torch.tensor([1.0 + 2 * demucs.rank]))
            if prepare:
                assert prepare_for_backward(model, Output(output)) is None
            assert model.require_forward_param_sync is prepare
            output.backward()
        for without in (torch.no_grad, model.no_sync):
            model.require_forward_param_sync = True
            with without():
                prepare_for_backward(model, output)
            assert model.require_forward_param_sync is False
        return layer.weight.grad.item()

    def main():
        demucs.init()
        return gradient(True, False), gradient(True, True), gradient(False, False)

    assert launch(main, n=2) == [(2, 2, 1), (2, 2, 3)]


def test_the_samplers_take_their_place_from_the_group():
    def main():
        demucs.init()
        return [
            list(UnrepeatedDistributedSampler(range(5), shuffle=False)),
            list(UnrepeatedDistributedSampler(range(5))),
            list(UnrepeatedDistributedSampler(range(5), seed=7)),
            list(UnrepeatedDistributedSamplerWrapper([10, 11, 12, 13, 14], shuffle=False)),
        ]

    assert launch(main, n=2) == [
        [[0, 2, 4], [4, 1, 2], [0, 3, 4], [10, 12, 14]],
        [[1, 3], [0, 3], [1, 2], [11, 13]],
    ]


@pytest.mark.parametrize("size", [0, 2, 7])
@pytest.mark.parametrize("drop_last", [False, True])
def test_every_item_comes_once_even_if_a_rank_gets_none(size, drop_last):
    order = torch.randperm(size, generator=torch.Generator().manual_seed(4 + 3)).tolist()
    for rank in range(3):
        sampler = UnrepeatedDistributedSampler(range(size), 3, rank, True, 4, drop_last)
        sampler.set_epoch(3)
        assert isinstance(sampler, DistributedSampler) and sampler.total_size == size
        assert len(sampler) == sampler.num_samples == len(order[rank::3])
        assert list(sampler) == order[rank::3]


class Epochs(list):
    def set_epoch(self, epoch):
        self[:] = range(epoch, 2 * epoch)


def test_the_wrapper_rereads_its_sampler_at_once_and_passes_the_epoch_on():
    sampler = UnrepeatedDistributedSamplerWrapper(Epochs([0, 1]), 2, 1, shuffle=False)
    assert isinstance(sampler.dataset, _DatasetSamplerWrapper)
    first = iter(sampler)
    sampler.set_epoch(4)
    assert (len(sampler), list(sampler), list(first)) == (2, [5, 7], [1])
    without = UnrepeatedDistributedSamplerWrapper([1], 1, 0)
    without.set_epoch(4)
    assert sampler.epoch == without.epoch == 4


def test_a_sampler_as_a_dataset_is_read_at_the_first_index_and_at_each_reset():
    sampler = [1]
    dataset = _DatasetSamplerWrapper(sampler)
    assert isinstance(dataset, Dataset) and dataset._sampler is sampler and len(dataset) == 1
    sampler[0] = 2
    assert dataset[0] == 2
    sampler[0] = 3
    assert dataset[0] == 2
    dataset.reset()
    assert dataset[0] == 3
    with pytest.raises(TypeError, match="__len__"):
        _DatasetSamplerWrapper(iter(sampler))


def test_each_pass_records_its_batches_before_it_yields_them():
    inner = BatchSampler(range(5), 2, False)
    wrapper = IndexBatchSamplerWrapper(inner)
    assert list(wrapper) == (first := wrapper.seen_batch_indices) == [[0, 1], [2, 3], [4]]
    assert [next(iter(wrapper))] == wrapper.seen_batch_indices == [[0, 1]] and len(first) == 3
    assert (len(wrapper), wrapper.batch_size, wrapper.drop_last) == (3, 2, False)
    assert wrapper.sampler is inner.sampler and wrapper._sampler is inner


def test_the_epoch_goes_to_the_batch_sampler_or_else_to_its_sampler():
    batches, items = Epochs(), Epochs()
    batches.sampler = items
    IndexBatchSamplerWrapper(batches).set_epoch(1)
    assert (batches, items) == ([1], [])
    IndexBatchSamplerWrapper(BatchSampler(items, 2, False)).set_epoch(2)
    IndexBatchSamplerWrapper([[0]]).set_epoch(3)
    assert items == [2, 3]
