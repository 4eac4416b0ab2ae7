import dataclasses
import gc
import weakref
from collections import Counter, OrderedDict, UserDict, defaultdict, deque, namedtuple
from collections.abc import Mapping
from typing import Any

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch import arange as r

from abreast.compat import torch_parallel
from abreast.devices import gather, scatter, scatter_kwargs
from abreast.nested import flatten, map_leaves

TWO = ["cpu", "cpu"]
Point = namedtuple("Point", "x y")


@dataclasses.dataclass
class Box:
    item: Any


def plain(value):
    """Put lists in place of tensors, so that values can be compared with `==`."""
    return map_leaves(lambda x: x.tolist() if torch.is_tensor(x) else x, value)


def test_a_tensor_gives_a_tuple_of_the_pieces_of_chunk():
    assert plain(scatter(r(5), TWO)) == ([0, 1, 2], [3, 4])
    assert plain(scatter(r(5), TWO * 2)) == ([0, 1], [2, 3], [4])
    assert plain(scatter(r(0), TWO)) == ([], [])
    assert plain(scatter(r(4).view(2, 2), TWO, dim=1)) == ([[0], [2]], [[1], [3]])
    with pytest.raises(RuntimeError, match="0-d"):
        scatter(torch.tensor(1), TWO)


def test_anything_else_gives_a_list():
    assert plain(scatter((r(4), r(2)), TWO)) == [([0, 1], [0]), ([2, 3], [1])]
    assert plain(scatter({"x": r(1), "n": 7}, TWO)) == [{"x": [0], "n": 7}]
    assert scatter(7, TWO) == [7, 7]


@pytest.mark.parametrize("value", [object(), "text", [], {}, (), Box([1]), UserDict(a=1), {1}])
def test_other_objects_and_empty_containers_are_repeated_by_reference(value):
    assert [piece is value for piece in scatter(value, TWO)] == [True, True]
    pieces = scatter([r(2), value], TWO)
    assert [piece[1] is value for piece in pieces] == [True, True]
    assert gather(pieces, "cpu")[1] is value


def test_a_dataclass_without_tensors_may_refer_to_itself():
    config = Box(None)
    config.item = [config]
    assert gather(scatter([r(2), config], TWO), "cpu")[1] is config


def test_no_piece_vanishes():
    with pytest.raises(ValueError, match=r"inputs\[0\], of length 4, into 2 .*inputs\[1\].* 1\."):
        scatter((r(4), r(1)), TWO)


def test_a_tensor_passed_twice_is_one_tensor_in_each_piece():
    x = r(4)
    assert [query is key for query, key in scatter((x, x), TWO)] == [True, True]


def test_default_dicts_counters_and_dataclasses_are_rebuilt():
    pieces = scatter([defaultdict(list, a=r(2)), Counter(a=2), Box(r(2))], TWO)
    assert plain(pieces[1]) == [{"a": [1]}, Counter(a=2), Box([1])]
    whole = gather(pieces, "cpu")
    assert plain(whole) == [{"a": [0, 1]}, Counter(a=2), Box([0, 1])]
    for value in (pieces[1], whole):
        assert value[0].default_factory is list and type(value[1]) is Counter


@pytest.mark.parametrize(
    ("inputs", "kwargs", "expected"),
    [
        ((r(2),), None, ((([0],), ([1],)), ({}, {}))),
        ((), {"m": r(2)}, (((), ()), ({"m": [0]}, {"m": [1]}))),
        ((), None, ((), ())),
        ((r(1),), {"flag": True}, ((([0],),), ({"flag": True},))),
        ((7,), {"m": r(1)}, (((7,),), ({"m": [0]},))),
    ],
)
def test_arguments_and_keywords_are_scattered_as_one(inputs, kwargs, expected):
    assert plain(scatter_kwargs(inputs, kwargs, TWO)) == expected
    assert plain(torch_parallel.scatter_kwargs(inputs, kwargs, target_gpus=TWO)) == expected


def test_each_replica_gets_keywords_of_its_own():
    _, (first, second) = scatter_kwargs((r(2),), {}, TWO)
    assert first is not second


def test_gather_joins_tensors_by_key_and_keeps_none():
    result = gather([{"z": None, "y": r(2)}, {"y": r(1), "z": None}], "cpu")
    assert list(plain(result).items()) == [("z", None), ("y", [0, 1, 0])]


def test_gather_keeps_the_type_of_any_sequence():
    best = gather([torch.eye(2).max(1), torch.ones(1, 2).max(1)], "cpu")
    assert type(best) is torch.return_types.max and best.indices.tolist() == [0, 1, 0]
    queue = gather([deque([r(1)]), deque([r(2)])], "cpu")
    assert type(queue) is deque and queue[0].tolist() == [0, 0, 1]


