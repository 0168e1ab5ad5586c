"""The ops that move volumes, against MONAI and SimpleITK."""

import itertools

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
import torch
from monai import transforms
from monai.data import MetaTensor
from scans import OBLIQUE, affine, by_itk, head, read, run, save
from univariate_tools import seeded

import fe
from fe.op.numpyop import volume
from fe.op.numpyop.univariate import ChannelTranspose
from fe.op.numpyop.volume import (
    Grid,
    Orientation,
    RandomCropByLabel,
    RandomFlip3D,
    RandomRotate3D,
    RandomRotate90In3D,
    RestoreLabels,
    Spacing,
    Window,
)

BOTH = {"image_in": "x", "mask_in": "y"}
RANDOM = [
    RandomCropByLabel((12, 50, 9), **BOTH),
    RandomFlip3D(**BOTH),
    RandomRotate90In3D((2, 0), **BOTH),
    RandomRotate3D(40, **BOTH),
]
FIXED = [Orientation("SLA", **BOTH), Spacing((1.7, 0.7, 3.1), **BOTH)]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("head")
    return [save(folder / name, values) for name, values in zip(("x.nii", "y.nii"), head(), strict=True)]


@pytest.fixture(scope="module")
def scan(files):
    return read(*files)


def by_monai(transform, values):
    result = transform(MetaTensor(torch.tensor(values[None].astype(np.float32)), affine=torch.tensor(OBLIQUE)))
    return result.numpy()[0], result.affine.numpy()


def at(op, sample, position):
    return dict(zip(op.outputs, op.forward([sample[key] for key in op.inputs], seeded(position)), strict=True))


def test_every_orientation_is_monais(scan):
    for sides in itertools.permutations(("LR", "PA", "IS")):
        for axes in map("".join, itertools.product(*sides)):
            found = run(scan, Orientation(axes, **BOTH))
            values, matrix = by_monai(transforms.Orientation(axes, labels=None), scan["x"][..., 0])
            np.testing.assert_array_equal(found["x"][..., 0], values)
            np.testing.assert_allclose(affine(found), matrix, atol=1e-4)
            assert Grid.of(found["y_geometry"]).orientation == axes


@pytest.mark.parametrize("millimetres", [(1.03, 1.03, 1.03), (2.93, 0.71, 4.07), (1.3, 0.9, 2.6)])
def test_spacing_is_monais(scan, millimetres):
    found = run(scan, Spacing(millimetres, **BOTH))
    values, matrix = by_monai(transforms.Spacing(millimetres), scan["x"][..., 0])
    np.testing.assert_allclose(found["x"][..., 0], values, atol=0.5)  # Of values up to 30,000.
    np.testing.assert_allclose(affine(found), matrix, atol=1e-4)
    np.testing.assert_array_equal(found["y"], by_monai(transforms.Spacing(millimetres, mode="nearest"), scan["y"])[0])


def test_spacing_straightens_a_tilted_stack_and_moves_nothing(tmp_path):
    tilted = np.array([[1, 0, 0, 3], [0, 1, -0.8, 4], [0, 0, 2, 5], [0, 0, 0, 1.0]])
    places = nibabel.affines.apply_affine(tilted, np.indices((6, 20, 7)).T).T
    found = run(read(save(tmp_path / "a.nii", np.moveaxis(places, 0, -1), tilted)), Spacing(1, image_in="x"))
    np.testing.assert_allclose(affine(found)[:3, :3], np.eye(3), atol=1e-6)
    np.testing.assert_allclose(found["x"][2, 11, 5], affine(found)[:3] @ [2, 11, 5, 1], atol=1e-4)


@pytest.mark.parametrize("op", RANDOM + FIXED, ids=lambda op: type(op).__name__)
def test_each_voxel_stays_where_it_was_in_the_patient_and_masks_keep_their_labels(op, scan, files, tmp_path):
    results = [at(op, scan, position) for position in range(5)]
    for found in results:
        target = sitk.ReadImage(save(tmp_path / "target.nii", found["y"], affine(found)))
        image, mask = (
            by_itk(sitk.Resample(sitk.ReadImage(path), target, interpolator=how, useNearestNeighborExtrapolator=edge))[
                0
            ]
            for path, how in zip(files, (sitk.sitkLinear, sitk.sitkNearestNeighbor), strict=True)
            for edge in [op in FIXED]
        )
        assert (abs(found["x"][..., 0] - image) > 1).mean() < 1e-3
        assert (found["y"] != mask).mean() < 1e-3
        assert set(np.unique(found["y"])) == {0, 7, 200} and found["y"].dtype == np.int32
        np.testing.assert_array_equal(found["x_geometry"], found["y_geometry"])
        np.testing.assert_array_equal(found["x_geometry"][1], scan["x_geometry"][0])
        assert not np.shares_memory(found["x"], scan["x"])
    varies = len({found["x"].tobytes() for found in results}) > 1
    assert varies == (op.__fe_spec__().draws == "always") == (op in RANDOM)
    np.testing.assert_array_equal(at(op, scan, 0)["x"], results[0]["x"])


