"""TorchEstimator in one process. Expected weights come from plain torch loops."""

import copy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import safetensors
import safetensors.numpy
import torch
from torch import nn
from torch.optim import SGD, Adam, lr_scheduler

import fe
from fe.dataset import NumpyDataset
from fe.distribute import TorchEstimator
from fe.trace import Trace
from fe.trace.adapt import EarlyStopping
from fe.trace.io import BestModelSaver, RestoreWizard
from fe.trace.metric import Accuracy

STORED = Path(__file__).parents[1] / "stored" / "torch_estimator" / "format-1.safetensors"

_draws = np.random.default_rng(0)
FRAME = pd.DataFrame({"a": _draws.normal(size=50), "b": _draws.normal(size=50)}).eval("y = 2 * a - b + 1")


class Joined(nn.Module):
    def __init__(self, config=None, inputs=2, outputs=1):
        super().__init__()
        torch.manual_seed(0)
        self.linear = nn.Linear(inputs, outputs)

    def forward(self, *columns):
        self.seen = [(column.dtype, tuple(column.shape[1:])) for column in columns]
        return self.linear(torch.cat([column.flatten(1).float() for column in columns], dim=1))


class Triple(nn.Linear):
    def forward(self, one, two, three):
        raise NotImplementedError


def make(**options):
    usual = {
        "model": Joined,
        "optimizer": lambda model, config: SGD(model.parameters(), lr=0.1, momentum=0.5),
        "loss": nn.MSELoss,
        "label_column": "y",
        "batch_size": 16,
        "num_epochs": 2,
        "shuffle": False,
    }
    return TorchEstimator(**usual | options)


def tensor(values):
    return torch.tensor(np.array(values), dtype=torch.float32).reshape(len(values), -1)


def by_hand(model, optimizer, epochs=2, loss=nn.functional.mse_loss, after_batch=None, after_epoch=None, steps=None):
    """Train on FRAME in order, and return each epoch's mean loss."""
    means = []
    for _ in range(epochs):
        total = count = 0
        for start in range(0, len(FRAME), 16)[:steps]:
            a, b, y = (tensor(FRAME[name][start : start + 16]) for name in "aby")
            optimizer.zero_grad()
            value = loss(model(a, b), y)
            value.backward()
            optimizer.step()
            total, count = total + value.item() * len(y), count + len(y)
            if after_batch:
                after_batch(value.item())
        means.append(total / count)
        if after_epoch:
            after_epoch(means[-1])
    return means


def reference(**options):
    model = Joined()
    return model, by_hand(model, SGD(model.parameters(), lr=0.1, momentum=0.5), **options)


def assert_same(one, other, atol=1e-6):
    torch.testing.assert_close(one.state_dict(), other.state_dict(), atol=atol, rtol=0, check_device=False)


class BySample:
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index]


def parquet(table, folder, name="rows.parquet", **options):
    pq.write_table(pa.table(table), folder / name, **{"row_group_size": 7} | options)
    return folder / name


