import json
import random

import numpy as np
import pandas as pd
import pytest
from loading import Draw, Reads, assert_same, epoch_of, flat_labels, labels, numbers

import fe
from fe._core.modes import Phase
from fe._core.seeds import set_seed
from fe.backend._dispatch import framework_name
from fe.dataset import NumpyDataset
from fe.op.numpyop import Batch, Delete, LambdaOp, NumpyOp, RemoveIf
from fe.op.numpyop.univariate import ChannelTranspose, ExpandDims, Minmax
from fe.schedule import EpochScheduler, RepeatScheduler

TRAIN = Phase("train")


def test_only_training_data_is_shuffled_and_each_epoch_differently():
    pipeline = fe.Pipeline(numbers(30), numbers(10), batch_size=4)
    first, second = (flat_labels(epoch_of(pipeline, epoch=epoch)) for epoch in (1, 2))
    assert sorted(first) == sorted(second) == list(range(30))
    assert len({tuple(first), tuple(second), tuple(range(30))}) == 3
    assert flat_labels(epoch_of(pipeline)) == first
    assert labels(epoch_of(pipeline, "eval")) == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]
    assert flat_labels(epoch_of(fe.Pipeline(numbers(9), batch_size=4, shuffle=False))) == list(range(9))


def test_the_seed_is_the_runs_or_else_the_pipelines_own():
    one, two = (fe.Pipeline(numbers(30), batch_size=30) for _ in range(2))
    assert labels(epoch_of(one)) != labels(epoch_of(two))
    two.load_state_dict(json.loads(json.dumps(one.state_dict())))
    assert labels(epoch_of(one)) == labels(epoch_of(two))
    set_seed(3)
    assert labels(epoch_of(one)) == labels(epoch_of(fe.Pipeline(numbers(30), batch_size=30)))


def test_steps_cycle_with_full_batches_and_max_steps_only_caps():
    pipeline = fe.Pipeline(numbers(10), batch_size=4)
    found = flat_labels(epoch_of(pipeline, steps_per_epoch=5))
    assert sorted(found[:10]) == sorted(found[10:]) == list(range(10))
    assert found[:10] != found[10:]
    for options, sizes in [({"max_steps": 9}, [4, 4, 2]), ({"max_steps": 2}, [4, 4]), ({"steps": 3}, [4, 4, 4])]:
        with pipeline.runtime.loader(TRAIN, **options) as loader:
            assert loader.steps == len(sizes)
            assert list(map(len, labels(loader))) == sizes


def test_validation_split_holds_out_a_fixed_share_and_leaves_the_data_set_whole():
    data = NumpyDataset(numbers(50))
    pipeline = fe.Pipeline(data, batch_size=8, validation_split=0.2)
    held = flat_labels(epoch_of(pipeline, "eval"))
    assert len(held) == 10 and len(data) == 50
    assert sorted(held + flat_labels(epoch_of(pipeline, epoch=2))) == list(range(50))
    twin = fe.Pipeline(data, batch_size=8, validation_split=0.2)
    twin.load_state_dict(pipeline.state_dict())
    assert flat_labels(epoch_of(twin, "eval", epoch=3)) == held


