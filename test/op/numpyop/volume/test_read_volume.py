"""ReadVolume on real files, against SimpleITK, which shares no code with it."""

import gzip
import logging
import shutil
import traceback

import fsspec
import nibabel
import nrrd
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from scans import CT_SERIES, DICOM, NIBABEL, NIFTI, OBLIQUE, affine, by_itk, head, read, run, save

import fe
from fe.dataset import NumpyDataset
from fe.op.numpyop import Cache
from fe.op.numpyop.volume import Grid, ReadVolume

MR_FORMS = ("", "_RLE", "_bigendian", "_implicit", "_jp2klossless", "_padded")


def assert_as_itk(path, thickness=1, unit=1):
    sample, (values, matrix) = read(path), by_itk(path)
    assert sample["x"].dtype == np.float32
    np.testing.assert_allclose(sample["x"], values[..., None] * unit, rtol=1e-6)
    np.testing.assert_allclose(affine(sample), matrix * [1, 1, thickness, 1], atol=1e-3)


@pytest.fixture
def series(tmp_path):
    """A copy of a real CT series, and its files from the feet up."""
    folder = shutil.copytree(CT_SERIES, tmp_path / "series")
    return folder, sorted(folder.iterdir(), key=lambda path: pydicom.dcmread(path).ImagePositionPatient[2])


def edit(path, **tags):
    dataset = pydicom.dcmread(path)
    dataset.update(tags)
    dataset.save_as(path)


@pytest.mark.parametrize(
    "path",
    [
        *(NIFTI / name for name in ("anatomical.nii", "reoriented_anat_moved.nii", "standard.nii.gz")),
        DICOM / "CT_small.dcm",
        CT_SERIES,
    ],
    ids=lambda path: path.name,
)
def test_real_files_are_read_as_simpleitk_reads_them(path):
    assert_as_itk(path)


@pytest.mark.parametrize("form", MR_FORMS)
def test_a_slice_is_the_same_in_each_transfer_syntax(form):
    assert_as_itk(DICOM / f"MR_small{form}.dcm", thickness=0.8)  # SimpleITK passes over SliceThickness.


def test_the_frames_of_a_dose_are_stacked_and_in_gray():
    assert_as_itk(DICOM / "rtdose.dcm", unit=1e-6)  # And over DoseGridScaling.


@pytest.mark.parametrize("name", ["functional.nii", "example4d.nii.gz", "example_nifti2.nii.gz"])
def test_a_fourth_axis_is_the_channels_and_values_are_rescaled(name):
    image, sample = nibabel.load(NIFTI / name), read(NIFTI / name)
    np.testing.assert_allclose(sample["x"], image.get_fdata(), rtol=1e-6)
    np.testing.assert_allclose(affine(sample), image.affine)


def test_the_frames_of_an_enhanced_file_lie_where_simpleitk_puts_them(tmp_path):
    with gzip.open(NIBABEL / "nicom/tests/data/philips_mprage.dcm.gz") as file:
        dataset = pydicom.dcmread(file)
    stored = np.random.randint(0, 4000, (5, 3, 4), np.uint16)  # The shipped file's pixels are blank.
    dataset.update({"NumberOfFrames": 5, "Rows": 3, "Columns": 4, "PixelData": stored.tobytes()})
    del dataset.PerFrameFunctionalGroupsSequence[5:]
    dataset.save_as(tmp_path / "frames.dcm")
    assert_as_itk(tmp_path / "frames.dcm")


@pytest.mark.parametrize("name", ["a.nrrd", "a.nhdr", "a.nii", "a.nii.gz"])
def test_an_oblique_volume_that_simpleitk_wrote(tmp_path, name):
    sitk.WriteImage(sitk.ReadImage(save(tmp_path / "source.nii", head()[0])), tmp_path / name, useCompression=True)
    assert_as_itk(tmp_path / name)


def test_units_and_spaces_become_millimetres_and_ras(tmp_path):
    values = head()[0]
    image = nibabel.Nifti1Image(values, np.diag([1e-3, 1e-3, 1e-3, 1]) @ OBLIQUE)
    image.header.set_xyzt_units("meter")
    image.to_filename(tmp_path / "a.nii")
    header = {"space directions": OBLIQUE[:3, :3].T / 10, "space origin": OBLIQUE[:3, 3] / 10}
    nrrd.write(str(tmp_path / "a.nrrd"), values, {**header, "space": "RAS", "space units": ["cm"] * 3})
    for name in ("a.nii", "a.nrrd"):
        np.testing.assert_allclose(affine(read(tmp_path / name)), OBLIQUE, atol=1e-4)


