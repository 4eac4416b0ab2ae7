import copy

import pytest
import torch
from torch import nn
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close

from abreast.devices import Broadcast, Gather, ReduceAddCoalesced, data_parallel, gather, scatter
from abreast.devices.streams import side_stream
from tests.gpu.ways import needs_cuda

# These run in pytest's own process, which never loads the stand-in.
pytestmark = [pytest.mark.gpu, needs_cuda]


@pytest.fixture
def gpus():
    """Two GPUs, or the only one twice."""
    return [0, torch.cuda.device_count() - 1]


def test_each_gpu_has_one_side_stream():
    current = torch.device("cuda", torch.cuda.current_device())
    stream = side_stream(current)
    assert stream is side_stream(torch.device("cuda"))
    assert stream.stream_id != torch.accelerator.current_stream().stream_id
    with pytest.raises(AssertionError, match="cuda"):
        side_stream(torch.device("xpu", 0))


@pytest.mark.parametrize("pinned", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_a_tensor_goes_to_the_gpus_and_comes_back(gpus, pinned, dtype):
    x = torch.randn(1001, 1000, dtype=dtype, pin_memory=pinned)
    pieces = scatter(x, gpus)
    assert [piece.device for piece in pieces] == [torch.device("cuda", i) for i in gpus]
    assert torch.equal(gather(pieces, -1), x)


def test_the_callers_stream_waits_for_the_copy_and_stays_current():
    x = torch.ones(2**24, dtype=torch.int32, pin_memory=True)
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        totals = [scatter(x, ["cuda"])[0].sum() for _ in range(8)]
        assert torch.cuda.current_stream() == stream
        assert [total.item() for total in totals] == [2**24] * 8


def test_gradients_cross_between_the_cpu_and_the_gpus(gpus):
    def through_all_four(a, b):
        copies = Broadcast.apply(["cpu", *gpus], a, b)
        sums = ReduceAddCoalesced.apply(gpus[-1], 2, *(x.square() for x in copies))
        return Gather.apply("cpu", 0, *scatter(a, gpus), *sums)

    a = torch.randn(3, dtype=torch.float64, requires_grad=True)
    b = torch.randn(2, dtype=torch.float64, device="cuda", requires_grad=True)
    assert gradcheck(through_all_four, (a, b), nondet_tol=1e-12)
    assert gradgradcheck(through_all_four, (a, b), nondet_tol=1e-12)


@pytest.mark.parametrize("home", ["cpu", "cuda:0"])
def test_data_parallel_on_gpus_agrees_with_the_cpu(gpus, home):
    torch.manual_seed(0)
    reference = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Tanh()).double()
    model, x = copy.deepcopy(reference).to(home), torch.randn(7, 3, dtype=torch.float64)
    expected, actual = data_parallel(reference, x, ["cpu", "cpu"]), data_parallel(model, x, gpus)
    expected.square().sum().backward()
    actual.square().sum().backward()

    assert actual.device == torch.device("cuda", 0)
    assert_close(actual.cpu(), expected)
    assert_close(model.state_dict(), reference.state_dict(), check_device=False)
    assert_close(model[0].weight.grad, reference[0].weight.grad.to(home))