def test_every_op_is_tried():
    tried = {type(op).__name__ for op in RANDOM + FIXED}
    assert set(volume.__all__) == {*tried, "Grid", "ReadVolume", "RestoreLabels", "Window"}


def test_flips_and_rotations_do_what_they_are_told(scan):
    np.testing.assert_array_equal(run(scan, RandomFlip3D((0, 2), 1, **BOTH))["y"], scan["y"][::-1, :, ::-1])
    turns = {at(RANDOM[2], scan, position)["y"].tobytes() for position in range(24)}
    assert turns == {np.rot90(scan["y"], turn, (0, 2)).tobytes() for turn in range(4)}
    before = Grid.of(scan["x_geometry"])
    after = Grid.of(run(scan, RandomRotate3D((0, 0, 30), **BOTH))["x_geometry"])
    np.testing.assert_allclose(after.spacing, before.spacing, rtol=1e-5)
    cosines = (after.affine * before.affine)[:3, :3].sum(0) / before.spacing**2
    assert np.cos(np.radians(30)) <= cosines[0] < 1 - 1e-5 and cosines[2] == pytest.approx(1)


def test_a_crop_finds_a_single_voxel_as_often_as_a_large_class():
    mask = np.zeros((40, 12, 12), np.uint8)
    mask[:5], mask[39, 0, 11] = 1, 2

    def share(label, **options):
        op = RandomCropByLabel(4, mask_in="y", geometry=False, **options)
        return np.mean([label in at(op, {"y": mask}, position)["y"] for position in range(200)])

    assert share(2, foreground=1) == pytest.approx(0.5, abs=0.1)
    assert share(2, foreground=0.8, labels=2) == pytest.approx(0.8, abs=0.1)
    assert share(2, foreground=0) < 0.02
    assert share(1, foreground=1, labels=9) == pytest.approx(5 / 37, abs=0.08)


def test_window_is_monais(scan):
    expected = transforms.ScaleIntensityRange(6000, 10000, 0, 1, clip=True)(scan["x"])
    np.testing.assert_allclose(run(scan, Window("x", "x", level=8000, width=4000))["x"], expected, atol=1e-6)
    assert run({"x": np.uint8([0, 255])}, Window("x", "x", level=300, width=400))["x"] == pytest.approx([0, 0.3875])


@pytest.mark.parametrize("axis", [0, -1])
def test_restored_labels_are_those_of_simpleitks_resampling(scan, files, tmp_path, axis):
    moved = run(scan, *FIXED, RandomFlip3D(prob=1, **BOTH), RandomCropByLabel(24, **BOTH))
    scores = np.random.rand(3, 24, 24, 24).astype(np.float32)
    found = run({**moved, "s": np.moveaxis(scores, 0, axis)}, RestoreLabels("s", "labels", image="x"))
    back = [
        by_itk(sitk.Resample(sitk.ReadImage(save(tmp_path / "s.nii", one, affine(moved))), sitk.ReadImage(files[0])))[0]
        for one in scores
    ]
    assert (found["labels"] != np.argmax(back, 0)).mean() < 1e-3 < (found["labels"] == 2).mean()
    np.testing.assert_array_equal(found["labels_geometry"], scan["y_geometry"])


@pytest.mark.parametrize(
    ("ops", "message"),
    [
        ([RandomFlip3D(prob=1, image_in="x"), Spacing(2, **BOTH)], "do not lie on one grid"),
        ([ChannelTranspose("x", "x", axes=(3, 0, 1, 2)), Spacing(2, **BOTH)], "Put Spacing before"),
        ([Spacing(2, image_in="y")], "pass a mask as mask_in"),
        ([Spacing(2, mask_in="x")], "whole numbers"),
        ([Spacing(0.001, **BOTH)], "Check the units"),
        ([RestoreLabels("x", "labels", image="x")], "Apply Sigmoid"),
        ([Spacing(2, image_in="x"), RestoreLabels("x", "labels", image="y")], "scores for each voxel"),
    ],
)
def test_what_would_put_voxels_in_the_wrong_place_is_refused(scan, ops, message):
    with pytest.raises(fe.DataError, match=message):
        run(scan, *ops)
