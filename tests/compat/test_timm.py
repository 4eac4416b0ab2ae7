import copy
import os
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch import nn, tensor
from torch.nn.parallel import DistributedDataParallel

import abreast
from abreast.compat import timm
from harness import both_transports, launch


def on_two(function, transport="shm"):
    """Return what `function(rank)` returns, or raises, on each of two ranks."""

    def main():
        rank = timm.init_distributed_device_so("cpu")["global_rank"]
        try:
            return function(rank)
        except abreast.AbreastError as error:
            return error

    return launch(main, n=2, transport=transport)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@both_transports
def test_reduce_tensor_divides_the_sum_and_rounds_once(transport):
    half, double, nan = torch.float16, torch.float64, float("nan")
    cases = [
        (torch.float32, [1, 2], [3, 6], 2, tensor([2.0, 4.0])),
        (torch.float32, [1, 2], [3, 6], 1, tensor([4.0, 8.0])),
        (torch.float32, 1, 2, 4, tensor(0.75)),
        (torch.float32, [[]], [[]], 2, torch.empty(1, 0)),
        (double, [nan, 1], [1, nan], 2, tensor([nan, nan], dtype=double)),
        (half, 40000, 40000, 2, tensor(40000, dtype=half)),
        (half, 2048, 1, 3, tensor(683, dtype=half)),
        (torch.bfloat16, 2.0**127, 2.0**127, 2, tensor(2.0**127, dtype=torch.bfloat16)),
        (torch.complex64, [1 + 2j], [3 - 4j], 2, tensor([2 - 1j])),
        (torch.int64, [1, -5], [2, 1], 2, tensor([1.5, -2], dtype=double)),
        (torch.int64, 2**62, 2**62, 1, tensor(2.0**63, dtype=double)),
        (torch.int64, 2**60 + 1, -(2**60), 1, tensor(1, dtype=double)),
        (torch.uint8, 200, 200, 1, tensor(400, dtype=double)),
        # gloo refuses these three, and adds truths as bytes.
        (torch.int16, 30000, 30000, 1, tensor(60000, dtype=double)),
        (torch.uint32, 2**32 - 1, 1, 1, tensor(2**32, dtype=double)),
        (torch.uint64, 2**63, 2**63, 2, tensor(2.0**63, dtype=double)),
        (torch.bool, [True, True], [True, False], 2, tensor([1, 0.5], dtype=double)),
    ]

    def main(rank):
        for dtype, *values, n, expected in cases:
            own = tensor(values[rank], dtype=dtype)
            result = timm.reduce_tensor(own, n)
            assert_same(result, expected)
            assert_same(own, tensor(values[rank], dtype=dtype))
            assert result is not own
        tiny = timm.reduce_tensor(tensor(448.0).to(torch.float8_e4m3fn), 2)
        assert (tiny.dtype, tiny.item()) == (torch.float8_e4m3fn, 448)
        return len(cases)

    assert on_two(main, transport) == [len(cases)] * 2


@both_transports
def test_strided_views_are_read_and_written_by_their_own_elements(transport):
    def main(rank):
        base = torch.arange(6.0) + 10 * rank
        square = torch.arange(4.0).view(2, 2)
        unlike = square.t().contiguous().t() if rank else square
        results = [timm.reduce_tensor(x, 1).tolist() for x in (base[::2], unlike, base[:2] * 0)]
        assert timm.reduce_tensor(tensor([1j]).conj(), 1).item() == -2j
        assert timm.reduce_tensor(tensor(1).expand(2), 1).tolist() == [2, 2]
        for reduce in (False, True):
            model = nn.Module()
            model.register_buffer("running_mean", (whole := base.clone())[::2])
            model.register_buffer("running_var", tensor([2 + 2 * rank], dtype=torch.int16))
            timm.distribute_bn(model, 2, reduce)
            results.append(whole.tolist() + model.running_var.tolist())
        return results

    sums = [[10, 14, 18], [[0, 2], [4, 6]], [0, 0]]
    assert on_two(main, transport) == [
        [*sums, [0, 1, 2, 3, 4, 5, 2], [5, 1, 7, 3, 9, 5, 3]],
        [*sums, [0, 11, 2, 13, 4, 15, 2], [5, 11, 7, 13, 9, 15, 3]],
    ]


