"""Read image files."""

import io
import os
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import cv2
import numpy as np

from fe._core.errors import DataError, check_choice, check_count, warn
from fe._core.files import as_path, as_text, is_uri, joined, locate
from fe._core.keys import Keys
from fe.op._scales import Reducing
from fe.op.numpyop.multivariate._geometry import Size
from fe.op.numpyop.univariate._base import SampleOp
from fe.op.numpyop.univariate._decode import Request, decode
from fe.op.numpyop.univariate._image import luminance
from fe.op.numpyop.univariate._reduce import Annotations, Reduction

_NAMED_FLAGS = {
    "color": cv2.IMREAD_COLOR,
    "gray": cv2.IMREAD_GRAYSCALE,
    "grey": cv2.IMREAD_GRAYSCALE,
    "unchanged": cv2.IMREAD_UNCHANGED,
}
_SHRINK_BITS = {cv2.IMREAD_REDUCED_GRAYSCALE_2: 2, cv2.IMREAD_REDUCED_GRAYSCALE_4: 4, cv2.IMREAD_REDUCED_GRAYSCALE_8: 8}
_COLOR_BITS = cv2.IMREAD_COLOR | cv2.IMREAD_COLOR_RGB
_KNOWN_BITS = (
    _COLOR_BITS | cv2.IMREAD_ANYCOLOR | cv2.IMREAD_ANYDEPTH | cv2.IMREAD_IGNORE_ORIENTATION | sum(_SHRINK_BITS)
)
_EXIF_TURNS = {
    2: (False, 1, -1),
    3: (False, -1, -1),
    4: (False, -1, 1),
    5: (True, 1, 1),
    6: (True, 1, -1),
    7: (True, -1, -1),
    8: (True, -1, 1),
}
"""For each EXIF orientation: whether rows and columns swap, and then the direction of each."""
_LONGEST_PATH = 4096


def _parse_flag(flag: str | int, max_pixels: int) -> Request:
    if not isinstance(flag, int) or (flag != cv2.IMREAD_UNCHANGED and flag & ~_KNOWN_BITS):
        flag = _NAMED_FLAGS[check_choice("color_flag, unless it is a cv2.IMREAD flag,", flag, _NAMED_FLAGS)]
    if flag == cv2.IMREAD_UNCHANGED:
        return Request(None, max_pixels, as_stored=True, keep_depth=True)
    return Request(
        channels=3 if flag & _COLOR_BITS else None if flag & cv2.IMREAD_ANYCOLOR else 1,
        max_pixels=max_pixels,
        keep_depth=bool(flag & cv2.IMREAD_ANYDEPTH),
        shrink=next((factor for bit, factor in _SHRINK_BITS.items() if flag & bit), 1),
        upright=not flag & cv2.IMREAD_IGNORE_ORIENTATION,
    )


def _with_channels(pixels: np.ndarray, wanted: int | None) -> np.ndarray:
    """`pixels` without alpha, as gray or RGB."""
    pixels = pixels[..., : 3 if pixels.shape[2] >= 3 else 1]
    if wanted in (None, pixels.shape[2]):
        return pixels
    return pixels.repeat(3, axis=2) if wanted == 3 else luminance(pixels)


class _Content(io.BytesIO):
    """The bytes of an image file. A path may be bytes too, but it is short, and has no zero byte or line break."""

    name = "in the sample"