def test_slices_go_by_their_place_and_each_has_its_own_scale(series):
    folder, files = series
    expected = by_itk(folder)[0].astype(np.float32)
    for name, path in zip((3, 1, 10, 2, 0), files, strict=True):
        edit(path, InstanceNumber=name, PixelSpacing=[0.5, 0.8])
        path.rename(folder / f"{name}.dcm")
    edit(folder / "10.dcm", RescaleSlope=0.5, RescaleIntercept=0)
    expected[:, :, 2] = (expected[:, :, 2] + 1024) / 2
    (folder / "README.txt").write_text("notes")
    shutil.copy(DICOM / "rtplan.dcm", folder)
    shutil.copy(DICOM / "dicomdirtests/DICOMDIR", folder)
    sample = read(folder)
    np.testing.assert_array_equal(sample["x"][..., 0], expected)
    np.testing.assert_allclose(Grid.of(sample["x_geometry"]).spacing, [0.8, 0.5, 2.5])


def test_a_tilted_gantry_keeps_each_slice_at_its_position(series):
    folder, files = series
    for number, path in enumerate(files):
        edit(path, ImagePositionPatient=[5, 0.75 * number, 2.5 * number])
    np.testing.assert_allclose(affine(read(folder)) @ [0, 0, 4, 1], [-5, -3, 10, 1])


def test_an_x_ray_needs_assume_and_is_bright_where_dense():
    (path,) = (DICOM / "dicomdirtests/77654033/CR1").iterdir()
    with pytest.raises(fe.DataError, match="assume='LPS'"):
        read(path)
    assert pydicom.dcmread(path).PhotometricInterpretation == "MONOCHROME1"
    np.testing.assert_allclose(read(path, assume="LPS")["x"][..., 0], by_itk(path)[0], rtol=1e-6)


def overrun(path):
    """Make the transfer syntax swallow the tags that follow it, which pydicom then quotes."""
    content = path.read_bytes()
    at = content.index(b"\x02\x00\x10\x00UI") + 6
    path.write_bytes(content[:at] + (content.index(b"Secret7") + 8 - at).to_bytes(2, "little") + content[at + 2 :])


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda files: files[2].unlink(), "gap or uneven slices: {1} and {3} lie 5 mm apart, and others 2.5 mm"),
        (lambda files: edit(files[3], ImageOrientationPatient=[0, 1, 0, 0, 0, -1]), "{3} .*different orientations"),
        (lambda files: edit(files[3], SeriesInstanceUID="1.2.3"), "{3} .*different series"),
        (lambda files: edit(files[3], PixelSpacing=[2, 2]), "{3} .*size of their pixels"),
        (lambda files: edit(files[3], ImagePositionPatient=None), "{3} does not say where"),
        (lambda files: shutil.copy(files[1], files[1].with_name("copy")), "{1} and copy lie at one place"),
        (lambda files: files[0].write_bytes(b""), "{0} (has no pixels|is damaged)"),
        (lambda files: files[4].write_bytes(files[4].read_bytes()[:900]), "{4} (has no pixels|is damaged)"),
        (lambda files: files[4].write_bytes(files[4].read_bytes()[:-20]), "{4} is damaged"),
        (lambda files: overrun(files[1]), "{1} (has no pixels|is damaged)"),
    ],
)
def test_a_broken_series_is_refused_by_name_and_no_tag_is_shown(series, spoil, message, caplog, capfd, recwarn):
    folder, files = series
    for path in files:
        edit(path, PatientName="Secret^Sam", PatientID="Secret7")
    spoil(files)
    caplog.clear()
    with pytest.raises(fe.DataError, match=message.format(*(path.name for path in files))) as caught:
        read(folder)
    assert str(folder) in str(caught.value) and caught.value.__context__ is None
    logged = [record.getMessage() for record in caplog.records if record.levelno > logging.DEBUG]
    shown = [
        *traceback.format_exception(caught.value),
        *logged,
        *capfd.readouterr(),
        *(str(one.message) for one in recwarn),
    ]
    assert not [text for text in shown if "Secret" in text or "1.3.6.1.4.1.5962" in text]