def test_data_batch_size_and_ops_follow_mode_ds_id_and_epoch():
    pipeline = fe.Pipeline(
        {"a": numbers(8), "b": EpochScheduler({2: numbers(4)})},
        EpochScheduler({3: [{"y": 7}, {"y": 8}]}),
        batch_size={"train": EpochScheduler({1: 2, 2: 4}), "eval": 1},
        ops=[
            RepeatScheduler([None, LambdaOp(lambda y: y + 100, "y", "y")]),
            LambdaOp(lambda y: -y, "y", "y", mode="train", ds_id="!a"),
        ],
    )
    assert [pipeline.get_ds_ids(1, "train"), pipeline.get_ds_ids(2, "train")] == [["a"], ["a", "b"]]
    assert [pipeline.get_ds_ids(1, "eval"), pipeline.get_ds_ids(3, "eval")] == [[], [""]]
    assert [pipeline.get_modes(), pipeline.get_modes(1)] == [{"train", "eval"}, {"train"}]
    assert pipeline.get_epochs_with_data(4, "eval") == {3, 4}
    assert len(pipeline.get_scheduled_items("train")) == 5
    assert pipeline.get_results(ds_id="a")["y"].tolist() == [0, 1]
    assert pipeline.get_results(epoch=2, ds_id="b")["y"].tolist() == [-100, -101, -102, -103]
    assert labels(pipeline.get_results("eval", 3, num_steps=5)) == [[7], [8]]
    plans = [pipeline.runtime.plan(Phase("train", epoch, "a")) for epoch in (2, 3, 4)]
    assert plans[0] == plans[2] != plans[1] and len(set(plans)) == 2
    with pytest.raises(ValueError, match="'a', 'b'"):
        pipeline.get_results(epoch=2)


def test_transform_gives_a_batch_of_one_and_leaves_the_sample_alone(framework):
    pipeline = fe.Pipeline(ops=[Minmax("x", "x"), ExpandDims("x", "x"), Delete("junk", mode="infer")])
    sample = {"x": np.array([0, 5, 10]), "junk": 1, "name": "a"}
    batch = pipeline.transform(sample, "infer", target_type=framework)
    assert framework_name(batch["x"]) == framework
    assert batch["x"].numpy().tolist() == [[[0], [0.5], [1]]]
    assert batch.keys() == {"x", "name"} and batch["name"].tolist() == ["a"]
    assert sample["x"].tolist() == [0, 5, 10] and "junk" in sample


def test_a_misspelt_key_is_explained_however_the_batches_are_asked_for():
    pipeline = fe.Pipeline({"image": np.ones((4, 2))}, batch_size=2, ops=Minmax("imgae", "x"))
    for ask in (
        pipeline.get_results,
        lambda: pipeline.runtime.keys(TRAIN),
        lambda: list(pipeline.runtime.loader(TRAIN, keys={"x"})),
        lambda: pipeline.transform({"image": 1}, "infer"),
        lambda: pipeline.runtime.keys(Phase("infer"), ["image"]),
    ):
        with pytest.raises(fe.GraphError, match=r"(?s)pipeline op 1\) reads 'imgae'.*Did you mean 'image'"):
            ask()


def test_keys_that_nobody_wants_are_not_batched():
    data = {**numbers(4), "ragged": [np.ones(size) for size in (1, 2, 3, 4)]}
    pipeline = fe.Pipeline(data, batch_size=4, ops=LambdaOp(len, "ragged", "size"), shuffle=False)
    assert pipeline.runtime.keys(TRAIN) == {"x", "y", "ragged", "size"}
    (batch,) = pipeline.runtime.loader(TRAIN, keys={"size", "y_pred"})
    assert batch.keys() == {"size"} and batch["size"].tolist() == [1, 2, 3, 4]
    with pytest.raises(fe.DataError, match=r"'ragged'.*\(1,\) in sample 0.*\(2,\) in sample 1"):
        pipeline.get_results()
    with pytest.raises(fe.GraphError, match="Did you mean 'size'"):
        pipeline("train", output_keys="sise")


@pytest.mark.parametrize("wrap", [NumpyDataset, lambda data: [{key: data[key][i] for key in data} for i in range(4)]])
def test_neither_an_op_nor_a_consumer_can_write_to_the_data(wrap):
    def spoil(x):
        x += 1
        return x

    data = {**numbers(4), "big": np.arange(4, dtype=">i4"), "image": np.zeros((4, 2, 2, 3))}
    constant = np.zeros(3)
    ops = [
        LambdaOp(spoil, "x", "z"),
        ChannelTranspose("image", "image"),
        Batch(4),
        LambdaOp(lambda: constant, None, "c"),
    ]
    pipeline = fe.Pipeline(wrap(data), ops=ops)
    for _ in range(2):
        batch = pipeline.get_results()
        assert batch["x"][:, 0, 0].tolist() == batch["big"].tolist() == [0, 1, 2, 3]
        assert batch["z"][:, 0, 0].tolist() == [1, 2, 3, 4] and not batch["c"].any()
        for array in batch.values():
            assert array.flags.c_contiguous and array.dtype.isnative
            array[...] = 9


