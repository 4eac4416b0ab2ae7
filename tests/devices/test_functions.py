import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck

from abreast.devices import Broadcast, Gather, ReduceAddCoalesced, Scatter
from abreast.devices.coalesce import copy_coalesced

CPU, META = torch.device("cpu"), torch.device("meta")
TWO = [CPU, CPU]


def lists(tensors):
    return [tensor.tolist() for tensor in tensors]


def leaves(*values):
    return [torch.tensor(value, requires_grad=True) for value in values]


@pytest.mark.filterwarnings("ignore:All the tensors to gather are scalars")
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
@pytest.mark.parametrize(
    ("function", "arguments", "shapes"),
    [
        (Broadcast, (TWO,), [(2,), (1, 2), ()]),
        (ReduceAddCoalesced, (CPU, 2), [(2,), (1, 1), (2,), (1, 1)]),
        (Scatter, (TWO, None, 0), [(3, 2)]),
        (Scatter, (TWO, [1, 2], -1), [(1, 3)]),
        (Gather, (CPU, 1), [(2, 1), (2, 2)]),
        (Gather, (CPU, 0), [(), ()]),
    ],
)
def test_first_and_second_derivatives_are_right(function, arguments, shapes, dtype):
    torch.manual_seed(0)
    inputs = [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]
    assert gradcheck(lambda *xs: function.apply(*arguments, *xs), inputs)
    assert gradgradcheck(lambda *xs: function.apply(*arguments, *xs), inputs)


def test_broadcast_goes_device_by_device_and_only_the_first_shares_storage():
    a, b = torch.tensor([1.0, 2.0]), torch.tensor([3.0])
    outputs = Broadcast.apply([CPU, CPU, CPU], a, b)
    assert isinstance(outputs, tuple) and lists(outputs) == [[1, 2], [3]] * 3
    assert (outputs[0].data_ptr(), outputs[1].data_ptr()) == (a.data_ptr(), b.data_ptr())
    assert len({output.data_ptr() for output in outputs}) == 6
    assert Broadcast.apply(TWO) == ()


def test_outputs_of_an_input_that_needs_no_gradient_need_none():
    (a,), b = leaves([1.0]), torch.ones(1)
    assert [x.requires_grad for x in Broadcast.apply(TWO, a, b)] == [True, False, True, False]
    sums = ReduceAddCoalesced.apply(CPU, 2, b, b, a, b)
    assert [x.requires_grad for x in sums] == [True, False]


def test_broadcast_sums_the_gradients_of_the_copies_that_were_used():
    both, one, unused = leaves([1.0], [1.0], [1.0])
    outputs = Broadcast.apply(TWO, both, one, unused)
    (2 * outputs[0] + 3 * outputs[3] + 7 * outputs[4]).backward()
    assert (both.grad.item(), one.grad.item(), unused.grad) == (5, 7, None)


def test_changing_one_copy_in_place_does_not_disturb_anothers_backward():
    (weight,), statistic = leaves([3.0]), torch.zeros(1)
    *_, weight_copy, statistic_copy = Broadcast.apply(TWO, weight, statistic)
    loss = weight_copy.square()
    statistic_copy.add_(1)
    loss.backward()
    assert (weight.grad.item(), statistic.item()) == (6, 0)


@pytest.mark.parametrize("buffer_bytes", [1, 40, 2**20])
def test_coalesced_copies_keep_values_dtypes_and_formats(buffer_bytes):
    tensors = [
        torch.arange(6.0).view(2, 3),
        torch.tensor([True, False]),
        torch.tensor(7.0),
        torch.tensor([2**60 + 1]),
        torch.empty(0, 2),
        torch.tensor([1 + 2j]).conj(),
        torch.tensor([3j]),
        torch.arange(8.0)[::2],
        torch.arange(5.0),
        torch.eye(2).to_sparse(),
        torch.rand(1, 2, 2, 2).to(memory_format=torch.channels_last),
    ]
    for copies in copy_coalesced(tensors, TWO, buffer_bytes=buffer_bytes):
        torch.testing.assert_close(copies, tensors, rtol=0, atol=0)
        assert copies[-1].stride() == tensors[-1].stride()


def test_small_tensors_travel_together_up_to_the_buffers_size():
    (copies,) = copy_coalesced([torch.ones(2) for _ in range(5)], [CPU], buffer_bytes=16)
    assert [copy.untyped_storage().nbytes() for copy in copies] == [16, 16, 16, 16, 8]


def test_reduce_adds_each_input_over_devices_and_leaves_the_terms_alone():
    terms = [torch.tensor([value]) for value in (1.0, 2.0, 10.0, 20.0)]
    sums = ReduceAddCoalesced.apply(CPU, 2, *terms)
    assert isinstance(sums, tuple) and lists(sums) == [[11], [22]]
    assert lists(terms) == [[1], [2], [10], [20]]


