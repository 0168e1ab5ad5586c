import io
import json
import struct
import unicodedata
import zlib
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image, ImageOps
from univariate_tools import apply, assert_near, picture

from fe._core.errors import DataError
from fe.op.numpyop.univariate import ReadImage

pytestmark = pytest.mark.filterwarnings("error", "ignore:ReadImage narrows|Corrupt EXIF|Truncated File")

CASES = Path(__file__).parents[3] / "cases" / "images"
IMAGE = picture()
PIL = Image.fromarray(IMAGE)
DEEP = IMAGE.astype(np.uint16) * 257 - 100
LOSSLESS = ["png", "tiff", "webp", "bmp", "ppm", "jp2"]


def read(path, flag="color", **arguments):
    return apply(ReadImage, path, color_flag=flag, **arguments)


@pytest.fixture
def save(tmp_path):
    def save(image, suffix, **options):
        path = tmp_path / f"sample.{suffix}"
        if isinstance(image, bytes):
            path.write_bytes(image)
        elif isinstance(image, np.ndarray):
            assert cv2.imwrite(str(path), image[..., ::-1] if image.ndim == 3 else image)
        else:
            image.save(path, lossless=True, **options)
        return path

    return save


def png(width, height, depth, kind, rows, *extra):
    chunks = [
        b"IHDR" + struct.pack(">IIBBxxx", width, height, depth, kind),
        *extra,
        b"IDAT" + zlib.compress(rows),
        b"IEND",
    ]
    return b"\x89PNG\r\n\x1a\n" + b"".join((len(c) - 4).to_bytes(4) + c + zlib.crc32(c).to_bytes(4) for c in chunks)


def turned(orientation):
    exif = Image.Exif()
    exif[274] = orientation
    return exif


@pytest.mark.parametrize("case", json.loads((CASES / "cases.json").read_text("utf-8")), ids=lambda case: case["id"])
def test_case(case):
    op, path = ReadImage("x", "x", **case["args"]), str(CASES / case["file"])
    if "refuse" in case:
        with pytest.raises((DataError, FileNotFoundError), match=case["refuse"]["message_holds"][0]):
            op.forward([path], {})
        return
    image, expected = op.forward([path], {})[0], case["expect"]
    assert (list(image.shape), image.dtype) == (expected["shape"], expected["dtype"])
    for row, column, value in expected["probes"]:
        assert_near(image[row, column], value, expected["tolerance"])


@pytest.mark.parametrize("suffix", LOSSLESS)
def test_each_format_gives_the_pixels_that_were_saved(save, suffix):
    path = save(PIL, suffix)
    for flag in ("color", "unchanged"):
        image = read(path, flag)
        assert_near(image, IMAGE)
        assert image.flags.c_contiguous and image.flags.writeable
    assert_near(read(path, "gray")[..., 0], PIL.convert("L"), 1)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("suffix", ["jpg", "png", "tiff", "webp", "avif"])
def test_every_orientation_is_turned_upright(save, suffix, orientation):
    path = save(PIL, suffix, exif=turned(orientation))
    with Image.open(io.BytesIO(path.read_bytes())) as opened:
        expected = np.array(ImageOps.exif_transpose(opened))
    assert expected.shape[0] == (40 if orientation > 4 else 32)
    for flag in ("color", "unchanged"):
        assert_near(read(path, flag), expected, 1)


def test_a_deep_color_image_is_turned_too(save):
    data = png(2, 1, 16, 2, b"\0" + np.arange(6, dtype=">u2").tobytes(), b"eXIf" + turned(8).tobytes()[6:])
    assert read(save(data, "png"), "unchanged").tolist() == [[[3, 4, 5]], [[0, 1, 2]]]