@pytest.mark.parametrize(
    ("path", "message"),
    [
        (DICOM / "dicomdirtests/77654033/CT2", "gap"),
        (DICOM / "dicomdirtests/98892001/CT2N", "different orientations"),
        (DICOM / "dicomdirtests/98892003/MR2", "different series"),
        (DICOM / "dicomdirtests/98892003", "no DICOM files"),
        (DICOM / "MR_truncated.dcm", "cut short"),
        (DICOM / "SC_rgb_rle.dcm", "color"),
        (DICOM / "liver_1frame.dcm", "segmentation"),
        (DICOM / "rtplan.dcm", "no pixels"),
        (NIFTI / "0.dcm", "mosaic"),
        (NIFTI / "row_major.dconn.nii", "only one axis"),
        (NIFTI / "small.mnc", "no NIfTI, NRRD or DICOM"),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_real_files_that_are_no_one_volume_are_refused(path, message):
    with pytest.raises(fe.DataError, match=f"{path.name}.*{message}"):
        read(path)


@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz", "a.nrrd"])
def test_a_file_that_is_cut_short_is_refused(tmp_path, name):
    sitk.WriteImage(sitk.ReadImage(NIFTI / "anatomical.nii"), path := tmp_path / name)
    path.write_bytes(path.read_bytes()[:-4])
    with pytest.raises(fe.DataError, match=f"{name}.*cut short"):
        read(path)


def test_left_and_right_are_never_guessed(tmp_path):
    save(tmp_path / "none.nii", head()[0], None)
    with pytest.raises(fe.DataError, match="does not say how it lies"):
        read(tmp_path / "none.nii")
    assert Grid.of(read(tmp_path / "none.nii", assume="PIL")["x_geometry"]).orientation == "PIL"
    image = nibabel.Nifti1Image(head()[0], np.eye(4))
    image.set_qform(np.diag([-1, 1, 1, 1]), 1, update_affine=False)
    image.to_filename(tmp_path / "both.nii")
    with pytest.raises(fe.DataError, match="mirror images"):
        read(tmp_path / "both.nii")


def test_a_mask_and_a_second_channel_get_the_order_of_the_images_axes(tmp_path):
    values, matrix = by_itk(CT_SERIES)
    turned = nibabel.Nifti1Image((values + 2000).astype(np.float32), matrix).as_reoriented([[2, -1], [0, 1], [1, -1]])
    turned.to_filename(path := tmp_path / "turned.nii")
    op = ReadVolume(image_in=["a", "b"], image_out="x", mask_in="y")
    sample = run({"a": CT_SERIES, "b": path, "y": path}, op)
    assert sample["y"].dtype == np.int32
    np.testing.assert_array_equal(sample["y"], values + 2000)
    np.testing.assert_array_equal(sample["x"], np.stack([values, values + 2000], -1))


def test_a_mask_elsewhere_or_without_classes_is_refused(tmp_path):
    values, mask = head()
    image, shifted = save(tmp_path / "image.nii", values), OBLIQUE @ nibabel.affines.from_matvec(np.eye(3), [0, 1, 0])
    with pytest.raises(fe.DataError, match="does not lie on the voxels .* 0.9 mm apart"):
        read(image, save(tmp_path / "shifted.nii", mask, shifted))
    with pytest.raises(fe.DataError, match="no whole numbers"):
        read(image, save(tmp_path / "soft.nii", mask / 2))
    with pytest.raises(FileNotFoundError, match="absent.nii"):
        read(image, "absent.nii")


def test_files_and_series_are_read_from_a_store():
    store = fsspec.filesystem("memory")
    store.put(str(CT_SERIES), "/scans/ct", recursive=True)
    store.put(str(NIFTI / "standard.nii.gz"), "/scans/a.nii.gz")
    try:
        for name, path in (("ct", CT_SERIES), ("a.nii.gz", NIFTI / "standard.nii.gz")):
            np.testing.assert_array_equal(read(name, parent_path="memory://scans")["x"], read(path)["x"])
    finally:
        store.rm("/scans", recursive=True)


def test_a_cache_keeps_the_geometry_and_notices_a_lost_slice(series, tmp_path):
    folder, files = series

    def batch():
        ops = [Cache([ReadVolume(image_in="x")], tmp_path / "cache")]
        return fe.Pipeline(NumpyDataset({"x": [str(folder)]}), batch_size=1, ops=ops, num_process=0).get_results()

    batch()
    np.testing.assert_array_equal(batch()["x_geometry"][0], read(folder)["x_geometry"])
    files[0].unlink()
    assert batch()["x"].shape == (1, 16, 16, 4, 1)


def test_a_slice_that_has_lost_its_rescaling_is_refused(series):
    folder, files = series
    edit(files[1], RescaleSlope=None, RescaleIntercept=None)
    with pytest.raises(fe.DataError, match="different units") as caught:
        read(folder)
    assert files[1].name in str(caught.value)
