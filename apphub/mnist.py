"""LeNet on Fashion-MNIST, with a cosine learning rate and TensorBoard."""

import sys

import fe
from fe.dataset.data import fashion_mnist
from fe.op.numpyop.univariate import ExpandDims, Minmax
from fe.op.tensorop.loss import CrossEntropy
from fe.op.tensorop.model import ModelOp, UpdateOp
from fe.schedule import cosine_decay
from fe.trace.adapt import LRScheduler
from fe.trace.io import BestModelSaver, TensorBoard
from fe.trace.metric import Accuracy


def get_estimator(
    backend: str = "torch",
    epochs: int = 3,
    batch_size: int = 32,
    max_train_steps_per_epoch: int | None = None,
    max_eval_steps_per_epoch: int | None = None,
    data_dir: str | None = None,
    save_dir: str = "runs/mnist",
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
            ExpandDims(inputs="x", outputs="x", axis=0 if backend == "torch" else -1),
            Minmax(inputs="x", outputs="x"),
        ],
    )

    model = fe.build(getattr(fe.architecture, architectures[backend]).LeNet, "adam", model_name="lenet")
    network = fe.Network(
        [
            ModelOp(model, inputs="x", outputs="y_pred"),
            CrossEntropy(inputs=("y_pred", "y"), outputs="ce"),
            UpdateOp(model, loss_name="ce"),
        ]
    )

    steps = epochs * -(-len(train_data) // batch_size)
    traces = [
        Accuracy(true_key="y", pred_key="y_pred"),
        LRScheduler(model, lambda step: cosine_decay(step, cycle_length=steps, init_lr=2e-3)),
        BestModelSaver(model, save_dir, metric="accuracy"),
        TensorBoard(f"{save_dir}/logs", weight_histogram_freq="epoch"),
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
