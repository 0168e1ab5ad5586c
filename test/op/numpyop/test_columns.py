import copy
import json
import warnings

import numpy as np
import pandas as pd
import pytest
import tiny
from loading import assert_same, epoch_of
from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder, StandardScaler

import fe
from fe.dataset import BatchDataset, CSVDataset, ExtendDataset, GeneratorDataset, InterleaveDataset, NumpyDataset
from fe.op.numpyop import Batch, Cache, Columns, LambdaOp, NumpyOp, RemoveIf
from fe.op.numpyop.meta import Fuse, Sometimes
from fe.op.tensorop.loss import MeanSquaredError
from fe.op.tensorop.model import ModelOp, UpdateOp
from fe.schedule import EpochScheduler
from fe.trace.io import RestoreWizard, Traceability

NUMERIC, CATEGORICAL = ["age", "large", "constant"], ["city", "zip"]


def table(count=60, seed=0, cities=("Oslo", "Rome", "Lima")):
    rng = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "age": np.where(rng.random(count) < 0.2, np.nan, rng.normal(50 + 10 * seed, 9, count)),
            "large": 1e9 + rng.normal(size=count),
            "constant": np.full(count, 0.1),
            "city": rng.choice(cities, count),
            "zip": rng.choice([7, 10, 200], count),
            "y": rng.normal(size=(count,)).astype("f4"),
        }
    )


def columns(outputs="x", **options):
    return Columns(NUMERIC, CATEGORICAL, outputs, **options)


def oracle(train, other):
    scaled = np.nan_to_num(StandardScaler().fit(train[NUMERIC]).transform(other[NUMERIC]))
    encoder = OneHotEncoder(handle_unknown="ignore", sparse_output=False).fit(train[CATEGORICAL])
    return np.hstack([scaled, encoder.transform(other[CATEGORICAL])])


def whole(pipeline, mode="eval", key="x"):
    return np.concatenate([batch[key] for batch in epoch_of(pipeline, mode, shuffle=False)])


def mean_of(op, key="v"):
    return op.fitted["numeric"][key]["mean"].item()


def rows(values):
    return [{"v": float(value)} for value in values]


def estimator(pipeline, op, framework="torch", epochs=1, traces=(), width=None):
    model = tiny.mlp(framework, (width or op.width, 4, 1))
    ops = [ModelOp(model, "x", "p"), MeanSquaredError(("p", "y"), "mse"), UpdateOp(model, "mse")]
    return fe.Estimator(pipeline, fe.Network(ops), epochs, traces=traces, log_steps=None)


@pytest.mark.parametrize("count", [60, 9000])
def test_it_equals_scikit_learn_fitted_on_the_training_rows(count):
    train, other = table(count), table(40, 1, ("Oslo", "Bern"))
    op = columns()
    pipeline = fe.Pipeline(train, other, other, batch_size=16, ops=op, num_process=0)
    assert op.names == [*NUMERIC, "city=Lima", "city=Oslo", "city=Rome", "zip=7", "zip=10", "zip=200"]
    found = whole(pipeline)
    assert (found.dtype, op.width, op.fitted["samples"]) == (np.float32, 9, count)
    np.testing.assert_allclose(found, oracle(train, other), atol=1e-5)
    np.testing.assert_array_equal(pipeline.transform(other.iloc[3].to_dict(), "infer")["x"][0], found[3])


def test_two_outputs_give_ids_for_embeddings():
    train, other = table(), table(40, 1, ("Oslo", "Bern"))
    op = columns(("x", "ids"))
    pipeline = fe.Pipeline(train, other, batch_size=16, ops=op)
    encoder = OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=-1).fit(train[CATEGORICAL])
    expected = encoder.transform(other[CATEGORICAL]).astype(np.int64) + 1
    np.testing.assert_array_equal(whole(pipeline, key="ids"), expected, strict=True)
    assert (op.width, op.sizes) == (3, [4, 4])


def test_workers_and_single_samples_give_the_same_bits():
    def batches(**options):
        return epoch_of(fe.Pipeline(table(), batch_size=16, ops=Fuse([columns()]), **options), output_keys="x")

    fe.enable_deterministic(0)
    with warnings.catch_warnings(action="error"):
        assert_same(batches(num_process=2), batches(num_process=0, whole_batches=False))