FORMS = {
    "pandas": lambda frame, folder: frame,
    "pandas on arrow": lambda frame, folder: frame.convert_dtypes(dtype_backend="pyarrow"),
    "arrow": lambda frame, folder: pa.table(frame),
    "parquet": parquet,
    "parquet files": lambda frame, folder: [str(parquet(frame[:2], folder, "b")), parquet(frame[2:], folder, "a")],
    "fe data set": lambda frame, folder: NumpyDataset(frame),
    "by sample": lambda frame, folder: BySample(frame.to_dict("records")),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_data_trains_as_a_plain_loop_does(form, tmp_path):
    data, estimator, (model, losses) = FORMS[form](FRAME, tmp_path), make(), reference()
    statistics = estimator.fit(data, data)
    assert_same(estimator.get_model(), model)
    assert [entry["train_loss"] for entry in statistics] == pytest.approx(losses, rel=1e-5)
    assert [(entry["epoch"], entry["num_samples"], entry["val_num_samples"]) for entry in statistics] == [
        (1, 50, 50),
        (2, 50, 50),
    ]
    expected = model(tensor(FRAME.a), tensor(FRAME.b)).detach()
    error = nn.functional.mse_loss(expected, tensor(FRAME.y)).item()
    assert estimator.evaluate(data) == {"epoch": 2, "num_samples": 50, "val_loss": pytest.approx(error, rel=1e-4)}
    assert statistics[-1]["val_loss"] == pytest.approx(error, rel=1e-4)
    np.testing.assert_allclose(estimator.predict(data), expected, atol=1e-5)
    np.testing.assert_allclose(estimator.predict(FRAME[["b", "a"]]), expected, atol=1e-5)


@pytest.mark.parametrize("loss", [nn.MSELoss(), lambda config: nn.MSELoss(), nn.functional.mse_loss])
@pytest.mark.parametrize("own", [True, False])
def test_instances_keep_their_settings(loss, own):
    model, twin = Joined(), Joined()
    settings = {"lr": 0.05, "betas": (0.5, 0.9), "weight_decay": 0.1}
    optimizer = torch.optim.AdamW((model if own else nn.Linear(3, 3)).parameters(), **settings)
    estimator = make(model=model, optimizer=optimizer, loss=loss)
    estimator.fit(FRAME)
    by_hand(twin, torch.optim.AdamW(twin.parameters(), **settings))
    assert estimator.get_model() is model
    assert_same(model, twin, atol=1e-5)


def test_functions_get_the_config():
    seen = []

    def noting(result):
        return lambda *given: (seen.append(given[-1]), result(*given[:-1]))[1]

    make(
        model=noting(Joined),
        optimizer=noting(lambda model: SGD(model.parameters(), lr=0.1)),
        loss=noting(nn.MSELoss),
        lr_scheduler_creator=noting(lambda optimizer: lr_scheduler.StepLR(optimizer, 1)),
        config={"width": 3},
    ).fit(FRAME)
    assert seen == [{"width": 3, "batch_size": 16, "shuffle": False}] * 4


@pytest.mark.parametrize("shared", [True, False])
def test_several_models_each_learn_from_their_own_loss(shared):
    def optimizers(models, config):
        if shared:
            return Adam([weight for model in models for weight in model.parameters()], lr=0.1)
        return [Adam(model.parameters(), lr=0.1) for model in reversed(models)]

    losses = [nn.MSELoss(), nn.L1Loss()]
    estimator = make(model=lambda config: [Joined(), Joined()], optimizer=optimizers, loss=lambda config: losses)
    statistics, twins = estimator.fit(FRAME), [Joined(), Joined()]
    means = [
        by_hand(twin, Adam(twin.parameters(), lr=0.1), loss=loss) for twin, loss in zip(twins, losses, strict=True)
    ]
    for model, twin in zip(estimator.get_model(), twins, strict=True):
        assert_same(model, twin, atol=1e-5)
    assert [entry["train_loss"] for entry in statistics] == pytest.approx(np.sum(means, axis=0), rel=1e-4)
    assert [output.shape for output in estimator.predict(FRAME)] == [(50, 1), (50, 1)]


SCHEDULERS = {
    "step": lambda optimizer, config=None: lr_scheduler.StepLR(optimizer, 1, 0.7),
    "warm-up": lambda optimizer, config=None: lr_scheduler.LinearLR(optimizer, 0.2, total_iters=6),
    "plateau": lambda optimizer, config=None: lr_scheduler.ReduceLROnPlateau(optimizer, "max", 0.5, patience=0),
}


@pytest.mark.parametrize("kind", SCHEDULERS)
@pytest.mark.parametrize("frequency", ["batch", "epoch", None])
def test_schedulers_step_when_asked_and_go_on_in_the_next_fit(kind, frequency):
    estimator = make(lr_scheduler_creator=SCHEDULERS[kind], scheduler_step_freq=frequency)
    estimator.fit(FRAME)
    assert [entry["epoch"] for entry in estimator.fit(FRAME)] == [3, 4]
    model = Joined()
    scheduler = SCHEDULERS[kind](optimizer := SGD(model.parameters(), lr=0.1, momentum=0.5))
    step = scheduler.step if kind == "plateau" else lambda loss: scheduler.step()
    by_hand(model, optimizer, 4, **({f"after_{frequency}": step} if frequency else {}))
    assert_same(estimator.get_model(), model)


@pytest.mark.parametrize("form", ["pandas", "arrow", "parquet", "fe data set", "by sample"])
def test_the_model_gets_one_tensor_per_column_in_its_shape_and_type(form, tmp_path):
    frame = pd.DataFrame({"y": [[1.0, 2.0]] * 5, "n": range(5), "text": "a", "image": [np.arange(6.0)] * 5})
    frame = frame.assign(flag=True, pair=[[1, 2]] * 5, wide=0.1)
    estimator = make(
        model=Joined(inputs=12, outputs=2),
        feature_columns=["image", 1, "flag", -2, "wide", "wide"],
        feature_shapes=[(2, 3), 0, None, None, 1, None],
        feature_types=[None, torch.long, bool, np.float16, torch.float64, torch.bfloat16],
        label_column=0,
        label_shape=2,
    )
    estimator.fit(FORMS[form](frame, tmp_path))
    types = [torch.float32, torch.int64, torch.bool, torch.float16, torch.float64, torch.bfloat16]
    assert estimator.get_model().seen == list(zip(types, [(2, 3), (1,), (1,), (2,), (1,), (1,)], strict=True))


def test_columns_may_have_the_names_of_the_networks_keys():
    estimator = make(label_column="loss")
    estimator.fit(FRAME.rename(columns={"a": "y_pred", "b": "|samples", "y": "loss"}))
    assert_same(estimator.get_model(), reference()[0])


def test_a_flat_output_is_not_broadcast_against_the_label():
    class Flat(Joined):
        def forward(self, *columns):
            return super().forward(*columns)[:, 0]

    estimator = make(model=Flat)
    estimator.fit(FRAME)
    assert_same(estimator.get_model(), reference()[0])


@pytest.mark.parametrize("label_type", [None, torch.long])
def test_classes_with_a_metric_and_a_saver(label_type, tmp_path):
    frame, model = FRAME.assign(y=(FRAME.y > 1).astype(int)), Joined(outputs=2)
    options = {"loss": nn.CrossEntropyLoss, "label_type": label_type, "num_epochs": 8}
    estimator = make(model=model, traces=Accuracy("y", "y_pred"), **options)
    statistics = estimator.fit(frame, frame, traces=BestModelSaver(model, str(tmp_path), metric="accuracy"))
    right = (estimator.predict(frame).argmax(1) == frame.y).mean()
    assert statistics[-1]["val_accuracy"] == estimator.evaluate(frame)["val_accuracy"] == right > 0.8
    assert [path.name for path in tmp_path.iterdir()] == [f"{model.model_name}_best_accuracy.pt"]


class Reader(Trace):
    def __init__(self, stop_at=None):
        super().__init__(inputs="id", mode="train")
        self.ids, self.stop_at = [], stop_at

    def on_batch_end(self, data):
        self.ids += list(data["id"])
        self.info = self.system.info
        self.system.stop_training = self.system.global_step == self.stop_at


@pytest.mark.parametrize("form", ["pandas", "parquet", "fe data set"])
def test_traces_read_info_and_further_columns_of_shuffled_rows(form, tmp_path):
    ids, reader = [f"row {number}" for number in range(50)], Reader()
    estimator = make(feature_columns=["a", "b"], shuffle=True, traces=[reader])
    estimator.fit(FORMS[form](FRAME.assign(id=ids), tmp_path), info={"fold": 2})
    first, second = reader.ids[:50], reader.ids[50:]
    assert sorted(first) == sorted(second) == sorted(ids)
    assert ids != first != second
    assert reader.info == {"fold": 2}


def test_an_epoch_that_is_cut_short_has_statistics():
    statistics = make(feature_columns=["a", "b"], traces=Reader(stop_at=6)).fit(FRAME.assign(id=1))
    assert [entry["num_samples"] for entry in statistics] == [50, 32]
    stopping = EarlyStopping("loss", compare="max")
    assert len(make(num_epochs=9, traces=stopping).fit(FRAME, FRAME)) == 2


def test_num_steps_profile_and_results_by_worker():
    estimator = make()
    statistics = estimator.fit(FRAME, FRAME, num_steps=2, profile=True, reduce_results=False)
    assert_same(estimator.get_model(), reference(steps=2)[0])
    [entry] = statistics[-1]
    assert (entry["num_samples"], entry["val_num_samples"]) == (32, 50)
    times = entry["profile"]
    assert times["train_seconds"] == pytest.approx(times["train_data_seconds"] + times["train_step_seconds"])
    assert len(times) == 6 and min(times.values()) > 0
    assert estimator.evaluate(FRAME, num_steps=1)["num_samples"] == 16
    assert estimator.fit(FRAME, num_steps=99)[0]["num_samples"] == 50


def test_loader_processes_change_nothing(tmp_path):
    estimator = make(num_processes_for_data_loader=1)
    estimator.fit(parquet(FRAME, tmp_path), NumpyDataset(FRAME))
    assert_same(estimator.get_model(), reference()[0])


BAD_COLUMNS = {
    "null": ([1.0, None, 3.0], {}, "null or NaN"),
    "nan": ([1.0, 2.0, float("nan")], {}, "null or NaN"),
    "null array": ([[1.0], [2.0], None], {}, "null or NaN"),
    "null in array": ([[1.0], [2.0], [None]], {}, "null or NaN"),
    "infinite": ([1.0, 2.0, float("inf")], {}, "holds inf"),
    "text": (["1", "2", "3"], {}, "holds text"),
    "texts": ([["a"], ["b"], ["c"]], {}, "holds text"),
    "dates": (list(pd.date_range("2020-01-01", periods=3)), {}, "takes numbers"),
    "ragged": ([[1.0], [1.0], [1.0, 2.0]], {}, "shape"),
    "shape": ([[1.0, 2.0]] * 3, {"feature_shapes": [0, (3, 1)]}, r"2 numbers in a row.*\(3, 1\)"),
    "not a number": ([[1.0, 2.0]] * 3, {"feature_shapes": 0}, "2 numbers in a row"),
    "fraction": ([1.0, 2.0, 2.5], {"feature_types": torch.long}, "2.5, which int64 cannot hold"),
    "overflow": ([1, 2, 300], {"feature_types": torch.uint8}, "300, which uint8 cannot hold"),
}


@pytest.mark.parametrize("form", ["pandas", "arrow", "parquet", "fe data set", "by sample"])
@pytest.mark.parametrize("fault", BAD_COLUMNS)
def test_a_bad_column_is_named(form, fault, tmp_path):
    values, options, message = BAD_COLUMNS[fault]
    estimator, frame = make(**options), pd.DataFrame({"a": [1, 2, 3], "odd": values, "y": 0.0})
    with pytest.raises(fe.DataError, match=f"'odd'.*{message}"):
        estimator.fit(FORMS[form](frame, tmp_path))
    assert_same(estimator.get_model(), Joined(), atol=0)


@pytest.mark.parametrize("form", ["pandas", "parquet", "fe data set"])
def test_a_missing_column_is_named(form, tmp_path):
    data = FORMS[form](FRAME.rename(columns={"b": "beta"}), tmp_path)
    with pytest.raises(fe.DataError, match="train_ds has no column 'Beta'.*Did you mean 'beta'"):
        make(feature_columns=["a", "Beta"]).fit(data)
    with pytest.raises(fe.DataError, match="evaluate_ds has no column 'b'"):
        make().fit(FRAME, data)
    with pytest.raises(fe.DataError, match="label_column asks for column 3"):
        make(label_column=3).fit(data)


@pytest.mark.parametrize(
    ("options", "data", "error", "message"),
    [
        ({"model": None}, FRAME, TypeError, "model takes a torch Module"),
        ({"optimizer": SGD}, FRAME, TypeError, "optimizer takes a torch optimizer"),
        ({"optimizer": lambda *_: SGD(Joined().parameters())}, FRAME, ValueError, "in none of the models"),
        ({"optimizer": None, "loss": None}, FRAME, ValueError, "fit needs loss and optimizer"),
        ({"model": lambda config: [Joined()] * 2}, FRAME, ValueError, "share weights"),
        ({"loss": "mse"}, FRAME, TypeError, "loss takes a loss"),
        ({"trace": []}, FRAME, TypeError, "Did you mean 'traces'"),
        ({"scheduler_step_freq": "step"}, FRAME, ValueError, "scheduler_step_freq must be one of"),
        ({"lr_scheduler_creator": lambda *_: None}, FRAME, TypeError, "must return a torch scheduler"),
        ({"feature_shapes": [1, 1, 1]}, FRAME, ValueError, "feature_shapes has 3 entries"),
        ({"feature_types": str}, FRAME, TypeError, "feature_types takes a type of number"),
        ({"model": Triple(2, 1)}, FRAME, fe.GraphError, r"columns \['a', 'b'\] as one tensor or as one each"),
        ({"model": Joined(outputs=3)}, FRAME, fe.DataError, r"'y' gives labels of shape \(16, 1\)"),
        ({"model": Joined(outputs=3), "loss": nn.CrossEntropyLoss}, FRAME, fe.DataError, "'y' holds fractions"),
        ({}, FRAME[:0], fe.DataError, "train_ds is empty"),
        ({}, FRAME.set_axis(["a", "a", "y"], axis=1), fe.DataError, "several columns named 'a'"),
        ({}, FRAME.to_numpy(), TypeError, "train_ds takes a Ray Dataset"),
        ({}, None, TypeError, "train_ds takes a Ray Dataset"),
        ({}, "nowhere.parquet", FileNotFoundError, "nowhere.parquet does not exist"),
        ({}, __file__, fe.DataError, "cannot be read as a Parquet table"),
    ],
)
def test_mistakes_are_explained(options, data, error, message):
    with pytest.raises(error, match=message):
        make(**options).fit(data)


def resumable(**options):
    usual = {"optimizer": lambda model, config: Adam(model.parameters(), 0.1), "shuffle": True}
    return make(**usual | {"lr_scheduler_creator": SCHEDULERS["warm-up"]} | options)


def test_a_fresh_estimator_goes_on_from_a_saved_one_bit_for_bit(tmp_path):
    data, first, fresh = parquet(FRAME, tmp_path), resumable(num_epochs=1), resumable(num_epochs=1)
    first.fit(data)
    fresh.restore(first.save(tmp_path / "deep" / "saved"))
    np.testing.assert_array_equal(fresh.predict(FRAME[["b", "a"]]), first.predict(FRAME))
    assert fresh.fit(data) == first.fit(data)
    assert_same(fresh.get_model(), first.get_model(), atol=0)


class Crash(Trace):
    def on_batch_begin(self, data):
        if self.system.global_step == 7:
            raise KeyError("crash")


def test_a_restore_wizard_resumes_a_stream_inside_an_epoch(tmp_path):
    data, runs = parquet(FRAME, tmp_path), []
    fe.enable_deterministic(3)
    for traces in ([], [RestoreWizard(tmp_path / "run", every_steps=1)]):
        if traces:
            with pytest.raises(KeyError, match="crash"):
                resumable().fit(data, traces=[*traces, Crash()])
        estimator = resumable(traces=traces)
        runs.append((estimator.fit(data), estimator.get_model()))
    assert runs[0][0] == runs[1][0]
    assert_same(runs[0][1], runs[1][1], atol=0)


def test_a_lazy_model_is_restored(tmp_path):
    first, fresh = (make(model=lambda config: nn.LazyLinear(1), feature_columns="a") for _ in range(2))
    first.fit(FRAME)
    fresh.restore(first.save(tmp_path / "saved"))
    assert fresh.fit(FRAME) == first.fit(FRAME)


def test_the_stored_sample_is_read():
    """It is `resumable(shuffle=False)` after one `fit` on FRAME."""
    model = Joined()
    scheduler = SCHEDULERS["warm-up"](optimizer := Adam(model.parameters(), 0.1))
    by_hand(model, optimizer, after_batch=lambda loss: scheduler.step())
    weights_only, estimator = TorchEstimator(model=Joined), resumable(shuffle=False)
    weights_only.restore(STORED)
    np.testing.assert_allclose(weights_only.predict(FRAME), model(tensor(FRAME.a), tensor(FRAME.b)).detach(), atol=1e-5)
    estimator.restore(STORED)
    assert [entry["epoch"] for entry in estimator.fit(FRAME)] == [3, 4]
    by_hand(model, optimizer, after_batch=lambda loss: scheduler.step())
    assert_same(estimator.get_model(), model, atol=1e-5)


def test_a_file_that_does_not_fit_changes_nothing(tmp_path):
    whole = STORED.read_bytes()
    with safetensors.safe_open(STORED, "np") as file:
        newer = safetensors.numpy.save({}, file.metadata() | {"format_version": "2"})
    cases = [
        (whole[:-9], {}, "is damaged"),
        (whole[:-1] + bytes([whole[-1] ^ 1]), {}, "checksum"),
        (safetensors.numpy.save({"a": np.ones(1)}), {}, "not written by TorchEstimator.save"),
        (newer, {}, "Upgrade fe"),
        (whole, {"model": Joined(inputs=3)}, r"'linear.weight' has the shape \(1, 2\) in it, but \(1, 3\)"),
        (whole, {"model": nn.Linear(2, 1)}, "only the model has 'bias'"),
        (whole, {}, "its optimizer is Adam"),
    ]
    for content, options, message in cases:
        (tmp_path / "file").write_bytes(content)
        estimator = make(**options)
        before = copy.deepcopy(estimator.get_model().state_dict())
        with pytest.raises(fe.CheckpointError, match=message):
            estimator.restore(tmp_path / "file")
        torch.testing.assert_close(estimator.get_model().state_dict(), before, atol=0, rtol=0)


WITHOUT_EXTRAS = """
import sys
from fe.distribute import TorchEstimator
assert not {"torch", "ray", "pyspark", "tensorflow"} & set(sys.modules)

def show(call):
    try:
        call()
    except ModuleNotFoundError as error:
        print(error)

sys.modules.update(torch=None, ray=None, pyspark=None)
show(TorchEstimator)
del sys.modules["torch"]
import torch
show(lambda: TorchEstimator(2, torch.nn.Linear(1, 1)))
show(lambda: TorchEstimator(1, torch.nn.Linear(1, 1)).fit_on_spark(None))
"""


def test_a_missing_extra_is_named():
    done = subprocess.run([sys.executable, "-c", WITHOUT_EXTRAS], capture_output=True, text=True, check=True)
    assert [line.rpartition("run: ")[2] for line in done.stdout.splitlines()] == [
        f'pip install ".[{extra}]"' for extra in ("torch", "ray", "spark")
    ]
