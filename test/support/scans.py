"""The real scans that nibabel and pydicom ship, and what SimpleITK makes of a file."""

from pathlib import Path

import nibabel
import numpy as np
import pydicom
import SimpleITK as sitk

from fe.op.numpyop import forward_numpyop
from fe.op.numpyop.volume import Grid, ReadVolume

NIBABEL = Path(nibabel.__file__).parent
NIFTI = NIBABEL / "tests/data"
DICOM = Path(pydicom.__file__).parent / "data/test_files"
CT_SERIES = DICOM / "dicomdirtests/98892001/CT5N"
OBLIQUE = nibabel.affines.from_matvec(
    nibabel.eulerangles.euler2mat(1.9, 0.2, -1.3) * [-1.3, 0.9, 2.6], [11.0, -20.0, 33.0]
)


def run(sample, *ops):
    sample = dict(sample)
    forward_numpyop(ops, sample, {"mode": "train"})
    return sample


def read(path, mask=None, **options):
    paths = {"x": path} if mask is None else {"x": path, "y": mask}
    return run(paths, ReadVolume(image_in="x", mask_in=None if mask is None else "y", **options))


def affine(sample, key="x"):
    return Grid.of(sample[f"{key}_geometry"]).affine


def by_itk(image):
    """The values, as (X, Y, Z), and the affine of a SimpleITK image, a file or a series."""
    if isinstance(image, Path):
        image = sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(image)) if image.is_dir() else image)
    linear = np.reshape(image.GetDirection(), (3, 3)) * image.GetSpacing()
    return sitk.GetArrayFromImage(image).T, np.diag([-1, -1, 1, 1]) @ nibabel.affines.from_matvec(
        linear, image.GetOrigin()
    )


def save(path, values, matrix=OBLIQUE):
    path.parent.mkdir(parents=True, exist_ok=True)
    nibabel.Nifti1Image(values, matrix).to_filename(path)
    return path


def head():
    """A real MRI, and a mask of it whose classes are far apart, so that any mixing of them shows."""
    values = nibabel.load(NIFTI / "anatomical.nii").get_fdata(dtype=np.float32)
    return values, np.array([0, 7, 200], np.uint8)[np.digitize(values, [8000, 10500])]
