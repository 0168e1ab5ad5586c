import io
import xml.etree.ElementTree as ET

import matplotlib
import numpy as np
import pytest
from matplotlib.figure import Figure
from PIL import Image

from fe import DataError
from fe._display._output import to_array
from fe.backend._dispatch import get_framework
from fe.util import BatchDisplay, GridDisplay, ImageDisplay

RGB = np.random.default_rng(0).integers(0, 256, (5, 6, 3), np.uint8)
BLACK = np.zeros((5, 6))
TAB10 = np.array(matplotlib.colormaps["tab10"].colors) * 255


def shown(display, shape=(5, 6), cell=0):
    """The colour that was drawn in the middle of each of an image's pixels."""
    axes, picture = display.prepare().axes[cell], to_array(display.prepare())
    assert picture.dtype == np.uint8
    x, y = axes.transData.transform(np.indices(shape).reshape(2, -1)[::-1].T).astype(int).T
    return picture[len(picture) - 1 - y, x].reshape(*shape, 3).astype(int)


def texts(figure):
    return [text.get_text() for owner in (figure, *figure.axes) for text in owner.texts]


@pytest.mark.parametrize("image", [RGB, RGB / 255, RGB.transpose(2, 0, 1), RGB[None], RGB.tolist()])
def test_colours_reach_the_picture_unchanged(image):
    np.testing.assert_allclose(shown(ImageDisplay(image)), RGB, atol=1)


def test_the_framework_settles_where_the_channels_are(framework):
    square = RGB[:3, :3]
    tensor = get_framework(framework).to_host((square.transpose(2, 0, 1) if framework == "torch" else square)[None])
    np.testing.assert_allclose(shown(BatchDisplay(tensor), (3, 3)), square, atol=1)


@pytest.mark.parametrize(
    ("values", "gray"), [([0.2, 0.4, np.nan], [51, 102, 0]), ([-2, 0, 3], [0, 102, 255]), ([7, 7, 7], [7, 7, 7])]
)
def test_only_values_outside_the_unit_range_are_stretched(values, gray):
    np.testing.assert_allclose(shown(ImageDisplay(np.array([values])), (1, 3))[0, :, 0], gray, atol=1.1)


def test_a_display_keeps_its_own_copy():
    image = RGB.copy()
    display = ImageDisplay(image)
    image[:] = 0
    np.testing.assert_allclose(shown(display), RGB, atol=1)


def test_masks_get_a_colour_each_however_they_are_given():
    classes = np.zeros((5, 6), int)
    classes[0, 1], classes[2, 4] = 1, 2
    stack = np.stack([classes == 1, classes == 2])
    expected = np.where(classes[..., None], TAB10[classes - 1] / 2, 0)
    for masks in (classes, stack, stack.transpose(1, 2, 0), list(stack)):
        np.testing.assert_allclose(shown(ImageDisplay(BLACK, masks=masks)), expected, atol=2)
    np.testing.assert_allclose(shown(ImageDisplay(masks=list(0.3 + stack / 2), mask_threshold=0.5)), expected, atol=2)
    assert texts(ImageDisplay(masks=[(stack[0], "road"), (stack[1], "sky")]).prepare()) == ["road", "sky"]


def test_a_mask_of_fractions_is_a_heat_map():
    heat = np.linspace(0, 1, 30).reshape(5, 6)
    found = shown(ImageDisplay(BLACK, masks=heat, color_map=("gray", "Inferno")))
    np.testing.assert_allclose(found, matplotlib.colormaps["inferno"](heat)[..., :3] * 127.5, atol=2)


def test_boxes_and_points_lie_on_their_pixels():
    boxes = [(1, 2, 3, 2, "cat"), (0, 0, 0, 0, "padding")]
    display = ImageDisplay(BLACK, bboxes=boxes, keypoints=np.array([[4, 1, 0], [99, 99, 1]]))
    (axes,) = display.prepare().axes
    assert [patch.get_bbox().bounds for patch in axes.patches] == [(0.5, 1.5, 3, 2)]
    assert texts(axes.figure) == ["cat", "0", "1"]
    np.testing.assert_allclose(shown(display)[1, 4], TAB10[0], atol=2)
    assert (axes.get_xlim(), axes.get_ylim()) == ((-0.5, 5.5), (4.5, -0.5))


