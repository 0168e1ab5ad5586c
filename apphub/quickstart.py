"""LeNet on the handwritten digits that come inside scikit-learn. Nothing is downloaded."""

import importlib.util
import sys

import fe
from fe.dataset.data import skl_digits
from fe.op.numpyop.multivariate import Resize
from fe.op.numpyop.univariate import ExpandDims, Minmax
from fe.op.tensorop.loss import CrossEntropy
from fe.op.tensorop.model import ModelOp, UpdateOp
from fe.trace.io import BestModelSaver, Traceability
from fe.trace.metric import Accuracy

INSTALLED = "torch" if importlib.util.find_spec("torch") else "tf"


def get_estimator(
    backend: str = INSTALLED,
    epochs: int = 15,
    batch_size: int = 32,
    max_train_steps_per_epoch: int | None = None,
    save_dir: str = "runs/quickstart",
    seed: int = 0,
) -> fe.Estimator:
    fe.enable_deterministic(seed)
    architectures = {"torch": "pytorch", "tf": "tensorflow"}
    if backend not in architectures:
        raise ValueError(f"backend must be 'torch' or 'tf', but got {backend!r}.")

    train_data = skl_digits.load_data()
    eval_data = train_data.split(0.2, seed=seed, stratify="y")
    pipeline = fe.Pipeline(
        train_data,
        eval_data,
        batch_size=batch_size,
        ops=[
            Minmax(inputs="x", outputs="x"),
            Resize(28, 28, image_in="x"),
            ExpandDims(inputs="x", outputs="x", axis=0 if backend == "torch" else -1),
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

    traces = [
        Accuracy(true_key="y", pred_key="y_pred"),
        BestModelSaver(model, save_dir, metric="accuracy"),
        Traceability(f"{save_dir}/report"),
    ]
    return fe.Estimator(pipeline, network, epochs, traces=traces, max_train_steps_per_epoch=max_train_steps_per_epoch)


if __name__ == "__main__":
    sys.exit(fe.cli.main(["train", __file__, *sys.argv[1:]]))