@both_transports
@pytest.mark.parametrize(
    ("call", "phrase"),
    [
        (lambda rank: timm.reduce_tensor(torch.ones(2 + rank), 2), "tensor: float32 (3,)"),
        (lambda rank: timm.reduce_tensor(torch.ones(1).to((torch.half, torch.double)[rank]), 2),
         "tensor: float16 (1,)"),
        (lambda rank: timm.distribute_bn(nn.BatchNorm1d(2 + rank), 2), "mean: float32 (3,)"),
        (lambda rank: timm.distribute_bn([nn.ReLU(), batch_norm(0)][rank], 2, True), "absent"),
        (lambda rank: timm.distribute_bn(batch_norm(0), 2, rank), "reduce=True"),
    ],
)  # fmt: skip
def test_a_mismatch_raises_on_every_rank(call, phrase, transport):
    for error in on_two(call, transport):
        assert isinstance(error, abreast.OutOfStep) and phrase in str(error)


def test_without_a_group_this_process_is_the_group():
    own, model = tensor([1.0, 2.0], requires_grad=True), batch_norm(1)
    result = timm.reduce_tensor(own, 2)
    result.sum().backward()
    assert result.tolist() == [0.5, 1.0] and own.grad.tolist() == [0.5, 0.5]
    for reduce in (False, True):
        assert timm.distribute_bn(model, 1, reduce) is None
        assert statistics(model) == (2, 3, 1)


def test_the_wrong_kind_of_argument_is_named():
    with pytest.raises(abreast.ConfigError, match=r"takes a dense tensor, not 0\.5"):
        timm.reduce_tensor(0.5, 1)
    with pytest.raises(abreast.ConfigError, match="not a dict"):
        timm.distribute_bn({}, 1)


def batch_norm(rank):
    layer = nn.BatchNorm1d(1)
    layer.running_mean.fill_(2 * rank)
    layer.running_var.fill_(1 + 2 * rank)
    layer.num_batches_tracked.fill_(rank)
    return layer


def statistics(layer):
    return layer.running_mean.item(), layer.running_var.item(), layer.num_batches_tracked.item()


class ModelEma:
    def __init__(self, model):
        self.ema = model


@both_transports
@pytest.mark.parametrize(("reduce", "expected"), [(False, (0, 1)), (True, (1, 2))])
def test_distribute_bn_reaches_every_running_statistic_and_nothing_else(
    reduce, expected, transport
):
    def main(rank):
        layers = [batch_norm(rank) for _ in range(6)]
        buffer = layers[0].running_mean
        models = [
            layers[0],
            ModelEma(DistributedDataParallel(layers[1], init_sync=False)),
            SimpleNamespace(_orig_mod=layers[2]),
            nn.ModuleDict({"module": layers[3], "beside": layers[4], "again": layers[4]}),
            layers[5].half(),
        ]
        for model in models:
            timm.distribute_bn(model, 2, reduce=reduce)
        assert layers[0].running_mean is buffer
        return set(map(statistics, layers))

    assert on_two(main, transport) == [{(*expected, 0)}, {(*expected, 1)}]


def test_unwrap_model_takes_ema_then_module_then_the_compiled_original():
    class Derived(ModelEma):
        module = None

    model = nn.Linear(1, 1)
    compiled = SimpleNamespace(_orig_mod=model)
    assert timm.unwrap_model(Derived(SimpleNamespace(module=compiled, _orig_mod=None))) is model
    model.ema = copy.deepcopy(model)
    assert timm.unwrap_model(model) is model


@pytest.mark.parametrize(("rank", "local_rank"), [(2, 0), (0, 0), (3, 1)])
def test_primaries_are_the_zeros(rank, local_rank):
    args = SimpleNamespace(rank=rank, local_rank=local_rank)
    assert timm.is_primary(args) is timm.is_global_primary(args) is (rank == 0)
    assert timm.is_primary(args, local=True) is timm.is_local_primary(args) is (local_rank == 0)


