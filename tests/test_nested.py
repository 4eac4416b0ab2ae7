import dataclasses
import enum
import functools
import gc
import operator
import types
import weakref
from collections import ChainMap, Counter, OrderedDict, UserDict, defaultdict, namedtuple
from collections.abc import Mapping
from typing import Any

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.fx.immutable_collections import immutable_dict, immutable_list
from torch.nn.utils.rnn import pack_sequence

from abreast.errors import ConfigError
from abreast.nested import MAX_DEPTH, flatten, map_leaves

Point = namedtuple("Point", "x y")


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    first: Any
    second: Any


class Pair(tuple):
    def __new__(cls, left, right):
        return super().__new__(cls, (left, right))


class Tagged(list):
    def __init__(self, tag, items):
        super().__init__(items)
        self.tag = tag


class KeysAsAttributes(dict):
    def __init__(self, **items):
        super().__init__(**items)
        self.__dict__ = self


class AttributesAsKeys(dict):
    __getattr__ = dict.__getitem__


class View(Mapping):
    def __init__(self, data):
        self.data = data

    def __getitem__(self, key):
        return self.data[key]

    def __iter__(self):
        return iter(self.data)

    def __len__(self):
        return len(self.data)


def containers(children):
    dicts = st.dictionaries(st.sampled_from(["a", "b", 0, 1, (2,), None]), children, max_size=3)
    return st.one_of(
        st.lists(children, max_size=3),
        st.lists(children, max_size=3).map(tuple),
        *(dicts.map(cls) for cls in (dict, OrderedDict, UserDict, View)),
        *(st.builds(cls, children, children) for cls in (Point, Frozen, Pair)),
    )


values = st.recursive(st.integers(), containers, max_leaves=8)
quick = settings(max_examples=50, derandomize=True, deadline=None, database=None)


def spelt_out(value, leaf=lambda x: x):
    """Show every type, key and leaf in order, without the code under test."""
    if isinstance(value, Mapping):
        return type(value), [(key, spelt_out(item, leaf)) for key, item in value.items()]
    if isinstance(value, (list, tuple)):
        return type(value), [spelt_out(item, leaf) for item in value]
    if isinstance(value, Frozen):
        return Frozen, spelt_out(value.first, leaf), spelt_out(value.second, leaf)
    return leaf(value)


@quick
@given(values, st.booleans())
def test_rebuilding_changes_the_leaves_and_nothing_else(value, sort_keys):
    before = spelt_out(value)
    leaves, structure = flatten(value, sort_keys=sort_keys)
    assert spelt_out(structure.rebuild(map(str, leaves))) == spelt_out(value, str)
    assert spelt_out(value) == before


@quick
@given(values)
def test_each_path_leads_to_its_leaf(value):
    leaves, structure = flatten(value, sort_keys=True)
    assert [eval(path, {"x": value}) for path in structure.paths("x")] == leaves


def outline(structure):
    return structure.kind, structure.keys, [outline(child) for child in structure.children]


@quick
@given(values, values)
def test_there_is_a_mismatch_exactly_when_outlines_differ(a, b):
    ours, theirs = flatten(a)[1], flatten(b)[1]
    assert (ours.mismatch(theirs) is None) == (outline(ours) == outline(theirs))
    assert ours.mismatch(flatten(map_leaves(str, a))[1]) is None


def test_sorted_keys_pair_up_whatever_their_order_and_types():
    ours = flatten({"a": 1, 0: 2, None: 3}, sort_keys=True)
    theirs = flatten({None: 3, "a": 1, 0: 2}, sort_keys=True)
    assert ours[0] == theirs[0]
    assert outline(ours[1]) == outline(theirs[1])


@pytest.mark.parametrize(
    "value",
    [
        Counter(a=2),
        defaultdict(list, a=1),
        ChainMap({"a": 1}, {"b": 2}),
        types.MappingProxyType({"a": 1}),
        immutable_dict(a=1),
        immutable_list([1, 2]),
        AttributesAsKeys(a=1),
        KeysAsAttributes(a=1),
        Tagged("t", [1, 2]),
        torch.Size([2, 3]),
    ],
    ids=lambda value: type(value).__name__,
)
def test_awkward_containers_keep_their_type_and_are_not_changed(value):
    before = spelt_out(value)
    assert spelt_out(map_leaves(operator.neg, value)) == spelt_out(value, operator.neg)
    assert spelt_out(value) == before


