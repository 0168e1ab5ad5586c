"""Predictions on volumes are written where their sources lie. The model thresholds, so the right mask is known."""

import functools
import shutil

import keras
import numpy as np
import pandas as pd
import pytest
import SimpleITK as sitk
import torch
from scans import CT_SERIES, OBLIQUE, by_itk, head, save

import fe
from fe.dataset import NumpyDataset
from fe.op.numpyop import LambdaOp
from fe.op.numpyop.univariate import ChannelTranspose
from fe.op.numpyop.volume import Orientation, RandomFlip3D, ReadVolume, RestoreLabels, Spacing, Window
from fe.op.tensorop.model import ModelOp
from fe.slicer import SlidingSlicer

SOURCES = {"a.nii.gz": "a_{}.nii.gz", "site/b.nrrd": "site/b_{}.nrrd", "site/ct": "site/ct_{}.nii.gz"}


@pytest.fixture(scope="module")
def scans(tmp_path_factory):
    folder, values = tmp_path_factory.mktemp("scans"), head()[0][5:25, 5:21, 5:15] / 50 - 200
    save(folder / "a.nii.gz", values)
    shutil.copytree(CT_SERIES, folder / "site/ct")
    sitk.WriteImage(sitk.ReadImage(folder / "a.nii.gz")[::-1, 2:, :], folder / "site/b.nrrd")
    return folder


def thresholding(framework, scans, *moves, pops=()):
    """An Estimator whose class 1 is what lies above -30.25."""
    if framework == "torch":
        model = fe.build(lambda: torch.nn.Conv3d(1, 2, 1), None)
        model.load_state_dict({"weight": torch.tensor([0.0, 1]).view(2, 1, 1, 1, 1), "bias": torch.tensor([0.5, 0])})
    else:
        model = fe.build(lambda: keras.Sequential([keras.Input((None, None, None, 1)), keras.layers.Dense(2)]), None)
        model.set_weights([np.float32([[0, 1]]), np.float32([0.5, 0])])
    ops = [
        ReadVolume(image_in="image", mask_in="mask", image_out="x"),
        Window("x", "x", level=-30.25, width=4000),
        Orientation("SLA", image_in="x", mask_in="mask"),
        *moves,
        RandomFlip3D(image_in="x", mask_in="mask", mode="train"),
        *[ChannelTranspose("x", "x", axes=(3, 0, 1, 2))] * (framework == "torch"),
    ]
    window, axis = ((-1, -1, 16, 16, 16), 1) if framework == "torch" else ((-1, 16, 16, 16, -1), -1)
    network = fe.Network(
        ModelOp(model, "x", "scores"),
        [
            RestoreLabels("scores", "labels", image="x"),
            LambdaOp(functools.partial(np.argmax, axis=axis), "scores", "coarse"),
            *pops,
        ],
        SlidingSlicer(window, slice="x", unslice="scores", unslice_mode="gaussian"),
    )
    data = NumpyDataset({"image": [str(scans / "a.nii.gz")], "mask": ["never read"]})
    return fe.Estimator(fe.Pipeline(test_data=data, batch_size=4, ops=ops, num_process=0), network, 1)


def assert_thresholded(out, scans, key):
    for source, name in SOURCES.items():
        (values, matrix), (mask, found) = by_itk(scans / source), by_itk(out / name.format(key))
        assert mask.dtype == np.uint8 and 0 < mask.mean() < 1
        np.testing.assert_array_equal(mask, values > -30.25)
        np.testing.assert_allclose(found, matrix, atol=1e-3)


def test_a_folder_of_files_and_series_is_predicted_and_written_back(framework, scans, tmp_path):
    estimator = thresholding(framework, scans, pops=[LambdaOp(np.copy, "labels", "clean")])
    found = estimator.predict(scans, ("labels", "coarse", "clean", "scores"), batch_size=2)
    assert list(found) == ["file", "labels", "coarse", "clean", "scores"] and list(found["file"]) == list(SOURCES)
    assert len(found.to_volumes(tmp_path)) == 12
    for key in ("labels", "coarse", "clean"):
        assert_thresholded(tmp_path, scans, key)
    scores = sitk.VectorIndexSelectionCast(sitk.ReadImage(tmp_path / "site/b_scores.nrrd"), 1)
    np.testing.assert_allclose((by_itk(scores)[0] - 0.5) * 4000 - 30.25, by_itk(scans / "site/b.nrrd")[0], atol=0.01)
    with pytest.raises(FileExistsError, match="a_labels.nii.gz"):
        found.to_volumes(tmp_path)
    with pytest.raises(fe.DataError, match="'file' .* cannot be written as a volume"):
        found.to_volumes(tmp_path / "other", "file")


def test_fe_predict_undoes_the_resampling_of_a_bundle(scans, tmp_path, capsys):
    estimator = thresholding("torch", scans, Spacing((0.65, 0.9, 0.65), image_in="x", mask_in="mask"))
    bundle = str(estimator.export(tmp_path / "model.fe", keys="labels"))
    assert fe.load(bundle)._test["volumes"]["image"]["shape"] == [12, 12, 10, 1]
    pd.DataFrame({"image": list(SOURCES)}).to_csv(table := scans / "cases.csv")
    try:
        assert fe.cli.main(["predict", bundle, str(table), "--out", str(tmp_path / "out"), "--keys", "labels"]) == 0
    finally:
        table.unlink()
    assert "Wrote 3 volumes" in capsys.readouterr().out
    for source, name in SOURCES.items():
        (values, matrix), (mask, found) = by_itk(scans / source), by_itk(tmp_path / "out" / name.format("labels"))
        assert (mask == (values > -30.25)).mean() > 0.85
        np.testing.assert_allclose(found, matrix, atol=1e-3)
    assert (
        fe.cli.main(["predict", bundle, str(scans / "site/ct"), "--out", str(tmp_path / "one"), "--keys", "labels"])
        == 0
    )
    assert [path.name for path in (tmp_path / "one").iterdir()] == ["ct_labels.nii.gz"]


def test_a_result_whose_geometry_was_lost_is_not_written(scans, tmp_path):
    moves = [LambdaOp(np.copy, "x", "kept"), Orientation("RAS", image_in="x"), LambdaOp(np.add, ("kept", "x"), "x")]
    found = thresholding("torch", scans, *moves).predict(
        save(tmp_path / "a.nii", np.ones((4, 4, 4)), OBLIQUE), "coarse"
    )
    with pytest.raises(fe.DataError, match="cannot be written as a volume"):
        found.to_volumes(tmp_path)