@pytest.mark.parametrize("second", [False, True])
@pytest.mark.parametrize("first", [False, True])
def test_a_sum_is_sparse_if_all_its_terms_are(first, second):
    a, b = torch.eye(2), torch.tensor([[0.0, 5.0], [0.0, 1.0]])
    terms = a.to_sparse() if first else a, b.to_sparse() if second else b
    (total,) = ReduceAddCoalesced.apply(CPU, 1, *terms)
    assert total.is_sparse == (first and second)
    assert total.to_dense().tolist() == [[1, 5], [0, 2]]


@pytest.mark.parametrize(("count", "lengths"), [(2, [1, 1, 1]), (0, [1]), (1, []), (1, [1, 2])])
def test_terms_that_do_not_line_up_are_refused(count, lengths):
    with pytest.raises(ValueError, match="Pass"):
        ReduceAddCoalesced.apply(CPU, count, *map(torch.ones, lengths))


def test_scatter_cuts_at_the_given_sizes():
    pieces = Scatter.apply(TWO, [1, 3], 0, torch.arange(4))
    assert isinstance(pieces, tuple) and lists(pieces) == [[0], [1, 2, 3]]
    assert lists(Scatter.apply(TWO, [0, 2], 0, torch.arange(2))) == [[], [0, 1]]


@pytest.mark.parametrize("sizes", [[1, 2], [4], [1, 1, 2], [5, -1]])
def test_sizes_that_do_not_fit_are_refused(sizes):
    with pytest.raises(RuntimeError, match="sizes"):
        Scatter.apply(TWO, sizes, 0, torch.arange(4))


def test_scalars_gather_into_a_vector_with_a_warning_and_get_scalar_gradients():
    a, b = leaves(1.0, 2.0)
    with pytest.warns(UserWarning, match="scalars") as caught:
        vector = Gather.apply(CPU, 0, a, b)
    vector.backward(torch.tensor([3.0, 4.0]))
    assert vector.tolist() == [1, 2] and lists([a.grad, b.grad]) == [3, 4]
    assert caught[0].filename == __file__


@pytest.mark.parametrize(("dim", "shapes"), [(0, [(), (1,)]), (1, [(), ()]), (0, [])])
def test_tensors_that_cannot_be_concatenated_are_refused(dim, shapes):
    with pytest.raises(RuntimeError, match="cannot be gathered"):
        Gather.apply(CPU, dim, *map(torch.ones, shapes))


def test_outputs_land_on_their_targets():
    x = torch.ones(3, 2)

    def placed(*tensors):
        return [(tensor.device, len(tensor)) for tensor in tensors]

    assert placed(*Scatter.apply(["cpu", "meta"], None, 0, x)) == [(CPU, 2), (META, 1)]
    assert placed(*Broadcast.apply([META, CPU], x, x[:1])) == [
        (device, length) for device in (META, CPU) for length in (3, 1)
    ]
    assert placed(Gather.apply(META, 0, x, x.to(META))) == [(META, 6)]
    assert placed(*ReduceAddCoalesced.apply(META, 1, x, x.to(META))) == [(META, 3)]
    assert placed(Gather.apply(-1, 0, x)) == [(CPU, 3)]


def test_gradients_return_to_each_inputs_own_device():
    here, there = (torch.ones(2, device=device, requires_grad=True) for device in (CPU, META))
    outputs = Broadcast.apply([META], here.to(META), there)
    (gradient,) = torch.autograd.grad(Gather.apply(META, 0, *outputs).sum(), there)
    assert (gradient.device, gradient.shape) == (META, (2,))
    (on_cpu, _) = Broadcast.apply([CPU, META], here)
    assert torch.autograd.grad(on_cpu.sum(), here)[0].tolist() == [1, 1]


@pytest.mark.parametrize("index", [-1, 4096])
def test_an_int_is_never_the_cpu(index):
    with pytest.raises(RuntimeError, match="An int always names an accelerator"):
        Scatter.apply([index], None, 0, torch.ones(2))


@pytest.mark.skipif(torch.accelerator.is_available(), reason="needs a machine without one")
@pytest.mark.parametrize("target", [0, "cuda", torch.device("cuda", 0)])
def test_a_missing_accelerator_is_an_error_that_offers_the_cpu(target):
    with pytest.raises(RuntimeError, match="'cpu'"):
        Broadcast.apply([target], torch.ones(2))


@pytest.mark.parametrize("devices", [[], "cpu", CPU, 0])
def test_devices_must_be_a_list_with_something_in_it(devices):
    with pytest.raises(ValueError, match="one or more devices"):
        Broadcast.apply(devices, torch.ones(2))
