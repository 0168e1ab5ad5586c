"""TorchEstimator on a Spark DataFrame: predict the progress of diabetes, from the table inside scikit-learn.

Spark prepares the features and hands them over as Parquet. One worker is this process; `--workers 2` trains on Ray.
It needs Java, torch and the `spark` extra, and for several workers the `ray` extra. A TorchEstimator is no
fe.Estimator, so the script has `fastestimator_run` in place of `get_estimator`.
"""

import sys

import torch
from pyspark.ml import Pipeline
from pyspark.ml.feature import StandardScaler, VectorAssembler
from pyspark.sql import SparkSession
from sklearn.datasets import load_diabetes
from sklearn.linear_model import LinearRegression
from sklearn.metrics import root_mean_squared_error
from sklearn.model_selection import train_test_split
from torch import nn

import fe
from fe.distribute import TorchEstimator


def fastestimator_run(
    workers: int = 1,
    master: str = "local[1]",
    epochs: int = 20,
    batch_size: int = 32,
    max_train_steps_per_epoch: int | None = None,
    save_dir: str = "runs/spark_regression",
    seed: int = 0,
) -> None:
    fe.enable_deterministic(seed)
    diabetes = load_diabetes(as_frame=True, scaled=False)
    columns = diabetes.feature_names
    train, held_out = train_test_split(diabetes.frame, test_size=0.2, random_state=seed)
    linear = LinearRegression().fit(train[columns], train["target"]).predict(held_out[columns])
    print(f"Baseline, linear regression: RMSE {root_mean_squared_error(held_out['target'], linear):.1f}")

    estimator = TorchEstimator(
        num_workers=workers,
        model=lambda config: nn.Sequential(nn.Linear(len(columns), 16), nn.ReLU(), nn.Linear(16, 1)),
        optimizer=lambda model, config: torch.optim.SGD(model.parameters(), config["lr"]),
        loss=nn.MSELoss,
        feature_columns=["features"],
        label_column="target",
        batch_size=batch_size,
        num_epochs=epochs,
        config={"lr": 2e-4},
        verbose=2,
    )
    with estimator, SparkSession.builder.master(master).config("spark.ui.enabled", False).getOrCreate() as spark:
        train_df, eval_df = (spark.createDataFrame(table) for table in (train, held_out))
        assemble = VectorAssembler(inputCols=columns, outputCol="raw")
        scale = StandardScaler(inputCol="raw", outputCol="features", withMean=True)
        prepare = Pipeline(stages=[assemble, scale]).fit(train_df).transform
        statistics = estimator.fit_on_spark(prepare(train_df), prepare(eval_df), num_steps=max_train_steps_per_epoch)
        print(f"Saved to {estimator.save(f'{save_dir}/estimator.safetensors')}")
    print(f"TorchEstimator: RMSE {statistics[-1]['val_loss'] ** 0.5:.1f}")


if __name__ == "__main__":
    sys.exit(fe.cli.main(["run", __file__, *sys.argv[1:]]))
