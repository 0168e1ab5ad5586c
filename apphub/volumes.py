"""From NIfTI, NRRD or DICOM scans to a 3D UNet, its Dice and Hausdorff distance for each case, and a signed report.

    python volumes.py --csv cases.csv --classes liver,tumour --fold 0 --key release.key

The CSV file has a row for each scan, with the columns `image` (a file, or the folder of a DICOM series), `mask` and
`patient`. Each fold tests on other patients, and all scans of a patient stay on one side.

Without --csv, it writes 30 copies of one real MRI of a head, which comes with nibabel, and uses those. Their lesions,
masks, voxel sizes and patient ids are made up, so the scores say nothing about real patients.
"""

import sys
from pathlib import Path

import nibabel
import numpy as np
import pandas as pd

import fe
from fe.dataset import CSVDataset
from fe.op.numpyop.univariate import ChannelTranspose
from fe.op.numpyop.volume import (
    Orientation,
    RandomCropByLabel,
    RandomFlip3D,
    ReadVolume,
    RestoreLabels,
    Spacing,
    Window,
)
from fe.op.tensorop import Average
from fe.op.tensorop.loss import CrossEntropy, DiceLoss
from fe.op.tensorop.model import ModelOp, UpdateOp
from fe.schedule import cosine_decay
from fe.slicer import SlidingSlicer
from fe.trace.adapt import LRScheduler
from fe.trace.io import BestModelSaver, CSVLogger, ModelCard, TestCase, TestReport, Traceability
from fe.trace.metric import Dice, HausdorffDistance

FOLDS = 5
SAMPLE_CARD = ModelCard(
    intended_use="An example of the way from volumes to a signed report.",
    limitations="Every scan is a copy of one MRI. The lesions, voxel sizes and patient ids are made up.",
    label_provenance="The script drew the lesions and their masks.",
)


def write_sample(folder: Path, patients: int = 15) -> Path:
    """Write two scans for each made-up patient, each with a bright and a dark ball in it, and `cases.csv`."""
    print(f"Writing copies of one MRI to {folder}. Their lesions, masks, voxel sizes and patient ids are made up.")
    folder.mkdir(parents=True, exist_ok=True)
    head = nibabel.load(Path(nibabel.__file__).parent / "tests/data/anatomical.nii").get_fdata()
    rng, rows = np.random.default_rng(0), []
    for number in range(2 * patients):
        image, mask = (head - head.mean()) / head.std() * 15 + 40, np.zeros(head.shape, np.uint8)
        spacing = rng.uniform([1.7, 1.7, 2], [2.3, 2.3, 3])
        for label, change in ((1, 120), (2, -120)):
            offsets = (np.indices(head.shape).T - rng.uniform(5, np.subtract(head.shape, 5))) * spacing
            ball = rng.uniform(9, 14) > np.linalg.norm(offsets, axis=-1).T
            ball &= mask == 0
            image[ball], mask[ball] = image[ball] + change, label
        rows.append({"image": f"scan{number}.nii.gz", "mask": f"mask{number}.nii.gz", "patient": f"P{number // 2}"})
        affine = np.diag([*spacing * rng.choice([-1, 1], 3), 1])
        nibabel.Nifti1Image(image.astype(np.int16), affine).to_filename(folder / rows[-1]["image"])
        nibabel.Nifti1Image(mask, affine).to_filename(folder / rows[-1]["mask"])
    pd.DataFrame(rows).to_csv(folder / "cases.csv", index=False)
    return folder / "cases.csv"