def test_it_takes_text_columns_a_batch_at_a_time(monkeypatch):
    sizes, apply = [], Columns._apply
    monkeypatch.setattr(Columns, "_apply", lambda op, given, rng: sizes.append(len(given[0])) or apply(op, given, rng))
    epoch_of(fe.Pipeline(table(), batch_size=20, ops=columns(), num_process=0))
    assert sizes == [20, 20, 20]


def test_a_number_is_not_taken_for_a_code_with_leading_zeros():
    pipeline = fe.Pipeline([{"c": "007"}], [{"c": 7}], batch_size=1, ops=Columns(categorical="c", outputs="x"))
    with pytest.raises(fe.DataError, match="may be the category '007' without its zeros"):
        epoch_of(pipeline, "eval")


@pytest.mark.parametrize(
    ("train", "other", "ids"),
    [
        ([7, 10], ["7", " 10 ", "07", 7.0, np.float32(10), "x", None], [1, 2, 1, 1, 2, 0, 0]),
        (["007", "1.1", "a"], ["007", 1.1, "1.10", "7", b"a"], [1, 2, 0, 0, 3]),
        (["a", None, "", np.nan], [None, " ", pd.NA, np.nan, "nan"], [2, 2, 2, 2, 0]),
        ([np.float32(0.1), 2**60 + 1, 2**60], [0.1, 2**60, 2**60 + 1], [1, 2, 3]),
        ([7, "7", "b"], [7, "7", "b"], [1, 1, 2]),
        ([True, False], [True, "false", 1], [2, 1, 2]),
        ([1, 2, np.nan], ["1", "x", "NA", "n/a"], [1, 0, 3, 3]),  # As two CSV files read, if one has stray text.
        (["1", "x", "NA"], [1, np.nan, "NA"], [1, 3, 3]),
        (["EU", "NA", None], ["NA", np.nan, "n/a"], [2, 3, 0]),
    ],
)
@pytest.mark.parametrize("size", [1, 8])
def test_a_category_is_the_same_however_it_is_typed(train, other, ids, size):
    data = [[{"c": value} for value in values] for values in (train, other)]
    op = Columns(categorical="c", outputs=("x", "ids"))
    batches = epoch_of(fe.Pipeline(*data, batch_size=size, ops=op), "eval", output_keys="ids")
    assert np.concatenate([batch["ids"] for batch in batches]).ravel().tolist() == ids


def test_vectors_and_columns_without_values():
    train = {"v": np.array([[1, np.nan], [3, np.nan]]), "t": ["1.5", ""]}
    op = Columns(["v", "t"])
    pipeline = fe.Pipeline(train, {"v": np.array([[4.0, 99]]), "t": ["2"]}, batch_size=2, ops=op)
    assert (whole(pipeline).tolist(), op.names) == ([[2, 0, 0.5]], ["v[0]", "v[1]", "t"])


def test_the_held_out_side_of_a_validation_split_stays_out_under_any_seed():
    op = Columns("v")
    pipeline = fe.Pipeline(rows(np.arange(50) ** 2), batch_size=7, ops=op, validation_split=0.3)
    means = []
    for seed in (0, 1):
        fe.enable_deterministic(seed)
        means.append(mean_of(op))
        assert means[-1] == pytest.approx(whole(pipeline, "train", "v").mean())
    assert means[0] != means[1]


@pytest.mark.parametrize("batched", [[], [Batch(drop_last=True)]])
def test_it_follows_the_ops_before_it_and_counts_each_sample_once(batched):
    class Counts(NumpyOp):
        calls = 0

        def forward(self, data, state):
            self.calls += 1
            return data + (state["mode"] == "train")

    op, counts = Columns("w"), Counts("w", "w")
    before = [RemoveIf(lambda v: v > 6, inputs="v"), LambdaOp(np.square, "v", "w"), counts, *batched]
    fe.Pipeline(ExtendDataset(rows(range(10)), 25), rows([99]), batch_size=4, ops=[*before, op])
    assert (mean_of(op, "w"), op.fitted["samples"], counts.calls) == (pytest.approx(14), 7, 0)


