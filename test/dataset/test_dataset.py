import copy
import json
import pickle

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fe import DataError
from fe._core.seeds import set_seed
from fe.dataset import CombinedDataset, FEDataset, InMemoryDataset, NumpyDataset
from fe.dataset._adapt import as_dataset


def numbered(count, **columns):
    return NumpyDataset({"id": np.arange(count), **columns})


def ids(dataset):
    return [int(dataset[index]["id"]) for index in range(len(dataset))]


class Computed(FEDataset):
    def __init__(self, count):
        self._rows = self._keys = self._values = self._source = range(count)  # Names that users may well choose.

    def __len__(self):
        return len(self._rows)

    def __getitem__(self, index):
        return {"id": index % len(self), "y": index % 4 == 0, "patient": f"p{index // 4}"}


KINDS = {
    "arrays": numbered,
    "subclass": Computed,
    "combined": lambda count: CombinedDataset([numbered(1), {"id": np.arange(1, count)}]),
}


class TestColumns:
    def test_arrays_lists_and_text(self):
        images = np.arange(24, dtype=np.uint8).reshape(3, 2, 4)
        boxes = [[(1, 2, 3, 4)], [], [(5, 6, 7, 8), (0, 0, 1, 1)]]
        data = NumpyDataset({"x": images, "y": [7, 8, 9], "name": ["猫", "", "\udcff"], "box": boxes})
        assert np.shares_memory(data[1]["x"], images)
        assert (data[-1]["y"], data[-1]["name"], data[-1]["box"]) == (9, "\udcff", boxes[2])
        assert data["y"] == [7, 8, 9]
        batch = data.__fe_take__(np.array([2, 0]))
        np.testing.assert_array_equal(batch["x"], images[[2, 0]], strict=True)
        assert (batch["name"], batch["box"]) == (["\udcff", "猫"], [boxes[2], boxes[0]])
        assert list(data.__fe_take__(np.array([0]), ["y", "elsewhere"])) == ["y"]

    def test_tensors(self, framework):
        tensor = (
            pytest.importorskip("torch").tensor if framework == "torch" else pytest.importorskip("tensorflow").constant
        )
        data = NumpyDataset(
            {"x": tensor([[1.0], [2.0]]), "y": [tensor(3), tensor(4)], "z": [tensor([1]), tensor([1, 2])]}
        )
        batch = data.__fe_take__(np.array([1]))
        assert (batch["x"].dtype, batch["x"].tolist(), batch["y"].tolist()) == (np.float32, [[2.0]], [4])
        assert isinstance(batch["z"][0], np.ndarray)

    def test_changing_a_batch_leaves_the_data_set_alone(self):
        data = NumpyDataset({"x": np.ones((2, 2)).T, "ragged": [np.ones(1), np.ones(2)], "box": [[[1]], []]})
        batch = data.__fe_take__(np.array([0, 1]))
        batch["x"][:] = batch["ragged"][0][:] = batch["box"][0][0][0] = 0
        assert (data["x"].sum(), data[0]["ragged"].sum(), data[0]["box"]) == (4, 1, [[1]])

    def test_mixed_values_are_not_converted(self):
        columns = {"a": [1, "two"], "b": ["1", 2], "c": [2**63 + 1, -1], "d": [None, 1], "e": [b"a\0", b"b"]}
        data = NumpyDataset(columns)
        assert {key: data[key] for key in columns} == columns

    def test_paths_travel_as_a_few_flat_buffers(self):
        paths = [f"/photos/{index:07}.jpg" for index in range(50_000)]
        buffers = []
        body = pickle.dumps(numbered(50_000, x=paths).split(0.5), protocol=5, buffer_callback=buffers.append)
        assert len(body) < 2000 and len(buffers) == 4
        twin = pickle.loads(body, buffers=[bytes(buffer) for buffer in buffers])
        assert twin["x"] == [paths[index] for index in twin["id"]]

    def test_a_subclass_that_computes_has_no_fast_path(self):
        class Doubled(NumpyDataset):
            def __getitem__(self, index):
                return {"z": 2 * super().__getitem__(index)["x"]}

        data = Doubled({"x": np.arange(4)})
        assert data.__fe_take__(np.arange(2)) is None
        assert data.__fe_keys__() == list(data.summary().keys) == ["z"]
        assert data.split([3])[0] == {"z": 6}

    def test_stratify_reads_what_a_subclass_serves(self):
        class Binned(NumpyDataset):
            def __getitem__(self, index):
                return {"y": super().__getitem__(index)["y"] < 10}

        part = Binned({"y": np.arange(40)}).split(0.5, stratify="y")
        assert sum(sample["y"] for sample in part) == 5

    @pytest.mark.parametrize(
        ("data", "error", "message"),
        [
            ({"x": [1, 2], "y": [1]}, DataError, "unequal length: {'x': 2, 'y': 1}"),
            ({"x": []}, DataError, "empty"),
            ({}, DataError, "empty"),
            ({"x": 3}, TypeError, "'x' must be an array"),
            ({"x": "abc"}, TypeError, "'x' must be an array"),
            ({1: [1]}, TypeError, "keys are strings"),
            (np.zeros(3), TypeError, "dict of columns"),
            (pd.DataFrame([[1, 2]], columns=["a", "a"]), DataError, "duplicate"),
        ],
    )
    def test_refusals(self, data, error, message):
        with pytest.raises(error, match=message):
            NumpyDataset(data)

    def test_bad_indices(self):
        with pytest.raises(IndexError, match="3 samples"):
            numbered(3)[3]
        with pytest.raises(TypeError, match="use split"):
            numbered(3)[:2]
        with pytest.raises(KeyError, match="Did you mean 'id'"):
            numbered(3)["ids"]

    def test_samples_by_index(self):
        samples = [{"x": 1, "extra": "a"}, {"x": 2}]
        assert list(InMemoryDataset(samples)) == list(InMemoryDataset({1: samples[1], 0: samples[0]})) == samples
        with pytest.raises(TypeError, match="use NumpyDataset"):
            InMemoryDataset({"x": [1]})

    @pytest.mark.parametrize(
        "convert", [lambda frame: frame, lambda frame: pa.Table.from_pandas(frame, preserve_index=False)]
    )
    def test_tables(self, convert):
        frame = pd.DataFrame(
            {"n": [1, 2, 3], "t": list("abc"), "v": [[1.0, 2], [3, 4], [5, 6]], "r": [[1], [2, 3], [4]]}
        )
        frame["c"], frame["m"] = pd.Categorical(list("uvu")), pd.array([1, None, 3], "Int64")
        batch = as_dataset(convert(frame)[1:]).__fe_take__(np.array([0, 1]))
        assert (batch["n"].tolist(), batch["t"], batch["c"]) == ([2, 3], ["b", "c"], ["v", "u"])
        assert (batch["v"].tolist(), list(map(list, batch["r"]))) == ([[3, 4], [5, 6]], [[2, 3], [4]])
        np.testing.assert_array_equal(batch["m"], [np.nan, 3])

    def test_only_columns_are_wrapped(self):
        assert isinstance(as_dataset({"x": np.zeros(2), "y": ["a", "b"]}), NumpyDataset)
        for other in ({"a": numbered(2)}, {"a": pd.DataFrame({"x": [1]})}, {"a": [{"x": 1}]}, [{"x": 1}], None):
            assert as_dataset(other) is other


