"""Decode an image file, or say what is wrong with it."""

import io
import math
import re
import struct
from collections.abc import Mapping
from typing import Any, BinaryIO, NamedTuple

import cv2
import numpy as np

from fe._core.errors import DataError
from fe.op.numpyop.univariate import _tiff

_FORMATS = ("PNG", "JPEG", "TIFF", "WEBP", "BMP", "GIF", "PPM", "JPEG2000", "AVIF")
_JPEG_START = b"\xff\xd8\xff"
_JPEG_END = b"\xff\xd9"
_JPEG_FRAMES = (0xC0, 0xC1, 0xC2)
_JPEG_APP1, _JPEG_SCAN = 0xE1, 0xDA
_PNG_START = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"
_PNG_DEPTH, _PNG_KIND = 24, 25
_PNG_GRAY, _PNG_RGB, _PNG_GRAY_ALPHA = 0, 2, 4
_PNG_SPECIAL_CHUNKS = (b"eXIf", b"acTL", b"iCCP")
"""An orientation, more frames, or a profile that libpng may complain of on the terminal."""
_PNG_TEXT_CHUNKS = (b"tEXt", b"zTXt", b"iTXt")
_PNG_ORIENTING_TEXTS = (b"Raw profile type", b"XML:com.adobe.xmp", b"exif")
_UNSUPPORTED = re.compile(r"cannot handle|unsupported|not supported|not implemented|not available", re.IGNORECASE)
_STORED_MODES = ("L", "LA", "RGB", "RGBA", "I", "F")
_REDUCED = {
    1: 0,
    2: cv2.IMREAD_REDUCED_GRAYSCALE_2,
    4: cv2.IMREAD_REDUCED_GRAYSCALE_4,
    8: cv2.IMREAD_REDUCED_GRAYSCALE_8,
}


class Request(NamedTuple):
    """How to read a file."""

    channels: int | None
    """1, 3, or None for those that the file has."""
    max_pixels: int
    as_stored: bool = False
    """Keep alpha, and a palette's indices."""
    keep_depth: bool = False
    shrink: int = 1
    upright: bool = True
    min_side: int | None = None
    """A JPEG may be decoded at a reduced scale, if that leaves both sides at least so long."""

    def factor(self, height: int, width: int) -> int:
        """By how much `min_side` reduces an image of this size."""
        fitting = (factor for factor in _REDUCED if self.min_side and min(height, width) >= factor * self.min_side)
        return max(fitting, default=1)


class Decoded(NamedTuple):
    """The (H, W, C) pixels of a file, gray or RGB and perhaps with alpha, before any EXIF turn."""

    pixels: np.ndarray
    orientation: Any = None
    has_more_frames: bool = False
    reduced_from: tuple[int, int] | None = None
    """The stored height and width, if the pixels are reduced for `min_side` already."""


