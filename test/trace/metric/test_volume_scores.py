"""Dice, the Hausdorff distance, DiceLoss and Gaussian blending on volumes, against MONAI."""

import numpy as np
import pytest
import torch
from monai.inferers import sliding_window_inference
from monai.losses import DiceLoss as MonaiDiceLoss
from monai.metrics import compute_dice, compute_hausdorff_distance
from scans import OBLIQUE, save
from scipy.ndimage import gaussian_filter

import fe
from fe._core.data import Data
from fe.backend._dispatch import get_framework
from fe.op.numpyop import LambdaOp
from fe.op.numpyop.volume import Orientation, ReadVolume, RestoreLabels
from fe.op.numpyop.volume._grid import Grid, geometry_of
from fe.op.tensorop.loss import DiceLoss
from fe.op.tensorop.model import ModelOp
from fe.slicer import SlidingSlicer, forward_slicers, reverse_slicers
from fe.trace.metric import Dice, HausdorffDistance
from fe.util import to_number

SHAPE, NAMES = (14, 11, 9), {0: "background", 1: "liver", 2: "tumour"}
BY_CLASS = {"channel_mapping": NAMES, "exclude_channels": "background"}
GRIDS = [Grid(OBLIQUE, SHAPE), Grid(np.diag([0.5, 3, 1, 1]), SHAPE)]


def blobs():
    return gaussian_filter(np.random.randn(2, 3, *SHAPE), (0, 0, 2, 2, 2)).argmax(1)


def one_hot(labels):
    return torch.nn.functional.one_hot(torch.tensor(labels), 3).movedim(-1, 1).float()


def native(framework, channels_first):
    values = to_number(channels_first)
    return get_framework(framework).to_tensor(np.moveaxis(values, 1, -1) if framework == "tf" else values)


def scored(metric, true, pred):
    geometry = np.array([geometry_of(grid, grid) for grid in GRIDS])
    batch, end = Data({"y": true, "y_pred": pred, "y_geometry": geometry}), Data()
    metric.on_batch_end(batch)
    metric.on_epoch_end(end)
    return batch.read_per_instance_logs(), end


@pytest.mark.parametrize("percentile", [95, 100, None])
@pytest.mark.parametrize("as_indices", [True, False])
def test_scores_for_each_class_and_case_are_monais(percentile, as_indices):
    true, pred = blobs(), blobs()
    options = {**BY_CLASS, "n_classes": 3 if as_indices else None}
    if percentile:
        metric, spacing = HausdorffDistance("y", "y_pred", percentile, **options), [grid.spacing for grid in GRIDS]
        expected = compute_hausdorff_distance(one_hot(pred), one_hot(true), percentile=percentile, spacing=spacing)
    else:
        metric, expected = Dice("y", "y_pred", **options), compute_dice(one_hot(pred), one_hot(true), False)
    expected = expected.numpy()
    cases, means = scored(metric, true, pred if as_indices else one_hot(pred))
    key = f"HD{percentile}" if percentile else "Dice"
    np.testing.assert_allclose(np.stack([cases[f"{key}_liver"], cases[f"{key}_tumour"]], 1), expected, rtol=1e-5)
    np.testing.assert_allclose(cases[key], expected.mean(1), rtol=1e-5)
    assert [means[key], means[f"{key}_tumour"]] == pytest.approx([expected.mean(), expected[:, 1].mean()], rel=1e-5)
    assert metric.__fe_spec__().higher_is_better(f"{key}_liver") == (percentile is None)


def test_a_missed_class_counts_as_the_diagonal_and_an_absent_one_not_at_all():
    true, pred = np.zeros((2, 2, *SHAPE), int)
    true[:, 1, 1, 1], pred[0, 1, 1, 4] = 1, 1
    cases, means = scored(HausdorffDistance("y", "y_pred", n_classes=3, **BY_CLASS), true, pred)
    assert cases["HD95_liver"] == pytest.approx([3 * 2.6, np.linalg.norm([7, 33, 9])])
    assert np.isnan(cases["HD95_tumour"]).all() and means["HD95"] == means["HD95_liver"]


def test_masks_of_one_shape_on_different_grids_are_refused():
    true, geometry = blobs(), np.array([geometry_of(grid, grid) for grid in GRIDS])
    batch = Data({"y": true, "y_pred": true, "y_geometry": geometry, "y_pred_geometry": geometry[::-1]})
    with pytest.raises(fe.DataError, match="different grids"):
        Dice("y", "y_pred", n_classes=3).on_batch_end(batch)


@pytest.mark.parametrize("metric", [Dice, HausdorffDistance])
def test_a_run_follows_the_grids_through_the_model(tmp_path, metric):
    path = str(save(tmp_path / "mask.nii", blobs()[0].astype(np.uint8), np.diag([-1, -1, 1, 1])))
    model = fe.build(lambda: torch.nn.Conv3d(3, 3, 1, bias=False), None)
    torch.nn.init.dirac_(model.weight)

    def score(true_key, pred_key, **options):
        ops = [
            ReadVolume(image_in="image", mask_in="mask", image_out="x"),
            Orientation("RAS", image_in="x", mask_in="mask", mask_out="y"),
            LambdaOp(lambda x: np.float32([x[..., 0] == label for label in range(3)]), "x", "x"),
        ]
        pipeline = fe.Pipeline(test_data={"image": [path], "mask": [path]}, batch_size=1, ops=ops, num_process=0)
        network = fe.Network([ModelOp(model, "x", "p")], pops=RestoreLabels("p", "labels", image="x"))
        estimator = fe.Estimator(pipeline, network, 1, traces=metric(true_key, pred_key, output_name="s", **options))
        return [*estimator.test(verbose=0).history["test"]["s"].values()]

    assert score("y", "p") == score("mask", "labels", n_classes=3) == [pytest.approx(float(metric is Dice))]
    for keys, options in ((("mask", "p"), {}), (("y", "labels"), {"n_classes": 3})):
        with pytest.raises(fe.DataError, match="different grids"):
            score(*keys, **options)