def test_users_draws_are_distinct_repeatable_and_leave_the_generators_as_they_were():
    pipeline = fe.Pipeline(Reads(64), batch_size=10, ops=Draw(), shuffle=False)
    before = random.getstate(), np.random.get_state()[1].tolist()
    batches = epoch_of(pipeline, epoch=1) + epoch_of(pipeline, epoch=2)
    assert before == (random.getstate(), np.random.get_state()[1].tolist())
    draws = np.concatenate([np.column_stack([batch["draw"], batch["noise"]]) for batch in batches])
    assert len(np.unique(draws)) == 3 * 128
    pipeline.batch_size = 64
    np.testing.assert_array_equal(pipeline.get_results()["draw"], draws[:64, :2])


def test_ops_get_the_phase_and_warm_up_reads_ahead_of_nothing():
    seen = []

    class Note(NumpyOp):
        def forward(self, data, state):
            seen.append([state[key] for key in ("mode", "epoch", "ds_id", "warmup")])

    pipeline = fe.Pipeline(eval_data={"a": numbers(5)}, batch_size=1, ops=Note())
    for warmup in (True, False):
        next(pipeline.runtime.loader(Phase("eval", 2, "a"), warmup=warmup))
    assert seen == [["eval", 2, "a", True], ["eval", 2, "a", False]]


def test_batch_pads_drops_the_last_and_hands_later_ops_whole_batches():
    data = {"y": [[1], [2, 3], [], [4, 5, 6], [7]]}
    ops = [Batch(2, drop_last=True, pad_value=-1), LambdaOp(lambda y: y.shape, "y", "shape")]
    batches = epoch_of(fe.Pipeline(data, batch_size=5, ops=ops, shuffle=False))
    assert labels(batches) == [[[1, -1], [2, 3]], [[-1, -1, -1], [4, 5, 6]]]
    assert [batch["shape"].tolist() for batch in batches] == [[2, 2], [2, 3]]
    with pytest.raises(fe.DataError, match="uint8.*pad_value=-1"):
        fe.Pipeline({"y": [np.ones(1, np.uint8), np.ones(2, np.uint8)]}, ops=Batch(2, pad_value=-1)).get_results()
    with pytest.raises(fe.GraphError, match="batched once"):
        fe.Pipeline(data, ops=[Batch(1), Batch(2)]).get_results()
    with pytest.raises(fe.DataError, match="drop_last"):
        fe.Pipeline(data, ops=Batch(6, drop_last=True)).get_results()


@pytest.mark.parametrize("workers", [0, 1])
def test_samples_of_unequal_shape_name_the_key_and_both_shapes(workers):
    data = {"x": [np.ones((2, 3)), np.ones((2, 3)), np.ones((4, 3))]}
    with pytest.raises(fe.DataError, match=r"'x' cannot be batched.*\(2, 3\) in sample 0.*\(4, 3\) in sample 2"):
        fe.Pipeline(data, batch_size=3, num_process=workers).get_results()


def test_a_collate_fn_decides_the_keys():
    total = Batch(3, collate_fn=lambda samples: {"total": sum(sample["y"] for sample in samples)})
    pipeline = fe.Pipeline(numbers(6), ops=[total, LambdaOp(lambda total: -total, "total", "y")], shuffle=False)
    assert pipeline.runtime.keys(TRAIN) == {"total", "y"}
    assert labels(pipeline.runtime.loader(TRAIN, keys={"y"})) == [-3, -12]