@pytest.mark.parametrize("options", [{}, {"progressive": True}])
@pytest.mark.parametrize("tail", [b"", b"\0\0 a phone's video"])
def test_jpeg_matches_pillow_with_or_without_a_trailer(save, options, tail):
    path = save(save(PIL, "jpg", **options).read_bytes() + tail, "jpg")
    with Image.open(path) as expected:
        assert_near(read(path), expected, 1)


@pytest.mark.parametrize("block", [b"junk", b"II*\0\xff\xff\xff\x7f", b"II*\0\x08\0\0\0\x05\0\x12\x01"])
@pytest.mark.parametrize("suffix", ["jpg", "png"])
def test_damaged_exif_is_passed_over(save, suffix, block):
    assert read(save(PIL, suffix, exif=b"Exif\0\0" + block)).shape == IMAGE.shape


@pytest.mark.parametrize("suffix", [*LOSSLESS, "jpg", "gif", "avif"])
@pytest.mark.parametrize("share", [0.01, 0.3, 0.9])
def test_a_truncated_file_is_refused(save, suffix, share):
    data = save(PIL, suffix).read_bytes()
    with pytest.raises(DataError, match=f"sample.{suffix}"):
        read(save(data[: int(len(data) * share)], suffix))


def test_a_png_with_a_wrong_checksum_is_refused(save):
    data = bytearray(save(PIL, "png").read_bytes())
    data[-14] ^= 1
    with pytest.raises(DataError, match="damaged"):
        read(save(bytes(data), "png"))


@pytest.mark.parametrize(
    ("data", "message"), [(b"<!DOCTYPE html>", "DOCTYPE"), (b"version https://git-lfs", "git lfs pull")]
)
def test_what_is_no_image_is_described(save, data, message):
    with pytest.raises(DataError, match=message):
        read(save(data, "jpg"))


@pytest.mark.parametrize(
    ("mode", "suffix", "channels"),
    [
        ("1", "png", 1),
        ("1", "tiff", 1),
        ("L", "jpg", 1),
        ("LA", "png", 2),
        ("LA", "tiff", 2),
        ("RGBA", "tiff", 4),
        ("RGBA", "webp", 3),
        ("P", "gif", 1),
        ("P", "tiff", 1),
        ("CMYK", "tiff", 3),
    ],
)
def test_each_mode_has_a_color_form_and_a_stored_form(save, mode, suffix, channels):
    path = save(PIL.convert(mode), suffix)
    with Image.open(path) as expected:
        assert_near(read(path), expected.convert("RGB"), 1)
    assert read(path, "gray").shape == (32, 40, 1)
    assert read(path, "unchanged").shape == (32, 40, channels)


def test_a_palette_with_transparency_reads_without_a_warning(save):
    palette = PIL.convert("P")
    assert_near(read(save(palette, "png", transparency=b"\0\x80\xff")), palette.convert("RGB"))


@pytest.mark.parametrize("suffix", ["png", "tiff", "pnm"])
@pytest.mark.parametrize("deep", [DEEP, DEEP[..., 0]], ids=["color", "gray"])
def test_sixteen_bits_are_kept_or_narrowed_with_one_warning(save, suffix, deep):
    path = save(deep, suffix)
    np.testing.assert_array_equal(read(path, "unchanged"), np.atleast_3d(deep), strict=True)
    op = ReadImage("x", "x")
    with pytest.warns(UserWarning, match="unchanged") as caught:
        images = [op.forward([path], {})[0] for _ in range(2)]
    assert len(caught) == 1
    assert_near(images[1], np.broadcast_to(np.atleast_3d(deep) / 257, IMAGE.shape), 0.5)


def test_sixteen_bit_gray_with_alpha_has_two_channels(save):
    assert read(save(png(1, 1, 16, 4, b"\0\1\2\3\4"), "png"), "unchanged").tolist() == [[[0x102, 0x304]]]