def test_images_take_a_spacing_and_ignored_pixels_do_not_count():
    true, pred = np.zeros((2, 1, 8, 9), int)
    true[0, 1, 1], pred[0, 4, 3], true[0, 7, 7], pred[0, 7, 7] = 1, 1, 255, 1
    metric = HausdorffDistance("y", "y_pred", spacing=(1, 2), n_classes=2, exclude_channels=0, ignore_index=255)
    assert scored(metric, true, pred)[1]["HD95"] == 5
    with pytest.raises(fe.DataError, match="'y_geometry' is of 14 x 11 x 9"):
        scored(HausdorffDistance("y", "y_pred", channel_axis=None), pred, pred)
    with pytest.raises(fe.DataError, match="the prediction holds the class 0.5"):
        scored(Dice("y", "y_pred", n_classes=2), pred, pred / 2)


def dice_loss(framework, pred, true, **options):
    true = native(framework, true) if true.ndim == 5 else get_framework(framework).to_tensor(true)
    op = DiceLoss(("y_pred", "y"), "loss", epsilon=0, **options)
    return to_number(op.forward([native(framework, pred), true], {"warmup": True}))


def test_dice_loss_from_logits_and_indices_is_monais(framework):
    logits, labels = torch.randn(2, 3, *SHAPE), blobs()

    def expected(**options):
        return pytest.approx(MonaiDiceLoss(smooth_nr=0, smooth_dr=0, **options)(logits, one_hot(labels)).item(), 1e-5)

    assert dice_loss(framework, logits, labels, from_logits=True) == expected(softmax=True)
    assert dice_loss(framework, logits.softmax(1), labels[:, None]) == expected(softmax=True)
    assert dice_loss(framework, logits, one_hot(labels), from_logits=True) == expected(sigmoid=True)
    voided = np.concatenate([labels, np.full_like(labels, 255)], 1)
    longer = torch.cat([logits, torch.randn_like(logits)], 2)
    assert dice_loss(framework, longer, voided, from_logits=True, ignore_index=255) == expected(softmax=True)
    with pytest.raises(ValueError, match="from 0 to 2"):
        dice_loss(framework, longer, voided, from_logits=True)
    with pytest.raises(ValueError, match="holds probabilities"):
        dice_loss(framework, logits.softmax(1), labels, from_logits=True)
    with pytest.raises(ValueError, match="from_logits=True"):
        dice_loss(framework, logits, labels)


@pytest.mark.parametrize("sigma", [None, 0.4])
def test_gaussian_blending_is_monais(framework, sigma):
    model, x = torch.nn.Conv3d(1, 2, 3, padding=1).requires_grad_(False), torch.randn(2, 1, *SHAPE)
    expected = sliding_window_inference(x, (8, 6, 9), 1, model, 0.5, "gaussian", sigma or 0.125)
    window, strides = np.array([-1, -1, 8, 6, 9]), np.array([-1, -1, 4, 3, 9])
    pieces = [model(piece["x"]) for piece in forward_slicers(SlidingSlicer(window, strides, slice="x"), {"x": x})]
    order = [0, 2, 3, 4, 1] if framework == "tf" else range(5)
    slicer = SlidingSlicer(window[order], strides[order], slice="x", unslice="y", unslice_mode="gaussian", sigma=sigma)
    found = reverse_slicers(slicer, [{"y": native(framework, one)} for one in pieces], {"x": native(framework, x)})
    np.testing.assert_allclose(to_number(found["y"]), to_number(native(framework, expected)), atol=1e-5)


@pytest.mark.parametrize("pad_mode", ["shift", "partial", "mirror", "drop"])
@pytest.mark.parametrize("dtype", ["float32", "uint8"])
def test_gaussian_blending_gives_back_what_was_cut(pad_mode, dtype):
    x = np.random.randint(0, 256, (2, 11, 5)).astype(dtype)
    slicer = SlidingSlicer((1, 4, 3), (1, 3, 2), pad_mode, 9, "x", unslice_mode="gaussian", squeeze_window=True)
    found = reverse_slicers(slicer, forward_slicers(slicer, {"x": x}), {"x": x})["x"]
    x[:, 10] = 9 if pad_mode == "drop" else x[:, 10]
    np.testing.assert_allclose(found, x, rtol=1e-6, strict=True)


@pytest.mark.parametrize("unslice_mode", ["avg", "sum", "gaussian"])
def test_windows_are_joined_without_leaving_their_device(unslice_mode):
    slicer, x = SlidingSlicer((-1, 4), (-1, 3), slice="x", unslice_mode=unslice_mode), torch.empty(2, 9, device="meta")
    assert reverse_slicers(slicer, forward_slicers(slicer, {"x": x}), {"x": x})[
        "x"
    ].is_meta  # It has no values to copy.