class TestAssignment:
    @pytest.mark.parametrize(
        ("dtype", "value", "result"),
        [
            ("uint8", 7, "uint8"),
            ("uint8", 300, "int64"),
            ("uint8", -1, "int64"),
            ("int64", 0.5, "float64"),
            ("uint8", np.float32(1), "float32"),
            ("bool", 2, "int64"),
            ("float32", 0.25, "float32"),
            ("float32", 1e300, "float64"),
        ],
    )
    def test_dtype_widens_only_when_it_must(self, dtype, value, result):
        original = np.ones(3, dtype)
        data = NumpyDataset({"y": original})
        data[1]["y"] = value
        assert (data["y"].tolist(), data["y"].dtype) == ([1, value, 1], result)
        assert original.tolist() == [1, 1, 1]

    def test_other_shapes_and_types(self):
        data = NumpyDataset({"y": [0, 1], "t": ["a", "b"]})
        data[0]["y"], data[0]["t"] = [1, 0], "longer"
        data[1].update(t=None)
        assert list(data) == [{"y": [1, 0], "t": "longer"}, {"y": 1, "t": None}]

    def test_a_new_key_row_by_row(self):
        data = numbered(2)
        data[0]["z"] = 5
        assert "z" not in data[1] and data.__fe_take__(np.arange(2)) is None
        data[1] = {"id": 9, "z": 6}
        assert {key: value.tolist() for key, value in data.__fe_take__(np.arange(2)).items()} == {
            "id": [0, 9],
            "z": [5, 6],
        }

    def test_parts_do_not_see_each_others_changes(self):
        data = numbered(6)
        data["y"] = list("abcdef")
        part = data.split([4, 1])
        part[0]["y"], part["new"] = "E", [True, False]
        data[0]["id"] = 50
        inner = data.split([0, 3])
        inner[1]["id"] = 60
        assert list(part) == [{"id": 4, "y": "E", "new": True}, {"id": 1, "y": "b", "new": False}]
        assert (ids(data), data["y"], ids(inner), inner["y"]) == ([2, 3], ["c", "d"], [50, 60], ["a", "f"])

    @pytest.mark.parametrize(
        "duplicate", [dict, copy.copy, copy.deepcopy, lambda sample: pickle.loads(pickle.dumps(sample))]
    )
    def test_a_copied_sample_is_detached(self, duplicate):
        data = numbered(2)
        duplicate(data[0])["id"] = 5
        assert ids(data) == [0, 1]

    def test_refusals(self):
        data = numbered(4)
        with pytest.raises(DataError, match="3 values for 4 samples"):
            data["y"] = [1, 2, 3]
        sample = data[1]
        data.split([0])
        with pytest.raises(DataError, match="Read it again"):
            sample["id"] = 0