def test_text_bytes_dicts_and_missing_values_survive_batching():
    samples = [
        {"text": "a", "raw": b"a\0", "inner": {"v": 1}, "maybe": None, "box": [(1, "cat")]},
        {"text": "bc", "raw": b"", "inner": {"v": 2}, "maybe": 2, "box": [(2, "dog")]},
    ]
    batch = fe.Pipeline(samples, batch_size=2).get_results()
    assert {key: batch[key].tolist() for key in ("text", "raw", "maybe", "box")} == {
        "text": ["a", "bc"],
        "raw": [b"a\0", b""],
        "maybe": [None, 2],
        "box": [[[1, "cat"]], [[2, "dog"]]],
    }
    assert batch["inner"]["v"].tolist() == [1, 2]
    with pytest.raises(fe.DataError, match=r"sample 0 and sample 1 has \['b'\]"):
        fe.Pipeline([{"a": 1}, {"a": 1, "b": 2}], batch_size=2).get_results()


def test_remove_if_refills_batches_and_keeps_or_shortens_the_epoch():
    def run(replacement, *extra, **options):
        ops = [*extra, RemoveIf(lambda y: np.any(y % 3 == 0), replacement, "y")]
        return labels(epoch_of(fe.Pipeline(numbers(10), batch_size=4, ops=ops, shuffle=False), **options))

    assert run(False) == [[1, 2, 4, 5], [7, 8]]
    assert run(True) == [[1, 2, 4, 5], [7, 8, 1, 2], [4, 5]]
    assert run(False, steps_per_epoch=3) == [[1, 2, 4, 5], [7, 8, 1, 2], [4, 5, 7, 8]]
    assert run(False, Batch(2)) == [[4, 5]]
    assert run(True, Batch(2)) == [[4, 5]] * 5


@pytest.mark.parametrize("replacement", [True, False])
@pytest.mark.parametrize("after", [[], [Batch()]])
def test_removing_everything_is_an_error_and_not_a_hang(replacement, after):
    pipeline = fe.Pipeline(numbers(5), batch_size=4, ops=[*after, RemoveIf(lambda: True, replacement)])
    with pytest.raises(fe.DataError, match="removed"):
        pipeline.get_results()


def test_without_a_batch_size_items_are_handed_on_as_they_are():
    assert_same([fe.Pipeline(numbers(3)).get_results()], [{"x": np.zeros((2, 3), np.float32), "y": np.array(0)}])


def test_a_table_is_a_data_set():
    batch = fe.Pipeline(pd.DataFrame({"y": [1, 2], "name": ["a", "b"]}), batch_size=2).get_results()
    assert batch["y"].tolist() == [1, 2] and batch["name"].tolist() == ["a", "b"]


def test_benchmark_prints_the_speed_and_each_op(capsys):
    fe.Pipeline(numbers(20), batch_size=4, ops=[Minmax("x", "x"), Draw()]).benchmark(log_interval=2)
    printed = capsys.readouterr().out
    assert printed.count("steps/sec") == 3 and "step: 5;" in printed
    assert "Minmax (pipeline op 1)" in printed and "Draw (pipeline op 2)" in printed


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"train_data": []}, "empty"),
        ({"train_data": {"x": [1], "y": [1, 2]}}, "unequal length"),
        ({"train_data": np.ones(3)}, "dict of columns"),
        ({"train_data": (np.ones(3), np.ones(3))}, "tuple of arrays"),
        ({"train_data": "train.csv"}, "got a str"),
        ({"train_data": {"!a": numbers(2)}}, "ds_id"),
        ({"batch_size": 0}, "at least 1"),
        ({"batch_size": {"trian": 2}}, "Did you mean 'train'"),
        ({"ops": Minmax}, "Pass an instance"),
        ({"on_error": "ignore"}, "'raise', 'skip'"),
        ({"validation_split": 20}, "between 0 and 1"),
        ({"validation_split": 0.5, "eval_data": numbers(2)}, "no eval_data"),
        ({"validation_split": 0.9}, "leaves none"),
    ],
)
def test_bad_arguments_are_refused_at_once(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fe.Pipeline(**{"train_data": numbers(4), **options})
