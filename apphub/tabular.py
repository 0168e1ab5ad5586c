"""A small dense network on a table: the Wisconsin breast cancer data inside scikit-learn, beside a linear baseline."""

import sys

from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import fe
from fe.dataset.data import breast_cancer
from fe.op.numpyop import Columns
from fe.op.tensorop.loss import CrossEntropy
from fe.op.tensorop.model import ModelOp, UpdateOp
from fe.trace.io import CSVLogger, ModelSaver
from fe.trace.metric import AUC, Accuracy, ConfusionMatrix


def torch_model(width):
    from torch import nn

    return nn.Sequential(nn.Linear(width, 64), nn.ReLU(), nn.Dropout(0.5), nn.Linear(64, 1), nn.Sigmoid())


def keras_model(width):
    from keras import Input, Sequential, layers

    return Sequential([Input((width,)), layers.Dense(64, "relu"), layers.Dropout(0.5), layers.Dense(1, "sigmoid")])


def get_estimator(
    backend: str = "torch",
    epochs: int = 30,
    batch_size: int = 32,
    max_train_steps_per_epoch: int | None = None,
    max_eval_steps_per_epoch: int | None = None,
    save_dir: str = "runs/tabular",
    seed: int = 0,
) -> fe.Estimator:
    fe.enable_deterministic(seed)
    models = {"torch": torch_model, "tf": keras_model}
    if backend not in models:
        raise ValueError(f"backend must be 'torch' or 'tf', but got {backend!r}.")

    train_data, eval_data = breast_cancer.load_data()
    baseline = make_pipeline(StandardScaler(), LogisticRegression()).fit(train_data["x"], train_data["y"])
    print(f"Baseline, logistic regression: accuracy {baseline.score(eval_data['x'], eval_data['y']):.4f}")

    # The Pipeline fits the scaling on the training rows alone. It also applies in predict and export.
    columns = Columns(numeric="x", outputs="x")
    pipeline = fe.Pipeline(train_data, eval_data, batch_size=batch_size, ops=columns)

    model = fe.build(lambda: models[backend](columns.width), "adam", model_name="mlp")
    network = fe.Network(
        [
            ModelOp(model, inputs="x", outputs="y_pred"),
            CrossEntropy(inputs=("y_pred", "y"), outputs="ce"),
            UpdateOp(model, loss_name="ce"),
        ]
    )

    traces = [
        Accuracy(true_key="y", pred_key="y_pred"),
        AUC(true_key="y", pred_key="y_pred"),
        ConfusionMatrix(true_key="y", pred_key="y_pred", num_classes=2),
        CSVLogger(f"{save_dir}/log.csv"),
        ModelSaver(model, save_dir, max_to_keep=1),
    ]
    return fe.Estimator(
        pipeline,
        network,
        epochs,
        traces=traces,
        max_train_steps_per_epoch=max_train_steps_per_epoch,
        max_eval_steps_per_epoch=max_eval_steps_per_epoch,
    )


if __name__ == "__main__":
    sys.exit(fe.cli.main(["train", __file__, *sys.argv[1:]]))
