"""From a folder of images and a CSV file to an exported model, a Traceability report and a TestReport.

    python own_data.py --folder scans --csv labels.csv

The CSV file has a row for each image, with the columns `file` (its path in the folder), `label` and `patient`. If it
has `site` too, each site must pass the test on its own. All images of a patient stay on one side of the split.

Without --folder and --csv, it writes 3,000 images of Fashion-MNIST to a folder and uses those. The images and labels
are real. The patient ids and the sites are made up.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

import fe
from fe.dataset import CSVDataset
from fe.dataset.data import fashion_mnist
from fe.op.numpyop.multivariate import Resize
from fe.op.numpyop.univariate import ChannelTranspose, Minmax, ReadImage
from fe.op.tensorop.loss import CrossEntropy
from fe.op.tensorop.model import ModelOp, UpdateOp
from fe.trace.io import BestModelSaver, ModelCard, TestCase, TestReport, Traceability
from fe.trace.metric import Accuracy

SIZE = 28
CLOTHES = ["T-shirt", "trouser", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "ankle boot"]
SAMPLE_CARD = ModelCard(
    intended_use="An example of the way from files to reports.",
    limitations="The images show clothes. The patient ids and the sites are made up.",
    label_provenance="Those of Fashion-MNIST, by Han Xiao, Kashif Rasul and Roland Vollgraf.",
)


def write_sample(folder: Path, count: int = 3000) -> Path:
    """Write images and `labels.csv` to `folder`. Each made-up patient has up to three images of one class."""
    print(f"Writing {count} images of Fashion-MNIST to {folder}. Their patient ids and sites are made up.")
    folder.mkdir(parents=True, exist_ok=True)
    data, _ = fashion_mnist.load_data()
    labels = data["y"][:count]
    table = pd.DataFrame({"file": [f"{row:05}.png" for row in range(count)], "label": np.take(CLOTHES, labels)})
    patient = table.groupby("label").cumcount() // 3 * 10 + labels
    table = table.assign(patient=patient.map("P{:04}".format), site=np.take(["north", "south"], patient // 10 % 2))
    for name, image in zip(table["file"], data["x"][:count], strict=True):
        Image.fromarray(image).save(folder / name)
    table.to_csv(folder / "labels.csv", index=False)
    return folder / "labels.csv"


def get_estimator(
    backend: str = "torch",
    folder: str | None = None,
    csv: str | None = None,
    epochs: int = 8,
    batch_size: int = 16,
    min_accuracy: float = 0.7,
    max_train_steps_per_epoch: int | None = None,
    max_eval_steps_per_epoch: int | None = None,
    save_dir: str = "runs/own_data",
    seed: int = 0,
) -> fe.Estimator:
    fe.enable_deterministic(seed)
    architectures = {"torch": ("pytorch", (3, SIZE, SIZE)), "tf": ("tensorflow", (SIZE, SIZE, 3))}
    if backend not in architectures:
        raise ValueError(f"backend must be 'torch' or 'tf', but got {backend!r}.")

    card = None if folder or csv else SAMPLE_CARD
    train_data = CSVDataset(csv or (Path(folder, "labels.csv") if folder else write_sample(Path(save_dir, "images"))))
    classes = train_data.number_classes("label")
    eval_data, test_data = train_data.split(0.1, 0.2, group="patient", stratify="label", seed=seed)
    ops = [
        ReadImage(inputs="file", outputs="x", parent_path=folder or train_data.parent_path),
        Resize(SIZE, SIZE, interpolation="area", image_in="x"),
        Minmax(inputs="x", outputs="x"),
    ]
    if backend == "torch":
        ops.append(ChannelTranspose(inputs="x", outputs="x"))
    pipeline = fe.Pipeline(train_data, eval_data, test_data, batch_size=batch_size, ops=ops)

    package, shape = architectures[backend]
    model = fe.build(lambda: getattr(fe.architecture, package).LeNet(shape, len(classes)), "adam", model_name="lenet")
    network = fe.Network(
        [
            ModelOp(model, inputs="x", outputs="y_pred"),
            CrossEntropy(inputs=("y_pred", "label"), outputs="ce"),
            UpdateOp(model, loss_name="ce"),
        ]
    )

    sites = "site" if "site" in test_data[0] else ()
    cases = [
        TestCase(f"Accuracy is at least {min_accuracy:.0%}", lambda accuracy: accuracy >= min_accuracy, by=sites),
        TestCase(
            "At most 2% of the images get a wrong class with a probability above 0.99",
            lambda label, y_pred: (y_pred.argmax(1) == label) | (y_pred.max(1) <= 0.99),
            aggregate=False,
            fail_threshold=0.02,
        ),
    ]
    traces = [
        Accuracy(true_key="label", pred_key="y_pred"),
        BestModelSaver(model, save_dir, metric="accuracy", load_best_final=True),
        Traceability(f"{save_dir}/report", card=card),
        TestReport(cases, f"{save_dir}/test", "Held-out patients", data_id="file", cluster="patient"),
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
    folder: str | None = None,
    csv: str | None = None,
    epochs: int = 8,
    batch_size: int = 16,
    min_accuracy: float = 0.7,
    max_train_steps_per_epoch: int | None = None,
    max_eval_steps_per_epoch: int | None = None,
    save_dir: str = "runs/own_data",
    seed: int = 0,
) -> None:
    """Train, test and export. A model that fails the test is not exported."""
    estimator = get_estimator(**locals())
    estimator.fit()
    estimator.test(strict=True)
    bundle = estimator.export(f"{save_dir}/model.fe")
    print(f"Exported. To use it: fe predict {bundle} FOLDER --out predictions.csv")


if __name__ == "__main__":
    sys.exit(fe.cli.main(["run", __file__, *sys.argv[1:]]))
