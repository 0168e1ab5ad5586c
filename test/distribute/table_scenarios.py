"""TorchEstimator on real Ray and Spark. `python table_scenarios.py FOLDER NAME...` leaves outcomes.json there."""

import functools
import json
import os
import signal
import sys
import tempfile
import time
import traceback
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import fe
from fe.distribute import TorchEstimator
from fe.trace import Trace
from fe.trace.metric import Accuracy

FOLDER = Path(sys.argv[1])


def line(num_workers=2, **options):
    """The estimator for y = x, from instances."""
    torch.manual_seed(0)
    model = nn.Linear(1, 1)
    usual = {"feature_columns": ["x"], "label_column": "y", "batch_size": 128, "num_epochs": 2}
    optimizer = torch.optim.SGD(model.parameters(), lr=0.4)
    return TorchEstimator(num_workers, model, optimizer, nn.MSELoss(), **usual | options)


def assert_learnt_the_line(estimator):
    assert estimator.get_model()(torch.tensor([[0.5]])).item() == pytest.approx(0.5, abs=0.01)


def assert_no_files_are_left():
    assert not [*FOLDER.rglob("fe-table-*"), *Path(tempfile.gettempdir()).glob("fe-table-*")]


class Echo(nn.Module):
    """Returns its columns side by side."""

    def __init__(self, config):
        super().__init__()
        self.shift = nn.Parameter(torch.zeros(()))

    def forward(self, *columns):
        self.shapes = [tuple(column.shape[1:]) for column in columns]
        return torch.cat([column.flatten(1) for column in columns], dim=1) + self.shift


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))

    def forward(self, number, array):
        return self.layers(torch.cat([number, array], dim=1))


class Kill(Trace):
    """Kills rank 1, once, in the second epoch."""

    every_worker = True

    def on_batch_end(self, data):
        marker = self.system.info["marker"]
        if self.system.engine.group.rank and self.system.global_step == 10 and not marker.exists():
            marker.touch()
            time.sleep(0.5)  # The last epoch's checkpoint is written in the background.
            os.kill(os.getpid(), signal.SIGKILL)


OWNERS = []


def two_workers_match_one():
    """Shuffled Parquet, an empty share, three models whose losses count, a scheduler and a killed worker."""
    import ray

    draws = np.random.default_rng(0)
    frame = pd.DataFrame({"n": draws.normal(size=106), "a": list(draws.normal(size=(106, 3)))})
    frame["class"] = draws.integers(3, size=106)
    frame["y"] = np.where(draws.random(106) < 0.4, -100, frame["class"])
    frame.to_parquet(path := FOLDER / "classes.parquet", row_group_size=10)
    runs = []
    for workers in (1, 2):
        fe.enable_deterministic(0)
        estimator = TorchEstimator(
            workers,
            lambda config: [Classifier(), Classifier(), Classifier()],
            lambda models, config: torch.optim.SGD(nn.ModuleList(models).parameters(), lr=0.02, momentum=0.9),
            [
                nn.CrossEntropyLoss(torch.tensor([1.0, 3.0, 0.2])),
                nn.CrossEntropyLoss(reduction="sum"),
                nn.CrossEntropyLoss(),
            ],
            lambda optimizer, config: torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9),
            feature_columns=["n", "a"],
            label_column="y",
            batch_size=15,
            num_epochs=2,
            traces=[Accuracy("class", "y_pred"), Kill()],
        )
        runs.append((estimator, estimator.fit(path, path, info={"marker": FOLDER / "killed"})))
    (one, expected), (two, statistics) = runs
    OWNERS.append(two)
    assert (FOLDER / "killed").exists() and ray.is_initialized()
    assert statistics == [pytest.approx(entry, rel=1e-5) for entry in expected], (statistics, expected)
    assert statistics[-1]["num_samples"] == statistics[-1]["val_num_samples"] == 106
    for ours, theirs in zip(one.get_model(), two.get_model(), strict=True):
        torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), atol=1e-6, rtol=0)
    assert two._schedules == one._schedules and two._schedules[0]["last_epoch"] == 16


def ray_dataset():
    import ray.data

    rows = ray.data.range(6400, override_num_blocks=4)
    rows = rows.map_batches(lambda batch: {"x": batch["id"] / 6400, "y": batch["id"] / 6400})
    with line(metrics_name="MeanSquaredError") as estimator:
        statistics = estimator.fit(rows, reduce_results=False, profile=True)
    assert_learnt_the_line(estimator)
    assert [[worker["num_samples"] for worker in epoch] for epoch in statistics] == [[3200, 3200]] * 2
    assert statistics[0][0]["train_loss"] != statistics[0][1]["train_loss"]
    whole = np.mean([worker["train_loss"] for worker in statistics[0]])
    assert statistics[0][0]["train_mean_squared_error"] == pytest.approx(whole, rel=1e-4)
    assert all(worker["profile"]["train_seconds"] > 0 for worker in statistics[1])
    assert_no_files_are_left()