OPEN_MPI = "OMPI_COMM_WORLD_LOCAL_RANK=1 OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=4"
SBATCH = "SLURM_NTASKS=4 SLURM_PROCID=0 SLURM_LOCALID=0"


def environment(text):
    return mock.patch.dict(os.environ, [pair.split("=") for pair in text.split()], clear=True)


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ("", (0, 0, 1)),
        ("LOCAL_RANK=1 RANK=5 WORLD_SIZE=8", (1, 5, 8)),
        (OPEN_MPI, (1, 3, 4)),
        ("MPI_LOCALRANKID=1 PMI_RANK=3 PMI_SIZE=4", (1, 3, 4)),
        (SBATCH, (0, 0, 1)),
        (f"{SBATCH} {OPEN_MPI}", (1, 3, 4)),
        ("WORLD_SIZE=8 SLURM_STEP_ID=0 SLURM_PROCID=5 SLURM_LOCALID=1", (1, 5, 8)),
    ],
)
def test_the_environment_gives_local_rank_rank_and_size(variables, expected):
    with environment(variables):
        info = timm.world_info_from_env()
        assert type(info) is tuple and info == expected
        assert timm.is_distributed_env() is (expected[2] > 1)


ALONE = {"device": "cpu", "global_rank": 0, "local_rank": 0, "world_size": 1, "distributed": False}


@pytest.mark.parametrize("device", ["cpu", torch.device("cpu"), "cpu:0", "meta"])
def test_one_process_keeps_its_device_and_starts_no_group(device):
    with environment(""):
        assert timm.init_distributed_device_so(device) == {**ALONE, "device": str(device)}
        assert not os.environ and not torch.distributed.is_initialized()


def test_a_batch_script_without_srun_is_one_process_and_is_told_so():
    with environment(SBATCH), pytest.warns(abreast.AbreastWarning, match="srun"):
        assert timm.init_distributed_device_so("cpu") == ALONE


def test_a_half_set_environment_does_not_pass_for_one_process():
    with environment("WORLD_SIZE=2"), pytest.raises(abreast.ConfigError, match="RANK is not"):
        timm.init_distributed_device_so("cpu")


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without CUDA")
@pytest.mark.parametrize("fields", [{}, {"device": "cuda:1"}, {"device": "npu"}])
def test_a_missing_accelerator_is_an_error_and_not_the_cpu(fields):
    with environment(""), pytest.raises(AssertionError, match="is not available"):
        timm.init_distributed_device(SimpleNamespace(**fields))


def test_init_distributed_device_writes_five_fields_and_may_be_repeated():
    def main():
        args = SimpleNamespace(device="cpu")
        devices = [timm.init_distributed_device(args) for _ in range(2)]
        return devices, vars(args), torch.distributed.get_backend()

    fields = {"device": "cpu", "distributed": True, "world_size": 2, "rank": 1, "local_rank": 1}
    assert launch(main, n=2)[1] == ([torch.device("cpu")] * 2, fields, "gloo")


def test_any_other_device_gets_the_local_rank_as_its_index():
    def main():
        with pytest.warns(abreast.AbreastWarning, match="index of device='meta:7' is dropped"):
            indexed = timm.init_distributed_device_so("meta:7")["device"]
        return indexed, timm.init_distributed_device_so(torch.device("meta"))["device"]

    assert launch(main, n=2) == [("meta:0", "meta:0"), ("meta:1", "meta:1")]


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_each_rank_reduces_on_its_own_gpu():
    def main():
        device = timm.init_distributed_device(SimpleNamespace())
        mean = timm.reduce_tensor(tensor(1.0 + device.index, device=device), 2)
        assert mean.device == device and torch.cuda.current_device() == device.index
        return str(device), torch.distributed.get_backend(), mean.item()

    assert abreast.launch(main, n=2) == [("cuda:0", "nccl", 1.5), ("cuda:1", "nccl", 1.5)]
