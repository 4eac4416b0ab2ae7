import copy
import gc
import pickle
import weakref

import pytest
import torch
from torch import nn

import abreast
from harness import both_transports, launch


def test_the_model_stays_plain_and_its_copies_are_not_replicated():
    def main():
        world = abreast.init()
        model = nn.Sequential(nn.Linear(1, 1), nn.BatchNorm1d(1))
        keys = list(model.state_dict())
        assert type(world.replicate(model)) is nn.Sequential and list(model.state_dict()) == keys
        if world.is_main:  # A copy that was still tied to the other rank would wait for it.
            for plain in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
                plain(torch.randn(3, 1)).sum().backward()
                assert plain[1].num_batches_tracked == 1
        assert model[0].weight.grad is None
        gone = [weakref.ref(model[0].weight), weakref.ref(model[1])]
        del model
        gc.collect()
        return [reference() for reference in gone]

    assert launch(main, n=2) == [[None, None]] * 2


@both_transports
def test_rank_0s_values_reach_all_whatever_their_size_or_strides(transport):
    def main():
        world = abreast.init()
        model = nn.Module()
        model.big = nn.Parameter(torch.full((5_000_000,), world.rank + 1.0))
        model.register_buffer("flag", torch.tensor(world.is_main))
        model.register_buffer("wide", torch.tensor([world.rank + 1]).expand(3))
        world.replicate(model)
        return model.big.unique().item(), model.flag.item(), model.wide.tolist()

    assert launch(main, n=2, transport=transport) == [(1, True, [1, 1, 1])] * 2


def test_without_sync_statistics_are_per_piece_and_then_averaged():
    def main():
        world = abreast.init()
        norm = world.replicate(nn.BatchNorm1d(1, momentum=1.0), sync_batch_norm=False)
        means = []
        for batch in world.batches(
            [[torch.tensor([[0.0], [2]])], [torch.tensor([[4.0], [8]])], []][world.rank]
        ):
            means = [round(norm(x).mean().item(), 6) for x in batch]
        return means, [buffer.item() for buffer in norm.buffers()]

    assert launch(main, n=3) == [([0], [3.5, 5, 1])] * 2 + [([], [3.5, 5, 1])]


class Remembers(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("last", torch.zeros(()))
        self.register_buffer("seen", None)

    def forward(self, x):
        self.last.data.copy_(x[0])
        self.seen = x.clone()


def remember(micro):
    world = abreast.init()
    model = world.replicate(Remembers(), buffers="first")
    for batch in world.loader(torch.arange(1.0, 6), 4, micro_batch_size=micro):
        for x in batch:
            model(x)
        world.last = model.last.item(), model.seen.tolist()
        assert world.gather(world.last) == [world.last] * world.size
    return world.last


@both_transports
@pytest.mark.parametrize("micro", [None, 2])
def test_on_request_buffers_are_copied_from_the_first_piece(transport, micro):
    assert launch(remember, micro, n=3, transport=transport) == [(5, [5])] * 3


@pytest.mark.parametrize("first", [0, 1])
def test_buffers_can_still_be_resized_as_quantization_observers_do(first):
    def main():
        world, model = abreast.init(), nn.Module()
        model.register_buffer("seen", torch.zeros(first))
        world.replicate(model, buffers="first")
        for batch in world.loader(torch.arange(1.0, 6), 2):
            for x in batch:
                model.seen.resize_(len(model.seen) + 1)[-1] = x[0]
        return model.seen[first:].tolist()

    assert launch(main, n=2) == [[1, 3, 5]] * 2


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no torch.jit.script")
def test_a_scripted_model_gets_the_whole_gradient_and_the_first_pieces_buffers():
    data = torch.arange(12.0).view(6, 2)

    def main():
        world = abreast.init()
        world.replicate(torch.jit.script(nn.BatchNorm1d(2).eval()))
        model = world.replicate(
            torch.jit.script(nn.BatchNorm1d(2)), sync_batch_norm=False, buffers="first"
        )
        for batch in world.loader(data, 6):
            for x in batch:
                (model(x) * x).mean().backward()
        return model.running_mean, model.bias.grad

    for running_mean, gradient in launch(main, n=2):
        torch.testing.assert_close(running_mean, 0.1 * data[:3].mean(0))
        torch.testing.assert_close(gradient, data.mean(0) / 2)


def in_torchscript():
    """Later releases of torch have dropped these."""
    if hasattr(torch.jit, "script"):
        yield torch.jit.script(nn.Sequential(nn.BatchNorm1d(2)))
    if hasattr(torch.jit, "trace"):
        yield torch.jit.trace(nn.BatchNorm1d(2), torch.eye(2))


def test_what_cannot_be_replicated_is_named():
    def main():
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.tensor import Replicate, distribute_tensor

        world = abreast.init()
        spread = distribute_tensor(torch.ones(2), init_device_mesh("cpu", (2,)), [Replicate()])
        for thing, words in [
            (nn.ParameterList([nn.Parameter(spread)]), "a DTensor"),
            (nn.LazyLinear(2), "weight, which has no values yet"),
            (nn.Sequential(nn.SyncBatchNorm(2)), "convert_sync_batchnorm"),
            (nn.parallel.DistributedDataParallel(nn.Linear(1, 1)), "pass the bare model"),
            *((model, "TorchScript hides it") for model in in_torchscript()),
            (nn.Embedding(3, 2, max_norm=0.5), r"renorm_\(2.0, 0, 0.5\)"),
            (nn.EmbeddingBag(3, 2, max_norm=1), "max_norm"),
            ([nn.Linear(1, 1)], "not this list"),
        ]:
            with pytest.raises(abreast.ConfigError, match=words):
                world.replicate(thing)

    launch(main, n=2)


def test_training_inside_on_main_leaves_the_ranks_in_step():
    def main():
        world = abreast.init()

        def gradient():
            w = world.replicate(nn.Parameter(torch.ones(())))
            for batch in world.loader(torch.tensor([1.0, 1, 1, 5]), 4, micro_batch_size=3):
                for x in batch:
                    (w * x).mean().backward()
            return round(w.grad.item(), 6)

        return world.on_main(gradient), gradient()

    assert launch(main, n=2) == [(2, 2)] * 2


@both_transports
@pytest.mark.parametrize("bitwise", [False, True])
def test_a_steps_gradient_and_pieces_are_freed_without_the_collector(transport, bitwise):
    def main():
        world = abreast.init(bitwise=bitwise)
        model, references = world.replicate(nn.Linear(2, 2)), []
        gc.disable()
        for batch in world.loader(torch.ones(40, 2), 4, micro_batch_size=2):
            for x in batch:
                model(x).sum().backward()
                references += [weakref.ref(x), weakref.ref(model.weight.grad)]
            references.append(weakref.ref(model.weight.grad))
            model.zero_grad()
        return [place for place, reference in enumerate(references[:-6]) if reference() is not None]

    assert launch(main, n=2, transport=transport) == [[], []]
