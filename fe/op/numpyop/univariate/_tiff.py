"""Decode the TIFF files that Pillow narrows and OpenCV garbles: deep ones in planes, in CMYK or of many channels."""

import io
import struct
from collections.abc import Mapping, Sequence
from typing import Any, BinaryIO

import cv2
import numpy as np

from fe._core.errors import DataError

STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
WIDTH, HEIGHT, BITS, ORIENTATION, SAMPLES = 256, 257, 258, 274, 277

_SUBFILE, _COMPRESSION, _COLORS, _ROWS, _PLANAR, _PREDICTOR, _FORMAT = 254, 259, 262, 278, 284, 317, 339
_STRIPS, _TILES, _TILE_WIDTH, _TILE_HEIGHT = (273, 279), (324, 325), 322, 323
_GRAY, _RGB, _CMYK = 1, 2, 5
_LOSSLESS = (1, 5, 8, 32773, 32946)
"""No compression, LZW, Deflate and PackBits."""
_PREVIEW_OR_MASK = 0b101
_LONG = 4

Tags = Mapping[int, Any]


def first_page(file: BinaryIO) -> tuple[Tags, bool]:
    """The first page's tags, and whether there are more pages. Previews and the levels of a pyramid are none."""
    from PIL.TiffImagePlugin import COMPRESSION_INFO, ImageFileDirectory_v2

    size = file.seek(0, io.SEEK_END)
    file.seek(0)
    head = file.read(16)
    if head.startswith(b"MM\0+"):
        raise _unsupported("big-endian BigTIFF")
    head = head if head.startswith(b"II+") else head[:8]
    pages: dict[int, Tags] = {}
    at, more = ImageFileDirectory_v2(head).next, False
    while at and at not in pages and not more:
        pages[at] = page = ImageFileDirectory_v2(head)
        file.seek(at)
        page.load(file)
        at, more = page.next, len(pages) > 1 and not page.get(_SUBFILE, 0) & _PREVIEW_OR_MASK
    tags = next(iter(pages.values()), {})
    if WIDTH not in tags or HEIGHT not in tags:
        raise ValueError("it has no size")
    offsets, counts = (tags.get(tag, ()) for tag in _pieces(tags))
    if any(offset >= size for offset, count in zip(offsets, counts, strict=False) if count):
        raise ValueError("its pixels lie past its end")
    if tags.get(_COMPRESSION, 1) not in COMPRESSION_INFO:
        raise _unsupported(f"compression {tags[_COMPRESSION]}")
    return tags, more


def is_deep(tags: Tags) -> bool:
    """Whether the file has more than 8 bits in several channels or in planes, which Pillow does not keep."""
    return max(tags.get(BITS, (1,))) > 8 and (tags.get(SAMPLES, 1) > 1 or tags.get(_PLANAR) == 2)


def suits_opencv(tags: Tags) -> bool:
    """Whether the file is gray, or RGB with each pixel's values side by side."""
    layout = (tags.get(_COLORS), tags.get(SAMPLES, 1), tags.get(_PLANAR, 1))
    return layout[:2] == (_GRAY, 1) or layout in ((_RGB, 3, 1), (_RGB, 4, 1))


def decode_samples(file: BinaryIO, tags: Tags) -> np.ndarray:
    """The (H, W, C) pixels, not yet turned. Each plane, or all values of each row, are decoded as one gray image."""
    count, colors, predictor = tags.get(SAMPLES, 1), tags.get(_COLORS, _GRAY), tags.get(_PREDICTOR, 1)
    planar, bits = tags.get(_PLANAR, 1) == 2 or count == 1, set(tags.get(BITS, (1,)))
    if colors not in (_GRAY, _RGB, _CMYK) or (colors == _CMYK and (count != 4 or not bits <= {8, 16})):
        raise _unsupported(f"photometric interpretation {colors} with {count} channels")
    if len(bits) > 1 or not bits <= {8, 16, 32, 64} or (bits == {16} and 3 in tags.get(_FORMAT, ())):
        raise _unsupported(f"{count} channels of {sorted(bits)} bits")
    if tags.get(_COMPRESSION, 1) not in _LOSSLESS or (predictor == 3 and not planar):
        raise _unsupported(f"{count} channels, compression {tags.get(_COMPRESSION)} and predictor {predictor}")
    file.seek(0)
    data, offsets, counts = file.read(), *_pieces(tags)
    if max(map(sum, zip(tags[offsets], tags[counts], strict=True))) > len(data):
        raise ValueError("its pixels lie past its end")
    across = 1 if planar else count
    kept = (HEIGHT, BITS, _COMPRESSION, _ROWS, _TILE_HEIGHT, _FORMAT, *([_PREDICTOR] if planar else []))
    gray = {tag: np.ravel(tags[tag])[:1].tolist() for tag in kept if tag in tags} | {_COLORS: [_GRAY], SAMPLES: [1]}
    gray |= {tag: [tags[tag] * across] for tag in (WIDTH, _TILE_WIDTH) if tag in tags}
    shares = (np.reshape(tags[tag], (count // across, -1)).tolist() for tag in (offsets, counts))
    planes = [_decode(data, gray | {offsets: own, counts: sizes}) for own, sizes in zip(*shares, strict=True)]
    pixels = np.stack(planes, -1).reshape(tags[HEIGHT], tags[WIDTH], count)
    if predictor == 2 and not planar:  # Each value is the difference from the pixel to its left, within its tile.
        whole, step = pixels.view(f"u{pixels.itemsize}"), tags.get(_TILE_WIDTH, tags[WIDTH])
        for left in range(0, tags[WIDTH], step):
            whole[:, left : left + step] = whole[:, left : left + step].cumsum(1, whole.dtype)
    if colors != _CMYK:
        return pixels
    white = np.iinfo(pixels.dtype).max
    return np.rint((white - pixels[..., :3]) * (1 - pixels[..., 3:] / white)).astype(pixels.dtype)


def _pieces(tags: Tags) -> tuple[int, int]:
    """The tags that hold the offsets and the lengths of the file's strips or tiles."""
    return _TILES if _TILES[0] in tags else _STRIPS


def _decode(data: bytes, tags: Mapping[int, Sequence[int]]) -> np.ndarray:
    """Decode the file `data` as if these were its tags."""
    order = "<" if data.startswith(b"II") else ">"
    body, index = bytearray(data + bytes(len(data) % 2)), struct.pack(f"{order}H", len(tags))
    for tag, values in sorted(tags.items()):
        packed = struct.pack(f"{order}{len(values)}I", *values)
        if len(values) > 1:
            body += packed
            packed = struct.pack(f"{order}I", len(body) - len(packed))
        index += struct.pack(f"{order}HHI4s", tag, _LONG, len(values), packed)
    body[2:8] = struct.pack(f"{order}HI", 42, len(body))
    pixels = cv2.imdecode(np.frombuffer(body + index + bytes(4), np.uint8), cv2.IMREAD_UNCHANGED)
    if pixels is None:
        raise ValueError("its pixels cannot be decoded")
    return pixels


def _unsupported(layout: str) -> DataError:
    return DataError(f"it is a TIFF file of a layout that is not supported: {layout}. Convert it, as to RGB with LZW")
