import struct
import zlib

import cv2
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image, PngImagePlugin

from fe import DataError
from fe.op.numpyop.univariate import ReadImage

DEEP = np.random.default_rng(0).integers(0, 2**16, (20, 24, 5), np.uint16)


def read(path, color_flag="unchanged", **options):
    return ReadImage("x", "x", color_flag=color_flag, **options).forward([path], {})[0]


@pytest.fixture
def tiff(tmp_path):
    """Writes a TIFF file in strips of 16 rows, or in tiles of 16 by 16 that are deflated differences."""

    def write(pixels, colors, planar, tiled=False, order="<", more=None):
        height, width, channels = pixels.shape
        pieces = []
        for plane in np.split(pixels, channels, 2) if planar else [pixels]:
            padded = np.pad(plane, [(0, -height % 16), (0, -width % 16), (0, 0)])
            for top in range(0, height, 16):
                tiles = [padded[top : top + 16, left : left + 16] for left in range(0, width, 16)]
                steps = [np.diff(tile, axis=1, prepend=np.zeros_like(tile[:, :1])) for tile in tiles]
                pieces += steps if tiled else [plane[top : top + 16]]
        pieces = [piece.astype(pixels.dtype.newbyteorder(order)).tobytes() for piece in pieces]
        pieces = list(map(zlib.compress, pieces)) if tiled else pieces
        sizes = list(map(len, pieces))
        starts = np.cumsum([8, *sizes[:-1]]).tolist()
        tags = {256: [width], 257: [height], 258: [8 * pixels.itemsize] * channels, 259: [1], 262: [colors]}
        tags |= {277: [channels], 284: [1 + planar], 339: [3 if pixels.dtype.kind == "f" else 1] * channels}
        tiles = {259: [8], 317: [2], 322: [16], 323: [16], 324: starts, 325: sizes}
        tags |= (tiles if tiled else {273: starts, 278: [16], 279: sizes}) | (more or {})
        body, index = b"".join(pieces), struct.pack(f"{order}H", len(tags))
        for tag, values in sorted(tags.items()):
            packed = struct.pack(f"{order}{len(values)}H", *values)
            if len(packed) > 4:
                packed, body = struct.pack(f"{order}I", 8 + len(body)), body + packed
            index += struct.pack(f"{order}HHI4s", tag, 3, len(values), packed)
        head = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HI", 42, 8 + len(body))
        (tmp_path / "scan.tif").write_bytes(head + body + index + bytes(4))
        return tmp_path / "scan.tif"

    return write


@pytest.mark.parametrize(("channels", "colors"), [(3, 2), (4, 2), (1, 1), (2, 1), (3, 1), (5, 1)])
@pytest.mark.parametrize("planar", [True, False])
@pytest.mark.parametrize(("tiled", "order"), [(False, "<"), (False, ">"), (True, "<"), (True, ">")])
def test_each_layout_of_a_16_bit_tiff(tiff, channels, colors, planar, tiled, order):
    pixels = DEEP[..., :channels]
    assert_array_equal(read(tiff(pixels, colors, planar, tiled, order)), pixels, strict=True)


@pytest.mark.parametrize("dtype", ["u1", "f4"])
@pytest.mark.parametrize(("channels", "colors"), [(3, 2), (5, 1)])
@pytest.mark.parametrize("planar", [True, False])
def test_other_depths(tiff, dtype, channels, colors, planar):
    pixels = DEEP[..., :channels].astype(dtype)
    assert_array_equal(read(tiff(pixels, colors, planar)), pixels, strict=True)


@pytest.mark.parametrize("planar", [True, False])
def test_a_deep_tiff_is_turned_upright_and_cmyk_becomes_rgb(tiff, planar):
    assert_array_equal(read(tiff(DEEP[..., :3], 2, planar, more={274: [6]})), np.rot90(DEEP[..., :3], -1))
    inks = np.uint16([[[0, 0, 0, 0], [65535, 0, 0, 0], [0, 0, 0, 65535]]])
    assert (read(tiff(inks, 5, planar)) // 257).tolist() == [[[255, 255, 255], [0, 255, 255], [0, 0, 0]]]


def test_a_valid_file_that_cannot_be_read_is_not_called_damaged(tiff, tmp_path):
    (tmp_path / "a.heic").write_bytes(b"\0\0\0\x18ftypmif1\0\0\0\0mif1heic" + bytes(64))
    jpeg = bytearray(cv2.imencode(".jpg", np.zeros((8, 8), "u1"))[1])
    at = jpeg.index(b"\xff\xc0")
    jpeg[at + 1], jpeg[at + 4] = 0xC1, 12
    (tmp_path / "twelve.jpg").write_bytes(jpeg)
    makers = [lambda: tiff(DEEP[..., :3], 8, False), lambda: tiff(DEEP[..., :3], 2, False, more={259: [34712]})]
    for make in [*makers, lambda: tmp_path / "a.heic", lambda: tmp_path / "twelve.jpg"]:
        with pytest.raises(DataError, match="Convert it") as caught:
            read(make())
        assert "damaged" not in str(caught.value).replace(str(tmp_path), "")
    with pytest.raises(DataError, match="cut short"):
        read(tiff(DEEP[..., :3], 2, True, more={279: [60000] * 6}))


def test_values_or_channels_are_not_lost_to_a_color_flag(tiff):
    with pytest.raises(DataError, match="nearly black.*unchanged"):
        read(path := tiff(DEEP[..., :1] >> 4, 1, False), "gray")
    with pytest.warns(UserWarning, match="narrows"):
        assert read(path, "gray", lossy=True).max() == 16
    with pytest.raises(DataError, match="5 channels"):
        read(tiff(DEEP, 1, True), "color")


@pytest.mark.parametrize("mode", ["L", "RGB", "RGBA", "I;16"])
@pytest.mark.parametrize("name", ["Raw profile type exif", "Raw profile type APP1", "XML:com.adobe.xmp"])
def test_the_orientation_in_a_text_chunk_of_a_png(tmp_path, mode, name):
    exif, info = Image.Exif(), PngImagePlugin.PngInfo()
    exif[274] = 6
    if name.startswith("XML"):
        info.add_itxt(name, '<rdf:Description tiff:Orientation="6"/>')
    else:
        info.add_text(name, f"\nexif\n{len(exif.tobytes()):8}\n{exif.tobytes().hex()}\n", zip=True)
    image = Image.fromarray(DEEP[..., 0].astype("u1")).convert(mode)
    image.save(tmp_path / "photo.png", pnginfo=info)
    assert_array_equal(read(tmp_path / "photo.png"), np.rot90(np.atleast_3d(image), -1))
