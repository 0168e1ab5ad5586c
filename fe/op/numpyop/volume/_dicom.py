"""Read DICOM files as one volume. Only the tags of pixels and geometry are parsed, and no error quotes another."""

import io
import logging
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from fe._core.errors import DataError
from fe.op.numpyop.volume._formats import Stored, library, parsing
from fe.op.numpyop.volume._grid import LPS_TO_RAS, affine_of

_TAGS = (
    *("SeriesInstanceUID", "Modality", "ImageType"),
    *("ImagePositionPatient", "ImageOrientationPatient", "GridFrameOffsetVector"),
    *("PixelSpacing", "ImagerPixelSpacing", "SliceThickness", "SpacingBetweenSlices"),
    *("SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence"),
    *("RescaleSlope", "RescaleIntercept", "ModalityLUTSequence", "DoseGridScaling"),
    *("Rows", "Columns", "NumberOfFrames", "SamplesPerPixel", "PhotometricInterpretation", "PlanarConfiguration"),
    *("BitsAllocated", "BitsStored", "HighBit", "PixelRepresentation"),
    *("PixelData", "FloatPixelData", "DoubleFloatPixelData", "ExtendedOffsetTable", "ExtendedOffsetTableLengths"),
)
_PIXELS = ("PixelData", "FloatPixelData", "DoubleFloatPixelData")
_SLACK = 0.1
"""By what part of a step a slice may be off its place, since scanners round positions."""


class _Slice(NamedTuple):
    """One frame. `pixels` and `spacing` go along a row first, and `position` and `cosines` are None if not stated."""

    name: str
    series: bytes | None
    pixels: np.ndarray
    position: np.ndarray | None
    cosines: np.ndarray | None
    spacing: np.ndarray | None
    thickness: float
    rescaled: bool


def is_dicom(content: bytes) -> bool:
    return content[128:132] == b"DICM"


def is_named_as_dicom(name: str) -> bool:
    """Whether a file's name is like a slice's, so that it must not be passed over if it cannot be read."""
    stem, _, ending = name.lower().rpartition(".")
    return ending in ("dcm", "dicom", "ima") or ending.isdigit() or (not stem and any(map(str.isdigit, name)))


def read_dicom(files: Iterable[tuple[str, bytes]]) -> Stored:
    """The frames of some files, each given by its name and content, in the order in which they lie in the patient."""
    slices, others = list[_Slice](), dict[bytes | None, str]()
    for name, content in files:
        with parsing(name), _silenced():
            dataset = library("pydicom").dcmread(io.BytesIO(content), force=True, specific_tags=list(_TAGS))
            series = getattr(dataset.get_item("SeriesInstanceUID"), "value", None)  # Left raw, it is never logged.
            if any(tag in dataset for tag in _PIXELS):
                slices += _slices_of(dataset, name, series)
            else:  # Such as a report or a set of contours.
                others[series] = name
    if broken := others.keys() & {None, *(one.series for one in slices)} or (not slices and others):
        raise DataError(f"{others[next(iter(broken))]} has no pixels: it is cut short, or is no image")
    if not slices:
        raise DataError("it holds no DICOM files. Give the folder that holds the slices themselves, or a file")
    first = slices[0]
    _check_alike(slices, lambda one: one.series == first.series, "belong to different series. Give each its own folder")
    for one in slices:
        if one.position is None or one.cosines is None or one.spacing is None:
            if len(slices) > 1:
                raise DataError(f"{one.name} does not say where it lies, so the slices have no order")
            spacing = (1.0, 1.0) if one.spacing is None else one.spacing
            return Stored(one.pixels[..., None, None], None, (*spacing, one.thickness))
    return _stacked(slices)


@contextmanager
def _silenced() -> Iterator[None]:
    """pydicom warns of a value that it finds odd, and logs it. In a damaged file, that may run on into any tag."""
    logger = logging.getLogger("pydicom")
    logger.addFilter(drop := lambda record: False)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.removeFilter(drop)


def _stacked(slices: Sequence[Any]) -> Stored:
    first = slices[0]
    _check_alike(
        slices,
        lambda one: np.allclose(one.cosines, first.cosines, atol=1e-3),
        "have different orientations. Remove the slices that are no part of the stack, such as a localizer",
    )
    _check_alike(
        slices,
        lambda one: one.pixels.shape == first.pixels.shape and np.allclose(one.spacing, first.spacing, rtol=1e-3),
        "differ in the number or the size of their pixels",
    )
    _check_alike(
        slices,
        lambda one: one.rescaled == first.rescaled,
        "may be in different units, as only one says how to rescale its values. Export the series again",
    )
    normal = np.cross(*first.cosines)
    slices = sorted(slices, key=lambda one: one.position @ normal)
    positions = np.array([one.position for one in slices])
    step = _step(slices, positions, normal) if len(slices) > 1 else normal * first.thickness
    affine = affine_of(np.column_stack([*(first.cosines * first.spacing[:, None]), step]), positions[0])
    return Stored(np.stack([one.pixels.T for one in slices]).T[..., None], LPS_TO_RAS @ affine)


