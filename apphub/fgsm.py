"""Adversarial training with the fast gradient sign method (Goodfellow, Shlens and Szegedy, 2015), on Fashion-MNIST.

`python fgsm.py` or `fe run fgsm.py` trains a LeNet plainly and another adversarially, and attacks both.
`fe train fgsm.py` trains only the second. The attack takes one step; an attack of many would leave less accuracy.

The defaults suit one CPU core. For more accuracy, use `--epochs 20`.
"""

import sys

import fe
from fe.dataset.data import fashion_mnist
from fe.op.numpyop.univariate import ExpandDims, ToFloat
from fe.op.tensorop import Average
from fe.op.tensorop.gradient import FGSM, Watch
from fe.op.tensorop.loss import CrossEntropy
from fe.op.tensorop.model import ModelOp, UpdateOp
from fe.schedule import cosine_decay
from fe.trace.adapt import LRScheduler
from fe.trace.io import ModelSaver
from fe.trace.metric import Accuracy


def get_estimator(
    backend: str = "torch",
    adversarial: bool = True,
    epsilon: float = 0.05,
    epochs: int = 1,
    batch_size: int = 64,
    max_train_steps_per_epoch: int | None = None,
    max_eval_steps_per_epoch: int | None = None,
    data_dir: str | None = None,
    save_dir: str = "runs/fgsm",
    seed: int = 0,
) -> fe.Estimator:
    fe.enable_deterministic(seed)
    architectures = {"torch": "pytorch", "tf": "tensorflow"}
    if backend not in architectures:
        raise ValueError(f"backend must be 'torch' or 'tf', but got {backend!r}.")

    train_data, eval_data = fashion_mnist.load_data(root_dir=data_dir)
    pipeline = fe.Pipeline(
        train_data,
        eval_data,
        batch_size=batch_size,
        ops=[
            ToFloat(inputs="x", outputs="x"),
            ExpandDims(inputs="x", outputs="x", axis=0 if backend == "torch" else -1),
        ],
    )

    name, attack_in = ("adversarial", None) if adversarial else ("plain", "eval")
    model = fe.build(getattr(fe.architecture, architectures[backend]).LeNet, "adam", model_name=name)
    network = fe.Network(
        [
            Watch("x", mode=attack_in),
            ModelOp(model, inputs="x", outputs="y_pred"),
            CrossEntropy(inputs=("y_pred", "y"), outputs="clean_ce"),
            FGSM("x", "clean_ce", "x_attacked", epsilon, clip_low=0, clip_high=1, mode=attack_in),
            ModelOp(model, inputs="x_attacked", outputs="y_attacked", mode=attack_in),
            CrossEntropy(inputs=("y_attacked", "y"), outputs="attacked_ce", mode=attack_in),
            Average(inputs=("clean_ce", "attacked_ce"), outputs="mean_ce", mode=attack_in),
            UpdateOp(model, loss_name="mean_ce" if adversarial else "clean_ce"),
        ]
    )

    steps = epochs * -(-len(train_data) // batch_size)
    traces = [
        Accuracy(true_key="y", pred_key="y_pred", output_name="clean_accuracy"),
        Accuracy(true_key="y", pred_key="y_attacked", output_name="attacked_accuracy"),
        LRScheduler(model, lambda step: cosine_decay(step, cycle_length=steps, init_lr=3e-3)),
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


def fastestimator_run(
    backend: str = "torch",
    epsilon: float = 0.05,
    epochs: int = 1,
    batch_size: int = 64,
    max_train_steps_per_epoch: int | None = None,
    max_eval_steps_per_epoch: int | None = None,
    data_dir: str | None = None,
    save_dir: str = "runs/fgsm",
    seed: int = 0,
) -> dict[str, fe.summary.Summary]:
    """Train both ways, and compare."""
    limits = max_train_steps_per_epoch, max_eval_steps_per_epoch
    runs = {
        name: get_estimator(backend, attack, epsilon, epochs, batch_size, *limits, data_dir, save_dir, seed).fit(name)
        for name, attack in (("plain", False), ("adversarial", True))
    }
    for name, run in runs.items():
        clean, attacked = ([*run.history["eval"][key].values()][-1] for key in ("clean_accuracy", "attacked_accuracy"))
        print(f"{name} training: accuracy {clean:.1%} on clean images, {attacked:.1%} under attack")
    return runs


if __name__ == "__main__":
    sys.exit(fe.cli.main(["run", __file__, *sys.argv[1:]]))