def test_what_a_container_holds_besides_its_items_is_kept():
    assert map_leaves(str, defaultdict(list, a=1)).default_factory is list
    assert map_leaves(str, Tagged("t", [1])).tag == "t"
    assert map_leaves(str, KeysAsAttributes(a=1)).a == "1"


def test_torchs_own_tuples_are_rebuilt():
    best = map_leaves(torch.neg, torch.tensor([[1.0, 3.0]]).max(1))
    assert (best.values.item(), best.indices.item()) == (-3, -1)
    packed = pack_sequence([torch.ones(2), torch.ones(1)])
    copied = map_leaves(lambda x: x if x is None else x.clone(), packed)
    assert type(copied) is type(packed) and copied.batch_sizes.tolist() == [2, 1]


def test_a_dataclass_is_not_initialised_again_and_forgets_what_it_cached():
    @dataclasses.dataclass
    class Sample:
        x: int
        scale: dataclasses.InitVar[int]
        scaled: int = dataclasses.field(init=False)
        never_set: int = dataclasses.field(init=False)

        def __post_init__(self, scale):
            self.scaled = self.x * scale

        @functools.cached_property
        def square(self):
            return self.x**2

    sample = Sample(2, 10)
    assert sample.square == 4
    result = map_leaves(lambda n: n + 1, sample)
    assert (result.x, result.scaled, result.square) == (3, 21, 9)
    assert (sample.x, sample.scaled, sample.square) == (2, 20, 4)


def test_strings_sets_classes_and_enum_members_are_leaves():
    class Corner(tuple, enum.Enum):
        ORIGIN = (0, 0)

    value = ["ab", b"ab", {1}, range(2), Frozen, Corner.ORIGIN]
    assert flatten(value)[0] == value


def test_is_leaf_keeps_a_container_whole():
    value = {"words": ["a", "b"], "pair": (1, 2)}
    assert flatten(value, is_leaf=lambda v: isinstance(v, list))[0] == [["a", "b"], 1, 2]


def test_a_mapping_that_cannot_be_rebuilt_is_named():
    class Labelled(View):
        def __init__(self, label, data):
            super().__init__(data)

    with pytest.raises(ConfigError, match=r"a Labelled cannot be built.*dict\(value\)"):
        map_leaves(str, Labelled("x", {"a": 1}))


def test_a_cycle_is_refused_with_its_path_but_a_repeat_is_not():
    inner = [1]
    assert flatten([inner, inner])[0] == [1, 1]
    value = {"a": inner}
    inner.append(value)
    with pytest.raises(ConfigError, match=r"contains itself, at value\['a'\]\[1\]"):
        flatten(value)


def test_depth_is_limited_before_pythons_own_limit():
    value = functools.reduce(lambda inner, _: [inner], range(MAX_DEPTH), 1)
    assert map_leaves(int, value) == value
    with pytest.raises(ConfigError, match="deeper than the limit"):
        flatten([value])


def test_no_cycle_keeps_a_leaf_alive():
    gc.disable()
    try:
        leaf = torch.ones(1)
        alive = weakref.ref(leaf)
        map_leaves(lambda x: x, {"a": [Frozen(leaf, Point(leaf, UserDict(b=leaf)))]})
        del leaf
        assert alive() is None
    finally:
        gc.enable()


def test_a_batch_encoding_keeps_its_class_and_its_attributes():
    module = pytest.importorskip("transformers.tokenization_utils_base")
    batch = module.BatchEncoding({"input_ids": torch.tensor([[1, 2]])}, n_sequences=1)
    result = map_leaves(torch.neg, batch)
    assert type(result) is module.BatchEncoding and result.n_sequences == 1
    assert result.input_ids.tolist() == [[-1, -2]]
    assert batch.input_ids.tolist() == [[1, 2]]


def test_a_model_output_agrees_by_key_by_position_and_by_attribute():
    module = pytest.importorskip("transformers.modeling_outputs")
    output = module.SequenceClassifierOutput(logits=torch.ones(1), hidden_states=(torch.ones(1),))
    result = map_leaves(torch.neg, output)
    assert type(result) is type(output) and result.loss is None
    assert list(result) == ["logits", "hidden_states"]
    assert result.logits is result["logits"] is result[0]
    assert (result.logits.item(), result.hidden_states[0].item()) == (-1, -1)
    assert (output.logits.item(), output["logits"].item()) == (1, 1)