@pytest.mark.parametrize(
    ("make", "size"),
    [
        (lambda a, b: {"a": a, "b": b}, 2),
        (lambda a, b: EpochScheduler({1: a, 3: b, 5: a}), 2),
        (lambda a, b: BatchDataset([a, b], 2), None),
        (lambda a, b: InterleaveDataset([a, b]), 2),
    ],
)
def test_each_training_data_set_counts_once(make, size):
    op = Columns("v")
    fe.Pipeline(make(NumpyDataset({"v": [1, 2, 3, 4, 5]}), NumpyDataset({"v": [20, 21]})), batch_size=size, ops=op)
    assert (mean_of(op), op.fitted["samples"]) == (pytest.approx(8), 7)


class Restarts:
    def __iter__(self):
        return iter(rows(range(250)))


@pytest.mark.parametrize("make", [Restarts, lambda: iter(Restarts()), lambda: GeneratorDataset(iter(Restarts()), 250)])
def test_a_stream_is_not_used_up(make):
    op = Columns("v")
    pipeline = fe.Pipeline(make(), batch_size=32, ops=op)
    np.testing.assert_allclose(whole(pipeline, "train"), StandardScaler().fit_transform(np.c_[:250]), atol=1e-6)


def test_shards_and_data_loaders_are_read_once(tmp_path):
    from torch.utils.data import DataLoader

    data = table(300)
    for number in range(3):
        data[100 * number : 100 * number + 100].to_parquet(tmp_path / f"train-{number}.parquet")
    shards = fe.dataset.ShardedDataset(str(tmp_path / "train-*.parquet"))
    for train, size in [(shards, 16), (DataLoader(data.to_dict("records"), 16, shuffle=True), None)]:
        pipeline = fe.Pipeline(train, data[:9], batch_size=size or {"eval": 4}, ops=columns())
        np.testing.assert_allclose(whole(pipeline), oracle(data, data[:9]), atol=1e-5)
        assert len(whole(pipeline, "train")) == 300


def test_an_estimator_that_is_sent_to_another_process_keeps_its_values(monkeypatch):
    import cloudpickle

    op = columns()
    run = estimator(fe.Pipeline(table(), batch_size=16, ops=op), op)
    monkeypatch.setattr("fe.op.numpyop.columns._TableFit.learn", None)
    sent = cloudpickle.loads(cloudpickle.dumps(run))
    sent.fit()
    np.testing.assert_allclose(sent.predict(table(5, 1), keys="x")["x"], oracle(table(), table(5, 1)), atol=1e-5)


def test_an_endless_stream_is_fitted_on_its_start(monkeypatch):
    def endless():
        while True:
            yield from rows(range(1000))

    op = Columns("v", max_samples=151)
    fe.Pipeline(endless(), batch_size=4, ops=op)
    assert mean_of(op) == 75
    monkeypatch.setattr("fe._data.fitting._STREAM_SAMPLES", 301)
    fe.Pipeline(endless(), batch_size=4, ops=(op := Columns("v")))
    with pytest.warns(UserWarning, match="first 301 samples"):
        assert mean_of(op) == 150


def test_one_op_serves_each_fold_with_its_own_values():
    data, op = table(), columns()
    data["id"] = range(len(data))
    folds = NumpyDataset(data).folds(3)
    pipelines = [fe.Pipeline(*fold, batch_size=8, ops=op) for fold in folds]
    with pipelines[0]("eval") as first, pipelines[1]("eval") as second, pipelines[2]("eval") as third:
        batches = list(zip(first, second, third, strict=True))
    for (train, held), found in zip(folds, zip(*batches, strict=True), strict=True):
        expected = oracle(data.iloc[train["id"]], data.iloc[held["id"]])
        np.testing.assert_allclose(np.concatenate([batch["x"] for batch in found]), expected, atol=1e-5)


def test_a_copy_is_fitted_anew_and_a_pipeline_without_training_data_borrows():
    op = Columns("v")
    fe.Pipeline(rows([0, 2]), ops=op)
    assert whole(fe.Pipeline(test_data=rows([5]), batch_size=1, ops=op), "test").item() == 4
    saved, twin, loaded = op.state_dict(), copy.deepcopy(op), Columns("v")
    loaded.load_state_dict(saved)
    fe.Pipeline(rows([10, 20]), ops=[twin, loaded])
    assert (mean_of(twin), mean_of(loaded)) == (15, 1)
    fe.Pipeline(rows([10, 20]), ops=loaded)
    assert mean_of(loaded) == 15