def get_estimator(
    backend: str = "torch",
    csv: str | None = None,
    classes: str = "bright,dark",
    fold: int = 0,
    spacing: float = 2.5,
    window: tuple[float, float] = (40, 400),
    patch: int = 16,
    width: int = 8,
    levels: int = 2,
    steps: int = 400,
    eval_every: int = 100,
    min_dice: float = 0.7,
    max_hd95: float = 10,
    save_dir: str = "runs/volumes",
    seed: int = 0,
) -> fe.Estimator:
    fe.enable_deterministic(seed)
    packages = {"torch": "pytorch", "tf": "tensorflow"}
    if backend not in packages or fold not in range(FOLDS):
        raise ValueError(f"backend is 'torch' or 'tf', and fold is 0 to {FOLDS - 1}, but got {backend!r} and {fold}.")
    out, names = f"{save_dir}/fold{fold}", dict(enumerate(["background", *classes.split(",")]))

    cases = CSVDataset(csv or write_sample(Path(save_dir, "scans")))
    train_data, test_data = cases.folds(FOLDS, group="patient", seed=seed)[fold]
    eval_data = train_data.split(0.15, group="patient", seed=seed)
    ops = [
        ReadVolume(image_in="image", mask_in="mask", image_out="x", parent_path=cases.parent_path),
        Window("x", "x", level=window[0], width=window[1]),
        Orientation("RAS", image_in="x", mask_in="mask", mask_out="y"),  # "mask" stays as in its file, for the scores.
        Spacing(spacing, image_in="x", mask_in="y"),
        RandomCropByLabel(patch, foreground=0.7, image_in="x", mask_in="y", mode="train"),
        RandomFlip3D(image_in="x", mask_in="y", mode="train"),
    ]
    if backend == "torch":
        ops.append(ChannelTranspose("x", "x", axes=(3, 0, 1, 2)))
    pipeline = fe.Pipeline(train_data, eval_data, test_data, batch_size={"train": 2, "eval": 1, "test": 1}, ops=ops)

    unet = getattr(fe.architecture, packages[backend]).UNet3D
    model = fe.build(lambda: unet(1, len(names), width=width, levels=levels), "adam", model_name="unet")
    size = np.array([-1, -1, patch, patch, patch] if backend == "torch" else [-1, patch, patch, patch, -1])
    network = fe.Network(
        [
            ModelOp(model, "x", "logits"),
            DiceLoss(("logits", "y"), "dice_loss", from_logits=True, mode="train"),
            CrossEntropy(("logits", "y"), "ce", from_logits=True, mode="train"),
            Average(("dice_loss", "ce"), "loss", mode="train"),
            UpdateOp(model, "loss"),
        ],
        slicers=SlidingSlicer(size, size * 3 // 4, slice="x", unslice="logits", unslice_mode="gaussian", mode="!train"),
        pops=RestoreLabels("logits", "labels", image="x"),
    )

    by_class = {"n_classes": len(names), "channel_mapping": names, "exclude_channels": "background"}
    requirements = [
        TestCase(f"The mean Dice is at least {min_dice}", lambda Dice: Dice >= min_dice),
        TestCase(
            f"No more than a fifth of the scans have an HD95 above {max_hd95} mm",
            lambda HD95: ~(max_hd95 < HD95),
            aggregate=False,
            fail_threshold=0.2,
        ),
    ]
    traces = [
        Dice("mask", "labels", **by_class),
        HausdorffDistance("mask", "labels", **by_class),
        LRScheduler(model, lambda step: cosine_decay(step, cycle_length=steps, init_lr=0.01)),
        CSVLogger(f"{out}/scores.csv", instance_id_key="image", mode="test"),
        BestModelSaver(model, out, metric="Dice", load_best_final=True),
        TestReport(requirements, out, "Held-out patients", data_id="image", cluster="patient"),
        Traceability(out, card=None if csv else SAMPLE_CARD, group="patient"),
    ]
    return fe.Estimator(pipeline, network, steps=steps, eval_every=eval_every, traces=traces)


def fastestimator_run(
    backend: str = "torch",
    csv: str | None = None,
    classes: str = "bright,dark",
    fold: int = 0,
    spacing: float = 2.5,
    window: tuple[float, float] = (40, 400),
    patch: int = 16,
    width: int = 8,
    levels: int = 2,
    steps: int = 400,
    eval_every: int = 100,
    min_dice: float = 0.7,
    max_hd95: float = 10,
    save_dir: str = "runs/volumes",
    seed: int = 0,
    key: str | None = None,
) -> None:
    """Train, test, export and sign. A model that fails the test is neither exported nor signed."""
    estimator = get_estimator(**{name: value for name, value in locals().items() if name != "key"})
    out = f"{save_dir}/fold{fold}"
    estimator.fit()
    estimator.test(strict=True)
    bundle = estimator.export(f"{out}/model.fe", keys="labels")
    print(f"Exported. To use it: fe predict {bundle} FOLDER --out masks")
    if key is None:
        print(f"Not signed, as there is no --key. To sign: fe sign {out} --key KEY")
    elif status := fe.cli.main(["sign", out, "--key", key]):
        sys.exit(status)


if __name__ == "__main__":
    sys.exit(fe.cli.main(["run", __file__, *sys.argv[1:]]))