def _step(slices: Sequence[_Slice], positions: np.ndarray, normal: np.ndarray) -> np.ndarray:
    """The one step that leads from each slice to the next. With a tilted gantry it is not along the normal."""
    distances = np.diff(positions @ normal)

    def pair(place: Any) -> str:
        return f"{slices[place].name} and {slices[place + 1].name}"

    if distances.min() < 1e-3:
        raise DataError(
            f"{pair(distances.argmin())} lie at one place. Remove copies, and give each time point or echo its own "
            "folder"
        )
    step = (positions[-1] - positions[0]) / len(distances)
    errors = np.linalg.norm(positions - positions[0] - np.arange(len(slices))[:, None] * step, axis=1)
    if errors.max() <= _SLACK * distances.mean():
        return step
    usual = np.sort(distances)[(len(distances) - 1) // 2]
    if abs(distances - usual).max() <= _SLACK * usual:
        raise DataError(
            f"its slices form no regular stack: {slices[errors.argmax()].name} is {errors.max():.3g} mm off"
        )
    odd = abs(distances - usual).argmax()
    raise DataError(
        f"it has a gap or uneven slices: {pair(odd)} lie {distances[odd]:.4g} mm apart, and others {usual:.4g} mm. "
        "Add the missing slices, or remove those that are no part of the stack"
    )


def _check_alike(slices: Sequence[_Slice], is_alike: Callable[[Any], bool], fault: str) -> None:
    for one in slices[1:]:
        if not is_alike(one):
            raise DataError(f"{slices[0].name} and {one.name} {fault}")


def _slices_of(dataset: Any, name: str, series: bytes | None) -> Iterator[_Slice]:
    frames = _frames_of(dataset, name)
    shared = dataset.get("SharedFunctionalGroupsSequence") or []
    own = dataset.get("PerFrameFunctionalGroupsSequence") or []

    def numbers(group: str, tag: str) -> Any:
        """A tag of the current frame, from its own functional group, from the shared one, or from the file."""
        holders = [item for groups in (*own[number : number + 1], *shared) for item in groups.get(group) or []]
        values = (holder.get(tag) for holder in (*holders, dataset))
        return next((np.array(value, float) for value in values if value is not None and value != ""), None)

    for number, stored in enumerate(frames):
        position = numbers("PlanePositionSequence", "ImagePositionPatient")
        cosines = numbers("PlaneOrientationSequence", "ImageOrientationPatient")
        cosines = None if cosines is None else cosines.reshape(2, 3)
        if len(frames) > 1 and cosines is not None and (offsets := dataset.get("GridFrameOffsetVector")):
            position = position + (offsets[number] - offsets[0]) * np.cross(*cosines)
        elif len(frames) > 1 and not own:
            position = None
        spacings = [numbers("PixelMeasuresSequence", tag) for tag in ("PixelSpacing", "ImagerPixelSpacing")]
        spacing = next((pair.reshape(2)[::-1] for pair in spacings if pair is not None), None)
        depths = [numbers("PixelMeasuresSequence", tag) for tag in ("SpacingBetweenSlices", "SliceThickness")]
        if rescaled := bool(dataset.get("ModalityLUTSequence")):
            values = library("pydicom.pixels").apply_modality_lut(stored, dataset)
        else:
            slope, intercept, dose = (
                numbers("PixelValueTransformationSequence", tag)
                for tag in ("RescaleSlope", "RescaleIntercept", "DoseGridScaling")
            )
            values = stored * float(slope or dose or 1) + float(intercept or 0)
            rescaled = any(factor is not None for factor in (slope, intercept, dose))
        yield _Slice(
            f"frame {number + 1} of {name}" if len(frames) > 1 else name,
            series,
            values.astype(np.float32).T,
            None if position is None else position.reshape(3),
            cosines,
            spacing,
            abs(float(next(filter(None, depths), 1))),
            rescaled,
        )


def _frames_of(dataset: Any, name: str) -> np.ndarray:
    """The stored values, as (frames, rows, columns)."""
    shades = dataset.PhotometricInterpretation
    if shades not in ("MONOCHROME1", "MONOCHROME2"):
        raise DataError(f"{name} is a color picture, not a scan")
    if "MOSAIC" in (dataset.get("ImageType") or ()) or dataset.get("Modality") == "SEG":
        raise DataError(f"{name} is a mosaic or a DICOM segmentation. Convert it to NIfTI first")
    uid = library("pydicom.uid")
    if "TransferSyntaxUID" not in dataset.file_meta:
        dataset.file_meta.TransferSyntaxUID = (
            uid.ImplicitVRLittleEndian
            if dataset.original_encoding[0]
            else (uid.ExplicitVRLittleEndian if dataset.original_encoding[1] else uid.ExplicitVRBigEndian)
        )
    try:
        frames = dataset.pixel_array.reshape(-1, dataset.Rows, dataset.Columns)
    except RuntimeError:
        raise DataError(
            f"{name} is damaged, or compressed in a way that needs another decoder, as from `pip install python-gdcm`"
        ) from None
    if shades == "MONOCHROME1" and dataset.get("Modality") not in ("CT", "PT"):  # Their values have a unit.
        return (-1 if dataset.PixelRepresentation else 2**dataset.BitsStored - 1) - frames
    return frames