def ray_tensors_keep_their_shape_and_order():
    import ray.data

    estimator, rows = TorchEstimator(model=Echo), ray.data.range_tensor(60, shape=(2, 2), override_num_blocks=12)
    assert estimator.predict(rows).tolist() == [[row] * 4 for row in range(60)]
    assert not rows.context.execution_options.preserve_order
    assert estimator.get_model().shapes == [(2, 2)]


@functools.cache
def spark():
    from pyspark.sql import SparkSession

    os.environ["PYSPARK_PYTHON"] = sys.executable
    builder = SparkSession.builder.master("local[1]").config("spark.ui.enabled", "false")
    return (
        builder.config("spark.driver.host", "127.0.0.1").config("spark.driver.bindAddress", "127.0.0.1").getOrCreate()
    )


def spark_line(rows=6400):
    return spark().range(0, rows, 1, 3).selectExpr(f"id / {rows} as x", f"id / {rows} as y", "'a' as note")


def spark_dataframe():
    with line() as estimator:
        statistics = estimator.fit_on_spark(spark_line(), spark_line(11), FOLDER / "hand over", "zstd")
    assert_learnt_the_line(estimator)
    assert [(entry["num_samples"], entry["val_num_samples"]) for entry in statistics] == [(6400, 11)] * 2
    x = np.arange(11) / 11
    error = np.mean((estimator.predict({"x": x})[:, 0] - x) ** 2)
    assert statistics[-1]["val_loss"] == pytest.approx(error, rel=0.01, abs=1e-10)
    assert_no_files_are_left()


def spark_vectors_and_arrays():
    from pyspark.ml.linalg import Vectors

    vectors = [Vectors.dense(1, 2, 3), Vectors.sparse(3, {2: 5.0}), Vectors.sparse(3, {}), Vectors.dense(0, 7, 0)]
    rows = [(vector, [row, -row], 0.5) for row, vector in enumerate(vectors)]
    frame = spark().createDataFrame(rows, ["v", "a.b `c`", "y"])
    expected = [[*vector.toArray(), row, -row] for row, vector in enumerate(vectors)]
    estimator = TorchEstimator(model=Echo, loss=lambda out, y: (out - y).abs(), label_column="y")
    assert estimator.predict(frame).tolist() == estimator.predict(frame.toPandas()).tolist() == expected
    result = estimator.evaluate_on_spark(frame, compression="none")
    assert (result["num_samples"], result["val_loss"]) == (4, pytest.approx(np.abs(np.array(expected) - 0.5).mean()))


def spark_mistakes():
    frame = spark_line(10)
    cases = [
        (frame.drop("x"), {}, "train_df has no column 'x'"),
        (frame.selectExpr("note as x", "y"), {}, "'x' of train_df holds text"),
        (frame.selectExpr("nullif(x, 0.5) as x", "y"), {}, "'x' of train_df holds a null"),
        (frame.limit(0), {}, "train_df is empty"),
        (frame, {"compression": "brotli"}, "compression must be one of"),
        (pd.DataFrame(), {}, "train_df must be a Spark DataFrame"),
    ]
    for data, options, message in cases:
        with pytest.raises((TypeError, ValueError), match=message):
            line(1).fit_on_spark(data, **options)
    assert_no_files_are_left()


def spark_pandas_api():
    try:
        frame = spark_line(640).pandas_api()
    except ImportError as error:
        return f"pandas-on-Spark does not work with this pandas: {error}"
    estimator = line(1, batch_size=16)
    estimator.fit_on_spark(frame)
    return assert_learnt_the_line(estimator)


def shutdown_stops_only_its_own_ray():
    import ray

    assert ray.is_initialized()
    OWNERS[0].shutdown()
    assert not ray.is_initialized()
    assert len(OWNERS[0].predict(FOLDER / "classes.parquet")[0]) == 106


if __name__ == "__main__":
    tempfile.tempdir = str(FOLDER)
    outcomes = {}
    for name in sys.argv[2:]:
        start = time.perf_counter()
        try:
            outcomes[name] = {"skipped": globals()[name]()}
        except BaseException:
            outcomes[name] = {"failed": traceback.format_exc()}
        print(f"{name}: {time.perf_counter() - start:.0f} s, {outcomes[name]}", flush=True)
    (FOLDER / "outcomes.json").write_text(json.dumps(outcomes))