def test_equal_values_come_back_once():
    def output():
        return ["".join("ab"), float("1.5"), Box(3), np.arange(2)]

    *result, array = gather([output(), output()], "cpu")
    assert result == ["ab", 1.5, Box(3)] and array.tolist() == [0, 1]


@pytest.mark.parametrize(
    ("outputs", "phrase"),
    [
        (["a", "b"], "output is 'a' in output 0 but 'b' in output 1"),
        ([{"n": 1}, {"n": 1}, {"n": 2}], "output['n'] is 1 in output 0 but 2 in output 2"),
        ([None, r(1)], "None in output 0 but a tensor"),
        ([r(1), None], "a tensor in output 0 but None"),
        ([r(1), 0], "a tensor in output 0 but 0"),
        ([np.arange(2), np.arange(3)], "array([0, 1])"),
        ([[r(1)], [r(1), r(1)]], "a list of 1 in one and a list of 2"),
        ([[], [r(1)]], "a list of 0 in one and a list of 1"),
        ([{"a": r(1)}, {"b": r(1)}], "a dict of ['a'] in one and a dict of ['b']"),
        ([Box(None), Box([r(1)])], "output.item is a single value in one"),
        ([], "nothing to gather"),
    ],
)
def test_outputs_that_disagree_are_refused_with_the_place(outputs, phrase):
    with pytest.raises(ValueError) as raised:
        gather(outputs, "cpu")
    assert phrase in str(raised.value)


def containers(children):
    dicts = st.dictionaries(st.sampled_from(["b", "a", 0]), children, max_size=3)
    return st.one_of(
        st.lists(children, max_size=3),
        st.lists(children, max_size=3).map(tuple),
        *(dicts.map(cls) for cls in (dict, OrderedDict, UserDict)),
        st.builds(Point, children, children),
        st.builds(Box, children),
    )


# A dtype stands for a tensor, which each test makes and so is alone in holding.
DTYPES = [torch.float32, torch.complex64, torch.int64, torch.bool]
templates = st.recursive(st.sampled_from([*DTYPES, None, "text", 3]), containers, max_leaves=6)
quick = settings(max_examples=50, derandomize=True, deadline=None, database=None)


def filled(template, shape):
    def tensor(dtype):
        values = torch.randint(0, 9, shape).to(dtype)
        return values.requires_grad_(dtype.is_floating_point or dtype.is_complex)

    torch.manual_seed(0)
    return map_leaves(lambda x: tensor(x) if isinstance(x, torch.dtype) else x, template)


def assert_same(ours, theirs):
    assert type(ours) is type(theirs)
    if torch.is_tensor(ours):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    elif isinstance(ours, Mapping):
        assert_same(list(ours.items()), list(theirs.items()))
    elif isinstance(ours, (list, tuple)):
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair)
    elif isinstance(ours, Box):
        assert_same(ours.item, theirs.item)
    else:
        assert ours == theirs


@quick
@given(templates, st.tuples(st.integers(0, 6), st.integers(1, 3)), st.integers(1, 4), st.booleans())
def test_gather_undoes_scatter(template, shape, count, last):
    value, dim = filled(template, shape), -1 if last else 0
    assert_same(gather(scatter(value, ["cpu"] * count, dim), "cpu", dim), value)


@quick
@given(templates)
@example({"a": [Box(torch.float32)], "b": UserDict(c=torch.int64)})
def test_no_reference_cycle_keeps_a_tensor_alive(template):
    def watched_round_trip():
        value = filled(template, (3,))
        calls = scatter_kwargs((value,), {"again": value}, TWO)
        whole = gather(calls[0], "cpu")
        return [weakref.ref(x) for x in flatten((value, calls, whole))[0] if torch.is_tensor(x)]

    gc.disable()
    try:
        assert [alive for alive in watched_round_trip() if alive() is not None] == []
    finally:
        gc.enable()


def test_torchs_names_and_keywords_work():
    pieces = torch_parallel.scatter(inputs=r(3), target_gpus=TWO, dim=0)
    assert torch_parallel.gather(outputs=pieces, target_device=-1, dim=0).tolist() == [0, 1, 2]
    output = torch_parallel.data_parallel(torch.nn.ReLU(), r(3) - 1, device_ids=TWO)
    assert output.tolist() == [0, 0, 1]


def test_is_namedtuple_answers_with_a_warning():
    with pytest.warns(FutureWarning):
        assert torch_parallel.is_namedtuple(Point(1, 2))
        assert not torch_parallel.is_namedtuple((1,))


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_only_accelerators_have_side_streams(device):
    assert torch_parallel._get_stream(torch.device(device)) is None