class ReadImage(SampleOp, Reducing):
    """Read an image file as an array of shape (H, W, C), in RGB order and turned upright by its EXIF tag.

    It reads PNG, JPEG, TIFF, WebP, BMP, GIF, PNM, JPEG 2000 and AVIF, whatever the file is called. A file that is
    empty, cut short or not an image raises a `DataError` that names it. An input is the file's path or its bytes, as
    tar and Parquet shards hold them.

    Args:
        parent_path: The folder that relative paths start from.
        color_flag: "color" gives 3 channels of uint8 and "gray" gives 1; both drop alpha, and warn once if they narrow
            a 16-bit image. "unchanged" keeps the depth, the alpha channel and a palette's indices, as masks need.
            The `cv2.IMREAD` flags work too.
        max_pixels: A file whose header claims more pixels is refused before it is decoded.
        lossy: Read the first of several frames or pages, and narrow a 16-bit image even if it uses only 12 of its bits
            or fewer, so that it comes out nearly black. By default both are refused.
        min_side: Read one image at a half, a quarter or an eighth of its size: the smallest that leaves both sides at
            least this long. A JPEG is then decoded several times as fast. Put a resizing op after it.
        mask_in: With `min_side`, the key of a mask to reduce with the image, in place. It must have been read.
        masks_in: Likewise, the key of several masks, or a list of keys.
        bbox_in: Likewise, the key of boxes, in the upright image at its full size.
        keypoints_in: Likewise, the key of keypoints.
        bbox_params: The format of the boxes, as for `Resize`.
        keypoint_params: The format of the keypoints, as for `Resize`.
    """

    def __init__(
        self,
        inputs: Keys,
        outputs: Keys,
        mode: Keys = None,
        ds_id: Keys = None,
        parent_path: str | os.PathLike[str] = "",
        color_flag: str | int = cv2.IMREAD_COLOR,
        *,
        max_pixels: int = 2**28,
        lossy: bool = False,
        min_side: int | None = None,
        mask_in: str | None = None,
        masks_in: Keys = None,
        bbox_in: str | None = None,
        keypoints_in: str | None = None,
        bbox_params: Any = None,
        keypoint_params: Any = None,
    ) -> None:
        super().__init__(inputs, outputs, mode, ds_id)
        self.parent_path = as_text(as_path(parent_path)) if is_uri(parent_path) else os.path.expanduser(parent_path)
        self._request = _parse_flag(color_flag, check_count("max_pixels", max_pixels))
        self.lossy = lossy
        self._warned: bool | None = None
        self._annotations = Annotations(mask_in, masks_in, bbox_in, keypoints_in, bbox_params, keypoint_params)
        if min_side is not None:
            self._reduce_to(check_count("min_side", min_side))
        elif self._annotations.keys:
            raise ValueError(f"ReadImage takes {self._annotations.keys} only to reduce them, so needs a min_side too.")

    def _reduce_to(self, min_side: int) -> None:
        if self._request.as_stored or self._request.shrink > 1:
            raise ValueError(
                'min_side goes with neither color_flag="unchanged", as it would blend labels, nor an IMREAD_REDUCED '
                "flag. Read a mask at its full size first, and name it as the mask_in of its image's ReadImage."
            )
        keys = self._annotations.keys
        if len(self.inputs) > 1 or len({*keys} - {*self.inputs, *self.outputs}) < len(keys):
            raise ValueError(
                f"With min_side, ReadImage reads one image, and each annotation has a key of its own, but got "
                f"{self.inputs} and {keys}. Give each image a ReadImage, and name masks as mask_in."
            )
        self._request = self._request._replace(min_side=min_side)
        self.inputs, self.outputs = [*self.inputs, *keys], [*self.outputs, *keys]

    def reduces(self) -> bool:
        """Whether it has a `min_side`."""
        return self._request.min_side is not None

    def arguments_for(self, places: Collection[int]) -> dict[str, Any]:
        """The arguments to change for an op that has only the inputs at `places`. None leaves one out."""
        images = [place for place in places if not (place and self.reduces())]
        keys = {side: [getattr(self, side)[place] for place in images] for side in ("inputs", "outputs")}
        return keys | self._annotations.arguments_for([self.inputs[place] for place in places])

    def _run(self, values: Sequence[Any], state: Mapping[str, Any]) -> list[Any]:
        if not self.reduces():
            return super()._run(values, state)
        image, reduction = values[0], None
        if getattr(image, "ndim", 0) > 1:  # Predictions may be given pixels in place of a file.
            image = np.atleast_3d(image)
        else:
            image, reduction = self._read(image, self._request)
        if reduction is None:
            reduction = Reduction(Size(*image.shape[:2]), self._request.factor(*image.shape[:2]))
            image = reduction.of_image(image)
        return [image, *self._annotations.reduced(values[1:], reduction)]

    def _convert(self, value: Any) -> np.ndarray:
        return self._read(value, self._request._replace(min_side=None))[0]

    def _read(self, value: Any, request: Request) -> tuple[np.ndarray, Reduction | None]:
        """The pixels, and how they were reduced if the decoder has done that."""
        with self._open(value) as file:
            try:
                pixels, orientation, has_more_frames, stored = decode(file, request)
            except DataError as error:
                raise DataError(f"Cannot read the image {file.name}: {error}.") from error.__cause__
        if has_more_frames and not self.lossy:
            raise DataError(
                f"Cannot read the image {file.name}: it holds several frames or pages. Save each in a file of its own, "
                "or pass lossy=True to read only the first."
            )
        if pixels.shape[2] > 4 and not request.as_stored:
            raise DataError(f'The image {file.name} has {pixels.shape[2]} channels. Pass color_flag="unchanged".')
        if pixels.dtype != np.uint8 and not request.keep_depth:
            pixels = self._narrow(pixels, file.name)
        if not request.as_stored:
            pixels = _with_channels(pixels, request.channels)
        reduction = Reduction(Size(*stored), request.factor(*stored)) if stored else None
        if request.upright and orientation in _EXIF_TURNS:
            swap, down, across = _EXIF_TURNS[orientation]
            pixels = (pixels.swapaxes(0, 1) if swap else pixels)[::down, ::across]
            reduction = reduction and reduction.turned(swap, down, across)
        return np.ascontiguousarray(pixels), reduction

    def _open(self, value: Any) -> io.BufferedReader:
        name = value.item() if isinstance(value, np.ndarray) and value.size == 1 else value
        if isinstance(name, Mapping) and name.keys() == {"bytes", "path"}:  # Hugging Face's image columns.
            name = name["path"] if name["bytes"] is None else name["bytes"]
        if isinstance(name, bytes) and (b"\0" in name or b"\n" in name or not 0 < len(name) <= _LONGEST_PATH):
            return io.BufferedReader(_Content(name))
        if not isinstance(name, str | bytes | os.PathLike) or not name:
            found = f"an array of shape {value.shape}" if isinstance(value, np.ndarray) else repr(value)
            raise DataError(f"ReadImage takes the path of a file, or its bytes, but got {found}.")
        name = os.fsdecode(name)
        if is_uri(name) or is_uri(self.parent_path):
            return self._download(name)
        path = os.path.join(self.parent_path, name)
        try:
            return open(path, "rb")
        except FileNotFoundError:
            if other := locate(name, [self.parent_path]):
                return open(other, "rb")
            raise FileNotFoundError(
                f"There is no image at {os.path.abspath(path)}. Check the name, and ReadImage's parent_path."
            ) from None
        except OSError:
            if os.path.isdir(path):
                raise DataError(f"Cannot read the image {path}: it is a folder. Give the path of a file.") from None
            raise

    def _download(self, name: str) -> io.BufferedReader:
        path = joined(self.parent_path, name)
        try:
            content = _Content(path.read_bytes())
        except FileNotFoundError:
            if not (other := locate(name, [self.parent_path])):
                message = f"There is no image at {path}. Check the name, and ReadImage's parent_path."
                raise FileNotFoundError(message) from None
            content = _Content(as_path(other).read_bytes())
        content.name = str(path)
        return io.BufferedReader(content)

    def _narrow(self, pixels: np.ndarray, path: str) -> np.ndarray:
        fix = 'Pass color_flag="unchanged" to keep its values.'
        if pixels.dtype != np.uint16:
            raise DataError(f"Cannot read the image {path} as 8 bits: it holds {pixels.dtype} values. {fix}")
        if not self.lossy and pixels.min() < pixels.max() < 2**12:
            raise DataError(
                f"Cannot read the image {path} as 8 bits: its 16-bit values reach only {pixels.max()}, so it would be "
                f"nearly black. {fix} To narrow it all the same, pass lossy=True."
            )
        if not self._warned:
            self._warned = True
            warn(f"ReadImage narrows {path}, and any other 16-bit image, to 8 bits. {fix}")
        return ((pixels.astype(np.uint32) + 128) // 257).astype(np.uint8)