def test_a_grid_has_a_row_for_each_sample():
    images = np.stack([RGB, 255 - RGB])
    grid = GridDisplay([BatchDisplay(text=np.array([b"a", b"b"]), title="y"), BatchDisplay(images, [0.123456, 2])])
    figure = grid.prepare()
    assert texts(figure) == ["y", "a", "b", "0.1235", "2"]
    first, second, third, _ = (axes.get_position() for axes in figure.axes)
    assert first.y0 > second.y1
    assert first.x1 < third.x0
    np.testing.assert_allclose(shown(grid, cell=3), images[1], atol=1)


def test_displays_draw_on_a_given_figure():
    figure = Figure()
    grid = figure.subplots(2, 2)
    assert BatchDisplay([RGB, RGB], title="right").prepare(figure, col=2) is figure
    ImageDisplay(RGB).prepare(figure, (2, 1))
    assert [len(axes.images) for axes in grid.flat] == [0, 1, 1, 1]
    assert grid[0, 1].get_title() == "right"


def test_text_stays_text(tmp_path):
    odd = "$\\x^$ <b>&\0"  # As math, this would not parse.
    display = GridDisplay(
        [ImageDisplay(RGB, odd, (BLACK, odd), [(0, 0, 1, 1, odd)], title=odd), ImageDisplay(text=odd)], odd
    )
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        display.show(tmp_path / "odd.svg")
    found = [node.text.strip() for node in ET.parse(tmp_path / "odd.svg").iter() if node.tag.endswith("text")]
    assert found == [odd[:-1]] * 6


def test_saving(tmp_path, capsys):
    display = ImageDisplay(RGB)
    display.show(tmp_path / "new" / "plain", scale=2)
    assert Image.open(tmp_path / "new" / "plain.png").width == 560
    assert "plain.png" in capsys.readouterr().out
    for name, start in {"a.pdf": b"%PDF", "a.JPG": b"\xff\xd8", "a.html": b"<!DOCTYPE"}.items():
        display.show(tmp_path / name, verbose=False)
        assert (tmp_path / name).read_bytes().startswith(start)
    assert not capsys.readouterr().out
    assert Image.open(io.BytesIO(display._repr_png_())).width == 280
    with pytest.raises(ValueError, match="suffix of save_path"):
        display.show(tmp_path / "a.doc")
    with pytest.raises(IsADirectoryError, match="Name a file"):
        display.show(tmp_path)


def test_without_a_screen_it_says_how_to_save():
    from matplotlib import pyplot

    with pytest.warns(UserWarning, match="no screen"):
        ImageDisplay(RGB).show()
    assert not pyplot.get_fignums()


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: ImageDisplay(), ValueError, "nothing to display"),
        (lambda: ImageDisplay(bboxes=[(0, 0, 1, 1)]), ValueError, "need an image"),
        (lambda: ImageDisplay(np.zeros((8, 5, 5))), DataError, "BatchDisplay"),
        (lambda: ImageDisplay("cat.png"), DataError, "must hold numbers"),
        (lambda: ImageDisplay(RGB, bboxes=[(0, 0, 1)]), DataError, "A box is"),
        (lambda: ImageDisplay(RGB, color_map="viridus"), ValueError, "Did you mean 'viridis'"),
        (lambda: BatchDisplay([RGB], ["a", "b"]), DataError, "same number of samples"),
        (lambda: BatchDisplay(text="abc"), DataError, "for each sample"),
        (lambda: GridDisplay([RGB]), TypeError, "BatchDisplays"),
    ],
)
def test_bad_input(make, error, message):
    with pytest.raises(error, match=message):
        make()