def test_changed_data_counts_before_a_training_but_not_after_it():
    data, op = NumpyDataset(table()), columns()
    run = estimator(fe.Pipeline(data, batch_size=16, ops=op), op)
    data.split(0.4)
    run.fit()
    assert op.state_dict()["samples"] == 36
    before = run.predict(table(5, 1))["p"]
    data.split(6)
    assert op.fitted["samples"] == 36
    np.testing.assert_array_equal(run.predict(table(5, 1))["p"], before)
    run.fit()
    assert op.fitted["samples"] == 30


def test_a_resume_and_a_test_use_the_saved_values(tmp_path, monkeypatch):
    def make(epochs, folder, train=True):
        fe.enable_deterministic(0)
        op = columns()
        pipeline = fe.Pipeline(table() if train else None, test_data=table(9, 1), batch_size=16, ops=op)
        return estimator(pipeline, op, epochs=epochs, traces=RestoreWizard(tmp_path / folder), width=9)

    unbroken = make(2, "unbroken")
    unbroken.fit()
    make(1, "broken").fit()
    monkeypatch.setattr("fe.op.numpyop.columns._TableFit.learn", None)
    make(2, "broken").fit()
    expected = unbroken.test().history["test"]["mse"]
    assert make(2, "broken").test().history["test"]["mse"] == expected
    np.testing.assert_array_equal(make(2, "broken", False).predict(table())["p"], unbroken.predict(table())["p"])


def test_it_travels_in_a_bundle_and_shows_in_the_report(framework, tmp_path):
    table().to_csv(tmp_path / "train.csv", index=False)
    (new := table(7, 1, ("Oslo", "Bern"))).to_csv(tmp_path / "new.csv", index=False)
    op, (fold, *_) = columns(), CSVDataset(tmp_path / "train.csv").folds(3, group="city")
    pipeline = fe.Pipeline(*fold, batch_size=16, ops=Cache(op))
    run = estimator(pipeline, op, framework, traces=Traceability(tmp_path / "report"))
    run.fit()
    bundle = fe.load(run.export(tmp_path / "model.fe"))
    expected = oracle(table()[table()["city"].isin(fold[0]["city"])], new)
    np.testing.assert_allclose(run.predict(new, keys="x")["x"], expected, atol=1e-4)
    for data in (new, tmp_path / "new.csv"):
        np.testing.assert_allclose(bundle.predict(data)["p"], run.predict(data)["p"], atol=1e-5)
    record = json.loads((tmp_path / "report" / "record.json").read_text())
    shown = next(part for part in record["parts"] if part["name"] == "Columns")["arguments"]
    assert (shown["fitted 'zip'"], shown["fitted samples"]) == ("[7, 10, 200]", str(len(fold[0])))
    assert "fold 1 of folds(3, seed=0, group='city')" in record["data"][0]["splits"][0]
    assert record["data"][0]["groups"] == ["city"]


def test_a_sample_that_is_skipped_is_not_fitted_on():
    op = Columns("v")
    fe.Pipeline([*rows(range(19)), {"v": "tall"}], batch_size=4, ops=op, on_error="skip")
    with pytest.warns(UserWarning, match="tall"):
        assert mean_of(op) == 9


@pytest.mark.parametrize(
    ("data", "op", "message"),
    [
        ({"train_data": rows([1, np.inf])}, lambda: Columns("v"), "infinite"),
        ({"train_data": {"v": ["1", "tall"]}}, lambda: Columns("v"), "'v' needs.*tall"),
        ({"train_data": rows(range(9))}, lambda: Columns(categorical="v", max_categories=8), "more than 8"),
        ({"train_data": {"v": np.eye(2)}}, lambda: Columns(categorical="v"), "one value in each"),
        ({"train_data": rows([1])}, lambda: Columns("w"), "reads 'w'"),
        ({"train_data": rows([1])}, lambda: Columns("v", "v"), "twice"),
        ({"train_data": rows([1])}, Columns, "needs the keys"),
        ({"train_data": rows([1])}, lambda: Sometimes(Columns("v")), "cannot hold"),
        ({"train_data": rows([1])}, lambda: Columns("v", mode="test"), "runs on none"),
        ({"train_data": {"v": np.eye(2)}}, lambda: Columns("v"), "1 numbers here, but 2"),
        ({}, lambda: Columns("v"), "runs on none"),
    ],
)
def test_mistakes_are_refused(data, op, message):
    with pytest.raises(ValueError, match=message):
        fe.Pipeline(**data, test_data=rows([1]), batch_size=2, ops=op()).get_results("test")