@pytest.mark.parametrize("values", [np.float32(IMAGE / 7), np.float32(IMAGE[..., 0] / 7), -np.int16(IMAGE[..., 0])])
def test_values_with_no_known_white_need_unchanged(save, values):
    path = save(values, "tiff")
    assert_near(read(path, "unchanged"), np.atleast_3d(values))
    with pytest.raises(DataError, match="unchanged"):
        read(path)


@pytest.mark.parametrize("suffix", ["tiff", "gif", "png"])
def test_further_frames_are_not_lost_silently(save, suffix):
    path = save(PIL, suffix, save_all=True, append_images=[ImageOps.invert(PIL)])
    with pytest.raises(DataError, match="several frames.*lossy=True"):
        read(path)
    assert np.abs(ReadImage("x", "x", lossy=True).forward([path], {})[0] - IMAGE * 1.0).mean() < 10


@pytest.mark.parametrize("suffix", ["jpg", "png"])
@pytest.mark.parametrize(
    "flag",
    [
        cv2.IMREAD_COLOR,
        cv2.IMREAD_GRAYSCALE,
        cv2.IMREAD_ANYCOLOR | cv2.IMREAD_ANYDEPTH,
        cv2.IMREAD_REDUCED_COLOR_2,
        cv2.IMREAD_REDUCED_GRAYSCALE_2,
        cv2.IMREAD_COLOR | cv2.IMREAD_IGNORE_ORIENTATION,
    ],
)
def test_opencv_flags_mean_what_they_do_in_opencv(save, suffix, flag):
    path = save(PIL, suffix, exif=turned(6))
    assert_near(read(path, flag), np.atleast_3d(cv2.imread(str(path), flag))[..., ::-1], 2)


@pytest.mark.parametrize("flag", ["colour", 8, -2, None])
def test_an_unknown_flag_is_refused(flag):
    with pytest.raises(ValueError, match="'color', 'gray'"):
        ReadImage("x", "x", color_flag=flag)


def test_a_header_that_claims_too_many_pixels_is_refused(save):
    jpeg = bytearray(save(PIL, "jpg").read_bytes())
    struct.pack_into(">HH", jpeg, jpeg.index(b"\xff\xc0") + 5, 60000, 60000)
    for data in (bytes(jpeg), png(60000, 60000, 8, 2, b"\0")):
        with pytest.raises(DataError, match="60,000 x 60,000.*max_pixels"):
            read(save(data, "img"))


@pytest.mark.parametrize("suffix", ["png", "tiff", "bmp", "ppm", "jp2", "jpg"])
def test_the_limit_is_max_pixels_and_not_pillows(save, monkeypatch, suffix):
    path = save(PIL, suffix)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    assert read(path, max_pixels=32 * 40).shape == IMAGE.shape
    with pytest.raises(DataError, match="limit"):
        read(path, max_pixels=32 * 40 - 1)


def test_a_limit_that_pillow_enforces_is_not_called_damage(save, monkeypatch):
    path = save(PIL.convert("P"), "tiff")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    with pytest.raises(DataError, match="raise PIL.Image.MAX_IMAGE_PIXELS"):
        read(path)


@pytest.mark.parametrize(
    "form",
    [
        str,
        Path,
        np.str_,
        np.array,
        str.encode,
        lambda name: f" {name}\r",
        lambda name: name.replace("/", "\\"),
        lambda name: unicodedata.normalize("NFD", name),
    ],
)
def test_every_way_to_write_a_path_works(tmp_path, form):
    (tmp_path / "café").mkdir()
    PIL.save(tmp_path / "café" / "a.png")
    assert_near(read(form("café/a.png"), parent_path=tmp_path), IMAGE)


@pytest.mark.parametrize(
    ("value", "message"),
    [(CASES, "a folder"), (float("nan"), "got nan"), ("", "got ''"), (IMAGE, r"shape \(32, 40, 3\)")],
)
def test_what_is_no_path_of_a_file_is_explained(value, message):
    with pytest.raises(DataError, match=message):
        read(value)
