import collections
import json
import math
import random
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from fe._state.attributes import load_attributes, save_attributes
from fe._state.codec import is_plain, pack, unpack
from fe._state.snapshot import Snapshot
from fe._state.store import Checkpoint, Store
from fe.summary import ValWithError
from fe.trace import Trace
from fe.trace.adapt import EarlyStopping

KEYS = st.one_of(st.integers(), st.text(), st.just("$"), st.none(), st.tuples(st.integers(), st.text()))
DTYPES = st.sampled_from(["f2", "f4", ">f8", "i1", "u8", "?", "c8", "U3", "S2", "M8[s]"])
LEAVES = st.one_of(
    KEYS, st.floats(), st.binary(), st.booleans(), arrays.arrays(DTYPES, arrays.array_shapes(min_dims=0))
)
VALUES = st.recursive(LEAVES, lambda v: st.lists(v) | st.tuples(v, v) | st.dictionaries(KEYS, v), max_leaves=8)


def through_json(value):
    stored, named = pack(value)
    return unpack((json.loads(json.dumps(stored, allow_nan=False)), named))


@given(VALUES)
def test_values_come_back_with_their_types(value):
    assert repr(through_json(value)) == repr(value)


def test_the_store_keeps_strided_arrays_and_rarer_types(tmp_path):
    value = [
        np.arange(6.0).reshape(2, 3).T,
        np.array([["a", None]], object),
        np.array(["a", "bc"], "T"),
        np.empty((0, 2)),
        *(np.float32(0.1), np.float64(math.nan), np.str_("é"), 2**100, 1j, range(3), {1}, Path("a/b"), "\ud800"),
        *(ValWithError(1.0, 2.0, 3.0), collections.Counter("aab"), collections.deque([1], 3)),
        collections.defaultdict(list, a=[1]),
        collections.OrderedDict(b=1),
    ]
    store = Store(tmp_path, keep=1)
    store.save(Checkpoint({}, Snapshot({"value": value})))
    expected = repr(value)
    value[0][:] = 0  # The snapshot has been taken.
    store.wait()
    assert repr(store.newest().snapshot.shared["value"]) == expected
    store.close()


def test_tensors_come_back_as_tensors(framework):
    from fe.backend import cast, to_tensor

    tensor = cast(to_tensor(np.array([0.1, 3.0], "f4"), framework), "bfloat16")
    assert repr(through_json(tensor)) == repr(tensor)


@pytest.mark.parametrize("value", [object(), len, [iter(())], np.zeros(1, [("a", "i4")])])
def test_other_values_are_not_plain(value):
    assert not is_plain(value)


def test_generators_and_holders_of_state_are_restored_in_place():
    import keras
    import tensorflow as tf
    import torch

    class Holder(Trace):
        def __init__(self, limit):
            super().__init__()
            self.limit, self.nested = limit, collections.defaultdict(lambda: collections.defaultdict(int))
            self.python, self.new, self.old = random.Random(), np.random.default_rng(), np.random.RandomState()
            self.torch, self.layer = torch.Generator(), torch.nn.Linear(1, 1)
            self.variable, self.keras = tf.Variable(0.0), keras.random.SeedGenerator()

        def advance(self):
            self.variable.assign_add(1.0)
            self.nested["a"][len(self.nested["a"])] += 1
            draws = [self.python.random(), self.new.random(), self.old.rand(), torch.rand(1, generator=self.torch)]
            draws += [keras.random.uniform((), seed=self.keras), self.variable.numpy(), self.layer.bias.item()]
            return [*map(float, draws), dict(self.nested["a"])]

    first, second = Holder(limit=1), Holder(limit=2)
    first.advance()
    saved, lost = save_attributes(first)
    variable = second.variable
    load_attributes(second, through_json(saved))
    assert (second.advance(), lost) == (first.advance(), [])
    assert second.variable is variable
    assert second.limit == 2


def test_a_subclass_of_a_built_in_trace_saves_what_it_adds():
    class Counting(EarlyStopping):
        def __init__(self):
            super().__init__("mse")
            self.calls = 3

    assert save_attributes(Counting()) == ({"values": {"calls": 3}, "objects": {}}, [])
