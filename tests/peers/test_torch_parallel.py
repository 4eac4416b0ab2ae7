"""torch's own scatter and gather beside ours.

Its autograd functions refuse the CPU, so `chunk` and `cat` stand in for them. What is compared
is therefore the walk over nested values, and not the copies between devices.
"""

import inspect
from collections import Counter, OrderedDict, defaultdict, namedtuple
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import arange as r
from torch.nn.parallel import _functions
from torch.nn.parallel import scatter_gather as theirs

from abreast.compat import torch_parallel as ours

CPU = torch.device("cpu")
TWO = [CPU, CPU]
Pair = namedtuple("Pair", "first second")


@dataclass
class Box:
    content: object


@pytest.fixture(autouse=True)
def their_functions_on_the_cpu(monkeypatch):
    scatter = SimpleNamespace(apply=lambda devices, _, dim, x: x.chunk(len(devices), dim))
    gather = SimpleNamespace(apply=lambda device, dim, *pieces: torch.cat(pieces, dim))
    monkeypatch.setattr(theirs, "Scatter", scatter)
    monkeypatch.setattr(theirs, "Gather", gather)


def nested(*leaves):
    tensors = st.integers(0, 9).map(lambda start: r(start, start + 20).view(4, 5))

    def containers(items):
        lists = st.lists(items, min_size=1, max_size=3)
        dicts = st.dictionaries(st.sampled_from("abc"), items, min_size=1)
        pairs = st.builds(Pair, items, items)
        return lists | lists.map(tuple) | dicts | dicts.map(OrderedDict) | pairs

    values = st.recursive(tensors | st.sampled_from(leaves), containers, max_leaves=8)
    return values.filter(lambda value: "tensor" in repr(value))


@given(nested(None, "text", 7, (), [], {}), st.integers(1, 5), st.sampled_from([0, 1, -1]))
def test_scatter_gives_the_same(value, count, dim):
    devices = [CPU] * count
    assert repr(ours.scatter(value, devices, dim)) == repr(theirs.scatter(value, devices, dim))


@given(nested(None, 7), st.none() | nested("text").map(lambda value: {"key": value}))
def test_scatter_kwargs_gives_the_same(value, kwargs):
    for inputs in ((value,), ()):
        expected = theirs.scatter_kwargs(inputs, kwargs, TWO)
        assert repr(ours.scatter_kwargs(inputs, kwargs, TWO)) == repr(expected)


@given(nested(None, (), [], {}), st.integers(1, 3), st.sampled_from([0, 1]))
def test_gather_gives_the_same(value, count, dim):
    outputs = theirs.scatter(value, [CPU] * count, dim)
    assert repr(ours.gather(outputs, "cpu", dim)) == repr(theirs.gather(outputs, "cpu", dim))


def outcome(call, module):
    try:
        return repr(call(module)).replace("tensor", "")
    except Exception as error:
        return type(error)


@pytest.mark.parametrize(
    ("call", "original", "corrected"),
    [
        (lambda m: m.scatter((r(4), r(1)), TWO), "[(([0, 1]), ([0]))]", ValueError),
        (lambda m: m.scatter(defaultdict(int, a=r(2)), TWO)[1]["a"], TypeError, "([1])"),
        (lambda m: dict(m.scatter(Counter(a=2), TWO)[0]), "{('a', 2): 1}", "{'a': 2}"),
        (lambda m: m.scatter(Box(r(2)), TWO)[1].content, "([0, 1])", "([1])"),
        (lambda m: len(m.scatter_kwargs((r(1),), {"flag": True}, TWO)[0]), "2", "1"),
        (lambda m: list(map(len, m.scatter_kwargs((7,), {"m": r(1)}, TWO))), "[2, 1]", "[1, 1]"),
        (lambda m: m.gather(["a", "a"], "cpu")[:4], "'<map'", "'a'"),
        (lambda m: m.gather([1, 1], "cpu"), TypeError, "1"),
        (lambda m: m.gather([Box(r(1))] * 2, "cpu").content, TypeError, "([0, 0])"),
        (lambda m: m.gather([None, r(1)], "cpu"), "None", ValueError),
        (lambda m: m.gather([{"a": r(1)}, {"b": r(1)}], "cpu"), KeyError, ValueError),
    ],
)
def test_the_defects_are_real_and_are_gone(call, original, corrected):
    assert outcome(call, theirs) == original
    actual = outcome(call, ours)
    assert actual == corrected if isinstance(corrected, str) else issubclass(actual, corrected)


def test_their_functions_refuse_the_cpu_and_ours_take_it():
    for name, arguments in (("Broadcast", (TWO, r(2))), ("Gather", ("cpu", 0, r(1), r(1)))):
        with pytest.raises(AssertionError, match="CPU"):
            getattr(_functions, name).apply(*arguments)
        assert len(getattr(ours, name).apply(*arguments)) == 2
    assert ours._get_stream(CPU) is _functions._get_stream(CPU) is None


@pytest.mark.parametrize("value", [Pair(1, 2), (1,), [1]])
def test_is_namedtuple_answers_and_warns_the_same(value):
    with pytest.warns(FutureWarning) as warnings:
        assert ours.is_namedtuple(value) is theirs.is_namedtuple(value)
    assert len(warnings) == 2


@pytest.mark.parametrize("name", ["scatter", "scatter_kwargs", "gather", "data_parallel"])
def test_the_parameters_are_the_same(name):
    def parameters(function):
        return [(p.name, p.default) for p in inspect.signature(function).parameters.values()]

    original = getattr(theirs, name, torch.nn.parallel.data_parallel)
    assert parameters(getattr(ours, name)) == parameters(original)