def decode(file: io.BufferedReader, request: Request) -> Decoded:
    """Decode by what the file holds, whatever its name. Raises a DataError that does not name the file."""
    head = file.peek(32)
    if not head:
        raise DataError("it is empty. Copy or download it again")
    try:
        if head.startswith(_JPEG_START) and (decoded := _decode_plain_jpeg(file.read(), request)):
            return decoded
        decoded = _decode_plain_png(file, head, request) or _decode_any(file, head, request)
    except (DataError, MemoryError):
        raise
    except Exception as error:  # Pillow's readers raise many types for a damaged file.
        from PIL import Image

        if isinstance(error, Image.DecompressionBombError):
            raise DataError("it is over Pillow's limit. Shrink it, or raise PIL.Image.MAX_IMAGE_PIXELS") from error
        if _UNSUPPORTED.search(str(error)):
            raise DataError(f"it uses a part of its format that is not supported ({error}). Convert it") from error
        raise DataError(f"it is cut short or damaged ({error}). Copy or download it again") from error
    pixels = decoded.pixels
    if request.shrink > 1:
        size = [max(side // request.shrink, 1) for side in pixels.shape[1::-1]]
        pixels = cv2.resize(pixels, size, interpolation=cv2.INTER_AREA)
    return decoded._replace(pixels=np.atleast_3d(pixels))


def looks_like_image(path: str) -> bool:
    """Whether a file starts as an image does, whatever it is called."""
    with open(path, "rb") as file:
        head = file.read(132)
    starts = (_JPEG_START, _PNG_START, *_tiff.STARTS, b"GIF87a", b"GIF89a")
    return head.startswith(starts) or head[8:12] == b"WEBP" or head[128:] == b"DICM"


def _check_size(width: int, height: int, request: Request) -> None:
    if width * height > request.max_pixels:
        raise DataError(
            f"it has {width:,} x {height:,} pixels, over the limit of {request.max_pixels:,}. "
            "Shrink it, or raise ReadImage's max_pixels"
        )


def _tags(block: bytes) -> Mapping[int, Any]:
    """The tags of an EXIF block. A damaged block has none."""
    from PIL import Image

    tags = Image.Exif()
    try:
        tags.load(block)
    except (SyntaxError, ValueError, struct.error):
        return {}
    return tags


def _decode_plain_jpeg(data: bytes, request: Request) -> Decoded | None:
    """The quick way, for a gray or RGB JPEG that ends where it should. OpenCV may fill in a truncated one."""
    at, channels, orientation = 2, 0, None
    while at + 10 <= len(data) and data[at] == 0xFF and data[at + 1] != _JPEG_SCAN:
        marker, end = data[at + 1], at + 2 + int.from_bytes(data[at + 2 : at + 4])
        if marker in _JPEG_FRAMES:
            height, width, channels = struct.unpack_from(">HHB", data, at + 5)
            _check_size(width, height, request)
        elif marker == _JPEG_APP1 and orientation is None and data.startswith(b"Exif\0\0", at + 4):
            orientation = _tags(data[at + 4 : end]).get(_tiff.ORIENTATION)
        at = end
    if channels not in (1, 3) or not data.endswith(_JPEG_END):
        return None
    color = cv2.IMREAD_COLOR_RGB if (request.channels or channels) == 3 else cv2.IMREAD_GRAYSCALE
    flags = color | _REDUCED[request.shrink * request.factor(height, width)] | cv2.IMREAD_IGNORE_ORIENTATION
    pixels = cv2.imdecode(np.frombuffer(data, np.uint8), flags)
    reduced_from = (height, width) if request.min_side else None
    return None if pixels is None else Decoded(np.atleast_3d(pixels), orientation, False, reduced_from)


def _decode_plain_png(file: BinaryIO, head: bytes, request: Request) -> Decoded | None:
    """The quick way, for a whole 8-bit gray or RGB PNG with nothing special in it."""
    if not head.startswith(_PNG_START) or tuple(head[_PNG_DEPTH : _PNG_KIND + 1]) not in (
        (8, _PNG_GRAY),
        (8, _PNG_RGB),
    ):
        return None
    width, height = struct.unpack_from(">II", head, len(_PNG_START))
    _check_size(width, height, request)
    data, at = file.read(), 8
    while (chunk := data[at + 4 : at + 8]) != b"IEND":
        if not chunk or chunk in _PNG_SPECIAL_CHUNKS:
            return None
        if chunk in _PNG_TEXT_CHUNKS and data.startswith(_PNG_ORIENTING_TEXTS, at + 8):
            return None
        at += 12 + int.from_bytes(data[at : at + 4])
    color = cv2.IMREAD_COLOR_RGB if head[_PNG_KIND] == _PNG_RGB else cv2.IMREAD_GRAYSCALE
    pixels = cv2.imdecode(np.frombuffer(data, np.uint8), color)
    return None if pixels is None else Decoded(pixels)


def _open(file: BinaryIO, head: bytes) -> Any:
    """Read the header. Unlike `Image.open`, this leaves the limit on pixels to us, and never runs Ghostscript."""
    from PIL import Image

    Image.init()
    for name in _FORMATS:
        reader, accepts = Image.OPEN.get(name, (None, None))
        is_heic = name == "AVIF" and b"avi" not in head[8:64]  # The two share their container.
        if reader and accepts and accepts(head) is True and not is_heic:
            file.seek(0)
            return reader(file, "")
    if head.startswith(b"version https:"):
        raise DataError("it is a Git LFS pointer. Run `git lfs pull`")
    raise DataError(f"it starts with {head[:16]!r}, and is none of {', '.join(_FORMATS)}. Convert it, or leave it out")


def _decode_any(file: BinaryIO, head: bytes, request: Request) -> Decoded:
    if head.startswith(_tiff.STARTS):
        return _decode_tiff(file, head, request)
    image = _open(file, head)
    _check_size(image.width, image.height, request)
    more = image.format != "MPO" and getattr(image, "is_animated", False)
    if image.format == "PNG":
        image.verify()  # Decoding alone skips the checksums.
        image = _open(file, head)
    if image.mode in ("RGB", "RGBA") and (
        image.format in ("PPM", "JPEG2000") or (image.format == "PNG" and head[_PNG_DEPTH] == 16)
    ):
        orientation, pixels = _orientation(image), _decode_deep(file)
        gray_with_alpha = image.format == "PNG" and head[_PNG_KIND] == _PNG_GRAY_ALPHA
        return Decoded(pixels[..., ::3] if gray_with_alpha else pixels, orientation, more)
    image.load()
    return Decoded(_pixels(image, request), _orientation(image), more)


def _orientation(image: Any) -> Any:
    """The EXIF orientation. A PNG may hold it in a text chunk, before or after its pixels."""
    if image.format != "PNG":
        return _tags(image.info.get("exif", b"")).get(_tiff.ORIENTATION)
    image.load()
    if "Raw profile type APP1" in image.info:  # ImageMagick's other name for it.
        image.info.setdefault("Raw profile type exif", image.info["Raw profile type APP1"])
    try:
        return image.getexif().get(_tiff.ORIENTATION)
    except (SyntaxError, ValueError, struct.error):
        return None


def _decode_tiff(file: BinaryIO, head: bytes, request: Request) -> Decoded:
    from PIL import Image

    tags, more = _tiff.first_page(file)
    width, height = tags[_tiff.WIDTH], tags[_tiff.HEIGHT]
    _check_size(width, height, request)
    try:
        image = _open(file, head)
    except SyntaxError:  # Pillow has no mode for some files, such as those of float RGB.
        image = None
    deep = _tiff.is_deep(tags)
    if (image is None or deep) and not _tiff.suits_opencv(tags):
        return Decoded(_tiff.decode_samples(file, tags), tags.get(_tiff.ORIENTATION), more)
    if image is None or deep or (image.mode != "P" and width * height > (Image.MAX_IMAGE_PIXELS or math.inf)):
        return Decoded(_decode_deep(file), None, more)
    image.load()  # This turns it upright, and removes its tag.
    return Decoded(_pixels(image, request), image.getexif().get(_tiff.ORIENTATION), more)


def _decode_deep(file: BinaryIO) -> np.ndarray:
    """Decode with OpenCV, which keeps the 16 bits of a color image where Pillow drops 8."""
    file.seek(0)
    pixels = cv2.imdecode(np.frombuffer(file.read(), np.uint8), cv2.IMREAD_UNCHANGED)
    if pixels is None:
        raise DataError("OpenCV cannot decode its pixels. Copy it again, or convert it to another format")
    return pixels if pixels.ndim == 2 or pixels.shape[2] < 3 else pixels[..., [2, 1, 0, 3][: pixels.shape[2]]]


def _pixels(image: Any, request: Request) -> np.ndarray:
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format == "PPM"):
        return np.array(image).astype(np.uint16)
    if image.mode in _STORED_MODES or (image.mode == "P" and request.as_stored):
        return np.array(image)
    return np.array(image.convert({"1": "L", "P": "RGBA", "PA": "RGBA"}.get(image.mode, "RGB")))