class TestSplit:
    @pytest.mark.parametrize("kind", KINDS)
    @given(count=st.integers(10, 60), seed=st.integers(0, 99))
    def test_every_sample_goes_to_one_part(self, kind, count, seed):
        data = KINDS[kind](count)
        first, second, third = data.split(0.25, 2, [-1, 0], seed=seed)
        inner = first.split(1)
        assert (len(first) + 1, len(second), ids(third)) == (-(-count // 4), 2, [count - 1, 0])
        assert sorted(ids(data) + ids(first) + ids(second) + ids(third) + ids(inner)) == list(range(count))

    def test_a_fraction_is_not_rounded_up_by_float_error(self):
        assert len(numbered(100).split(0.07)) == 7

    def test_seeds(self):
        first = numbered(99).split(0.5)
        assert ids(first) == ids(numbered(99).split(0.5)) != ids(numbered(99).split(0.5, seed=1))
        assert ids(first) == ids(numbered(99).split(0.5, seed=first.summary().splits[0]["seed"]))
        set_seed(3)
        second = numbered(99).split(0.5)
        set_seed(3)
        assert ids(second) == ids(numbered(99).split(0.5))

    @given(sizes=st.lists(st.integers(1, 40), min_size=2, max_size=8), seed=st.integers(0, 99))
    def test_stratify_is_within_one_of_each_share(self, sizes, seed):
        labels = np.repeat(np.arange(len(sizes) + 1), [*sizes, 5])
        part = numbered(len(labels), y=labels).split(0.3, stratify="y", seed=seed)
        shares = np.bincount(labels) * len(part) / len(labels)
        assert len(part) == -(-3 * len(labels) // 10)
        assert (np.abs(np.bincount(part["y"], minlength=len(shares)) - shares) < 1).all()

    @pytest.mark.parametrize("labels", [np.eye(2)[[0] * 30 + [1] * 10], ["cat"] * 30 + ["dog"] * 10])
    def test_stratify_by_one_hot_or_text(self, labels):
        assert sum(index >= 30 for index in ids(numbered(40, y=labels).split(0.2, stratify="y"))) == 2

    @given(groups=st.lists(st.integers(0, 12), min_size=10, max_size=80), stratify=st.sampled_from([None, "y"]))
    def test_groups_stay_whole(self, groups, stratify):
        groups = [*groups, 20, 21]
        data = numbered(len(groups), g=groups, y=np.arange(len(groups)) % 3)
        parts = [*data.split(0.4, 0.3, group="g", stratify=stratify, seed=0), data]
        assert all(map(len, parts)) and sum(map(len, parts)) == len(groups)
        assert sum(len(set(part["g"])) for part in parts) == len(set(groups))

    @pytest.mark.parametrize("seed", range(5))
    def test_groups_with_stratify_keep_a_rare_class_balanced(self, seed):
        patients = np.repeat(np.arange(200), np.random.default_rng(0).integers(1, 10, 200))
        ill = patients % 10 == 0
        part = numbered(len(ill), patient=patients, y=ill).split(0.2, group="patient", stratify="y", seed=seed)
        assert len(part) / len(ill) == pytest.approx(0.2, abs=0.005)
        assert part["y"].mean() == pytest.approx(ill.mean(), abs=0.01)

    def test_a_users_class(self):
        data = Computed(40)
        part = data.split(0.2, stratify="y", group="patient", seed=0)
        assert isinstance(part, Computed) and (len(part), len(data)) == (8, 32)
        assert not {sample["patient"] for sample in part} & {sample["patient"] for sample in data}
        assert ids(pickle.loads(pickle.dumps(part))) == ids(copy.deepcopy(part)) == ids(part)
        assert len(Computed(40)) == 40

    @pytest.mark.parametrize(
        ("fractions", "options", "message"),
        [
            ((), {}, "at least one"),
            ((1.0,), {}, "between 0 and 1"),
            ((0,), {}, "at least 1"),
            ((0.5, 0.5), {}, "leave this data set empty"),
            (([1], [1]), {}, "index 1 more than once"),
            (([10],), {}, "index 10"),
            (([],), {}, "empty list"),
            (([0.1, 0.2],), {}, r"split\(0.1, 0.2\)"),
            ((np.arange(10) < 2,), {}, "flatnonzero"),
            (([1],), {"stratify": "y"}, "not indices"),
            ((0.2,), {"stratify": "ids"}, "Did you mean 'id'"),
            ((0.2,), {"stratify": "id"}, "no classes"),
            ((0.2,), {"stratify": np.zeros(10)}, "name of a key"),
            ((0.2,), {"group": "y"}, "too few distinct"),
        ],
    )
    def test_a_refused_split_changes_nothing(self, fractions, options, message):
        data = numbered(10, y=np.zeros(10))
        with pytest.raises((TypeError, ValueError, IndexError), match=message):
            data.split(*fractions, **options)
        assert ids(data) == list(range(10)) and not data.summary().splits


class TestState:
    @pytest.mark.parametrize("kind", KINDS)
    def test_an_unseeded_split_is_restored(self, kind):
        def run():
            train = KINDS[kind](50)
            held = train.split(0.4)
            return train, held, held.split(0.5)

        for saved, resumed in zip(run(), run(), strict=True):
            resumed.load_state_dict(saved.state_dict())
            assert ids(resumed) == ids(saved)
            assert json.dumps(resumed.summary().splits) == json.dumps(saved.summary().splits)

    def test_other_data_is_refused(self):
        state = numbered(50).split(10).state_dict()
        for other in (numbered(60).split(10), numbered(50).split(11), numbered(10)):
            with pytest.raises(DataError, match=r"was 50 samples split by \[10\]"):
                other.load_state_dict(state)

    def test_values_never_move_to_other_rows(self):
        part = numbered(50).split(10, seed=0)
        part["y"] = part["id"]
        part.load_state_dict(numbered(50).split(10, seed=0).state_dict())
        with pytest.raises(DataError, match="assigned after the split"):
            part.load_state_dict(numbered(50).split(10, seed=1).state_dict())


class TestSummary:
    def test_keys_classes_and_history(self):
        ragged = [np.zeros((index + 1, 2), np.float32) for index in range(8)]
        data = NumpyDataset({"x": np.zeros((8, 3), np.uint8), "y": list("aaaaaabb"), "r": ragged})
        data.split(0.5, stratify="y", seed=1)
        assert str(data.summary()).splitlines() == [
            "4 samples",
            "  x  uint8 (3,)",
            "  y  str (), 2 classes: {'a': 3, 'b': 1}",
            "  r  float32 (None, 2)",
            "  what was left by split(0.5, seed=1, stratify='y'): 4 of 8",
        ]

    def test_computed_samples_are_sampled(self):
        summary = Computed(10**9).summary()
        assert (summary.num_instances, summary.num_inspected, summary.keys["y"].dtype) == (10**9, 100, "bool")


class TestCombined:
    @given(indices=st.lists(st.integers(0, 6), min_size=1, max_size=12))
    def test_a_batch_equals_its_samples(self, indices):
        data = CombinedDataset([numbered(3, t=list("abc")), pd.DataFrame({"t": list("defg"), "id": range(3, 7)})])
        batch = data.__fe_take__(np.array(indices))
        assert (batch["id"].tolist(), batch["t"]) == (indices, ["abcdefg"[index] for index in indices])
        assert [data[index]["t"] for index in indices] == batch["t"]

    def test_pairs_and_exact_class_counts(self):
        data = CombinedDataset([[(0.5, 1)], {"x": np.zeros(3), "y": [0, 0, 0]}])
        assert data[0] == {"x": 0.5, "y": 1} and data.__fe_take__(np.arange(2)) is None
        data = CombinedDataset([{"y": [0] * 500}, {"y": [1] * 3}])
        assert data.summary().keys["y"].class_counts == {0: 500, 1: 3}

    def test_a_split_leaves_the_members_whole(self):
        first = numbered(3)
        part = CombinedDataset([first, numbered(2)]).split([4, 2])
        assert (len(first), part.__fe_take__(np.arange(2))["id"].tolist()) == (3, [1, 2])

    def test_refusals(self):
        with pytest.raises(DataError, match=r"data set 1 has \['z'\]"):
            CombinedDataset([numbered(2), [{"z": 1}]])
        with pytest.raises(TypeError, match="list of data sets"):
            CombinedDataset(numbered(2))
