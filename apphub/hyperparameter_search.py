"""Search for a learning rate, a width and a dropout rate with Optuna, on the digits inside scikit-learn.

Trials are compared on the eval data, and unpromising ones are stopped early. Only the winner and the baseline see the
test data. Run it again with more --trials, and the search goes on where it ended. It needs the `optuna` extra.
"""

import sys

from optuna.distributions import FloatDistribution

import fe
from fe.dataset.data import skl_digits
from fe.op.numpyop.univariate import Minmax, Reshape
from fe.op.tensorop.loss import CrossEntropy
from fe.op.tensorop.model import ModelOp, UpdateOp
from fe.search import OptunaSearch, PruneTrial
from fe.search.visualize import visualize_search
from fe.trace.adapt import LRScheduler
from fe.trace.metric import Accuracy

SPACE = {"lr": FloatDistribution(1e-4, 0.1, log=True), "width": [16, 64, 256], "dropout": FloatDistribution(0, 0.6)}


def torch_model(width, dropout):
    from torch import nn

    return nn.Sequential(nn.Linear(64, width), nn.ReLU(), nn.Dropout(dropout), nn.Linear(width, 10))


def keras_model(width, dropout):
    from keras import Input, Sequential, layers

    return Sequential([Input((64,)), layers.Dense(width, "relu"), layers.Dropout(dropout), layers.Dense(10)])


def get_estimator(
    backend: str = "torch",
    lr: float = 1e-3,
    width: int = 64,
    dropout: float = 0.0,
    epochs: int = 8,
    max_train_steps_per_epoch: int | None = None,
    max_eval_steps_per_epoch: int | None = None,
    seed: int = 0,
) -> fe.Estimator:
    fe.enable_deterministic(seed)
    models = {"torch": torch_model, "tf": keras_model}
    if backend not in models:
        raise ValueError(f"backend must be 'torch' or 'tf', but got {backend!r}.")

    train_data = skl_digits.load_data()
    eval_data, test_data = train_data.split(0.2, 0.2, seed=seed, stratify="y")
    ops = [Minmax(inputs="x", outputs="x"), Reshape(inputs="x", outputs="x", shape=(64,))]
    pipeline = fe.Pipeline(train_data, eval_data, test_data, batch_size=32, ops=ops)

    model = fe.build(lambda: models[backend](width, dropout), "adam", model_name="mlp")
    network = fe.Network(
        [
            ModelOp(model, inputs="x", outputs="logits"),
            CrossEntropy(inputs=("logits", "y"), outputs="ce", from_logits=True),
            UpdateOp(model, loss_name="ce"),
        ]
    )
    return fe.Estimator(
        pipeline,
        network,
        epochs,
        traces=[Accuracy(true_key="y", pred_key="logits"), LRScheduler(model, lambda epoch: lr)],
        max_train_steps_per_epoch=max_train_steps_per_epoch,
        max_eval_steps_per_epoch=max_eval_steps_per_epoch,
    )


def fastestimator_run(
    backend: str = "torch",
    trials: int = 15,
    epochs: int = 8,
    max_train_steps_per_epoch: int | None = None,
    max_eval_steps_per_epoch: int | None = None,
    save_dir: str = "runs/hyperparameter_search",
    seed: int = 0,
) -> None:
    caps = {
        "max_train_steps_per_epoch": max_train_steps_per_epoch,
        "max_eval_steps_per_epoch": max_eval_steps_per_epoch,
    }
    fixed = {"backend": backend, "epochs": epochs, "seed": seed, **caps}

    def run_trial(trial, lr, width, dropout):
        estimator = get_estimator(lr=lr, width=width, dropout=dropout, **fixed)
        estimator.traces.append(PruneTrial(trial, "ce"))
        losses = estimator.fit(verbose=0).history["eval"]["ce"]
        return {"ce": losses[max(losses)]}

    # Saved trials are matched by their parameters alone, so other settings get a file of their own.
    name = "_".join(f"{key}_{value}" for key, value in fixed.items() if value is not None)
    search = OptunaSearch(run_trial, SPACE, trials, best_mode="min", name=name, seed=seed)
    search.fit(save_dir=save_dir)
    visualize_search(search, save_path=f"{save_dir}/{name}.png")

    best = search.get_best_results()["param"]
    for title, params in [("Baseline", {}), ("Best", {key: best[key] for key in SPACE})]:
        estimator = get_estimator(**params, **fixed)
        estimator.fit(verbose=0)
        (accuracy,) = estimator.test(verbose=0).history["test"]["accuracy"].values()
        print(f"{title}, {params or 'the defaults of get_estimator'}: test accuracy {accuracy:.4f}")


if __name__ == "__main__":
    sys.exit(fe.cli.main(["run", __file__, *sys.argv[1:]]))
