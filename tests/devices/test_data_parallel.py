import copy
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from abreast.devices import data_parallel

TWO = ["cpu", "cpu"]


class Tagger(nn.Module):
    """Has tied, frozen, unused and parametrized weights, and a layer that caches its own."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(7, 3)
        self.recur = nn.LSTM(3, 3, batch_first=True)
        self.mix = nn.utils.parametrizations.weight_norm(nn.Linear(3, 3))
        self.mix.bias.requires_grad_(False)
        self.head = nn.Linear(3, 7, bias=False)
        self.head.weight = self.embed.weight
        self.unused = nn.Linear(1, 1)

    def forward(self, tokens, *, scale, mask):
        hidden = self.mix(self.recur(self.embed(tokens))[0]) * mask[..., None]
        return {"logits": self.head(hidden) * scale, "extra": (hidden, None)}


@pytest.mark.parametrize(("count", "samples"), [(1, 5), (2, 5), (3, 5), (4, 5), (2, 1)])
def test_outputs_and_gradients_are_those_of_a_plain_call(count, samples):
    torch.manual_seed(0)
    model = Tagger().double()
    parameters = list(model.parameters())
    tokens = torch.randint(7, (samples, 2))
    mask = torch.rand(samples, 2, dtype=torch.float64, requires_grad=True)
    keywords = {"scale": 2, "mask": mask}

    def with_gradients(output):
        wanted = [mask, *(p for p in parameters if p.requires_grad)]
        loss = output["logits"].square().mean()
        return output, torch.autograd.grad(loss, wanted, allow_unused=True)

    expected = with_gradients(model(tokens, **keywords))
    actual = with_gradients(data_parallel(model, tokens, ["cpu"] * count, module_kwargs=keywords))
    assert_close(actual, expected, rtol=0, atol=1e-12)
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    assert_close(with_gradients(model(tokens, **keywords)), expected, rtol=0, atol=0)


def test_a_layer_that_is_used_twice_keeps_its_parameter_and_learns():
    def weights(call):
        layer = nn.Linear(1, 1, bias=False).double()
        nn.init.ones_(layer.weight)
        model, seen = nn.Sequential(layer, layer), []
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(3):
            call(model, torch.ones(4, 1).double()).mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            seen.append(layer.weight.item())
        return seen

    assert weights(lambda model, x: model(x)) == pytest.approx([0.8, 0.64, 0.512])
    assert weights(lambda model, x: data_parallel(model, x, TWO)) == pytest.approx(
        [0.8, 0.64, 0.512]
    )


def test_a_gradient_penalty_reaches_the_weights():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 3), nn.Tanh()).double()
    x = torch.randn(3, 2, dtype=torch.float64, requires_grad=True)

    def penalty_gradients(output):
        (slope,) = torch.autograd.grad(output.sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), list(model.parameters()))

    assert_close(penalty_gradients(data_parallel(model, x, TWO)), penalty_gradients(model(x)))


def test_a_tuple_is_the_positional_arguments_and_dim_is_where_they_split():
    a, b = torch.rand(2, 3), torch.rand(2, 3)
    loss = nn.MSELoss(reduction="none")
    assert_close(data_parallel(loss, (a, b), TWO, dim=1), loss(a, b))


def test_batch_norm_sees_one_piece_and_keeps_the_first_ones_statistics():
    torch.manual_seed(0)
    model, x = nn.BatchNorm1d(2), torch.randn(6, 2)
    first, second = copy.deepcopy(model), copy.deepcopy(model)
    output = data_parallel(model, x, TWO)
    output.square().sum().backward()
    assert_close(output, torch.cat([first(x[:3]), second(x[3:])]))
    assert_close(model.state_dict(), first.state_dict())


def test_a_module_may_change_its_input_in_place():
    model = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(1, 1))
    x = torch.tensor([[-1.0], [2.0], [3.0]])
    data_parallel(model, x, TWO).sum().backward()
    assert model[1].weight.grad.item() == 5


def test_sparse_gradients_stay_sparse():
    model = nn.Embedding(4, 1, sparse=True)
    data_parallel(model, torch.tensor([0, 2, 2]), TWO).sum().backward()
    assert model.weight.grad.is_sparse
    assert model.weight.grad.to_dense().flatten().tolist() == [1, 0, 2, 0]


def test_autocast_and_grad_mode_reach_every_piece():
    model, x = nn.Linear(2, 2), torch.ones(4, 2)
    with torch.autocast("cpu", dtype=torch.bfloat16):
        assert data_parallel(model, x, TWO).dtype == torch.bfloat16
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert not data_parallel(model, x, TWO).requires_grad


def test_a_call_with_nothing_to_split_runs_once():
    class Source(nn.Module):
        def forward(self, length=3):
            return torch.arange(length)

    assert data_parallel(Source(), (), TWO).tolist() == [0, 1, 2]
    assert data_parallel(Source(), 2, TWO).tolist() == [0, 1]


def test_one_device_returns_a_scalar_as_a_scalar():
    assert data_parallel(nn.L1Loss(), (torch.ones(2), torch.zeros(2)), ["cpu"]).tolist() == 1


def test_by_default_it_runs_on_whatever_the_machine_has():
    assert data_parallel(nn.ReLU(), torch.tensor([-1.0, 2.0])).tolist() == [0, 2]


def test_pieces_run_on_their_devices_and_the_module_stays_where_it_is():
    model, seen = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3)), []
    model[0].register_forward_hook(lambda m, _, y: seen.append((m.weight.device.type, len(y))))
    for devices in (["cpu", "meta"], ["meta", "meta"]):
        output = data_parallel(model, torch.ones(5, 2), devices, output_device="meta")
        assert output.is_meta and output.shape == (5, 3)
    assert seen == [("cpu", 3), ("meta", 2), ("meta", 3), ("meta", 2)]
    assert not any(tensor.is_meta for tensor in model.state_dict().values())


def test_an_error_in_a_piece_reaches_the_caller_and_leaves_the_module_whole():
    model = nn.Embedding(2, 1)
    weight = model.weight
    with pytest.raises(IndexError):
        data_parallel(model, torch.tensor([0, 9]), TWO)
    assert model.weight is weight


def test_no_reference_cycle_keeps_a_replica_alive():
    model, watched = nn.Linear(2, 2), []
    model.register_forward_hook(lambda m, x, y: watched.extend(map(weakref.ref, (m.weight, *x, y))))
    gc.disable()
    try:
        data_parallel(model, torch.ones(4, 2), TWO).sum().backward()
        assert [alive() is None for alive in watched] == [False] + [True] * 5
    finally:
        gc.enable()
