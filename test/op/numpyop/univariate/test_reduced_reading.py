import numpy as np
import pytest
from PIL import Image, ImageOps
from tiny import mlp

import fe
from fe.op import tensorop
from fe.op.numpyop import Cache
from fe.op.numpyop.meta import Sometimes
from fe.op.numpyop.multivariate import CenterCrop, HorizontalFlip, Resize
from fe.op.numpyop.univariate import ChannelTranspose, Normalize, ReadImage
from fe.op.tensorop.model import ModelOp

BOXES = {"bbox_in": "boxes", "bbox_params": "pascal_voc"}
EVERYTHING = {"mask_in": "mask", "masks_in": "masks", "keypoints_in": "points", **BOXES}


def photo(path, orientation=1, size=(201, 267), **options):
    """Saves a bright block on black. Returns a sample whose annotations are found in what Pillow makes of the file."""
    stored = np.zeros((*size, 3), np.uint8)
    stored[43:101, 77:190] = 255
    exif = Image.Exif()
    exif[274] = orientation
    Image.fromarray(stored).save(path, exif=exif, quality=100, **options)
    mask = np.array(ImageOps.exif_transpose(Image.open(path)).convert("L")) > 127
    rows, columns = np.nonzero(mask)
    return {
        "x": str(path),
        "mask": mask * 7,
        "masks": [mask, ~mask],
        "boxes": [[columns.min(), rows.min(), columns.max() + 1, rows.max() + 1, 3]],
        "points": [[columns.mean(), rows.mean()]],
    }


def through(ops, sample):
    pipeline = fe.Pipeline([sample], batch_size=1, ops=ops, num_process=0)
    return {key: value[0] for key, value in pipeline.get_results().items()}


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize(("name", "min_side", "factor"), [("a.jpg", 25, 8), ("a.jpg", 26, 4), ("a.png", 25, 8)])
def test_annotations_stay_on_their_pixels(tmp_path, orientation, name, min_side, factor):
    sample = photo(tmp_path / name, orientation)
    found = through(ReadImage("x", "x", min_side=min_side, **EVERYTHING), sample)
    light = found["x"][..., 0] / 255
    assert light.shape == tuple(-(-side // factor) for side in sample["mask"].shape)
    # The brightness of a pixel is the share of it that the block covers.
    left, top, right, bottom, label = found["boxes"][0]
    down, across = (
        (np.minimum(np.arange(size) + 1, high) - np.maximum(np.arange(size), low)).clip(0)
        for size, low, high in zip(light.shape, (top, left), (bottom, right), strict=True)
    )
    np.testing.assert_allclose(light, np.outer(down, across), atol=0.02)
    assert label == 3
    np.testing.assert_allclose(found["points"][0], [(left + right - 1) / 2, (top + bottom - 1) / 2], atol=1e-4)
    assert {*found["mask"][light > 0.6]} == {7}
    assert {*found["mask"][light < 0.24]} == {0}
    np.testing.assert_array_equal(found["masks"], [found["mask"] == 7, found["mask"] == 0])


@pytest.mark.parametrize("options", [{}, {"progressive": True}])
def test_a_jpeg_gives_nearly_what_its_pixels_give(tmp_path, options):
    sample, op = photo(tmp_path / "a.jpg", size=(200, 264), **options), ReadImage("x", "x", min_side=50)
    expected = np.array(Image.open(sample["x"]).reduce(4))
    for given in (sample["x"], np.array(Image.open(sample["x"])), (tmp_path / "a.jpg").read_bytes()):
        np.testing.assert_allclose(op.forward([given], {})[0], expected, atol=3)


def test_a_small_image_and_a_sample_without_boxes_stay_as_they_are(tmp_path):
    sample = {**photo(tmp_path / "a.jpg"), "boxes": [], "masks": [], "points": []}
    found = through(ReadImage("x", "x", min_side=101, **EVERYTHING), sample)
    np.testing.assert_array_equal(found["x"], through(ReadImage("x", "x"), sample)["x"])
    np.testing.assert_array_equal(found["mask"], sample["mask"])
    assert (found["boxes"].shape, found["masks"].shape) == ((0, 4), (0, 201, 267))


def test_a_cache_keeps_the_annotations_too(tmp_path):
    sample = photo(tmp_path / "a.jpg", 6)
    for min_side in (25, 25, 50):
        op = ReadImage("x", "x", min_side=min_side, **EVERYTHING)
        np.testing.assert_equal(through(Cache(op, directory=tmp_path / "cache"), sample), through(op, sample))


def test_boxes_that_were_left_at_full_size_are_refused(tmp_path):
    sample = photo(tmp_path / "a.jpg")
    ops = [
        ReadImage("x", "small", min_side=25),
        Normalize("small", "image"),
        Sometimes(HorizontalFlip(image_in="image", **BOXES)),
    ]
    with pytest.raises(
        fe.GraphError, match=r"HorizontalFlip .* moves 'boxes' with 'image', which ReadImage has reduced"
    ):
        through(ops, sample)
    with pytest.raises(fe.GraphError, match="moves 'mask' with 'boxes'"):
        through([ReadImage("x", "x", min_side=25, **BOXES), Resize(8, 8, mask_in="mask", **BOXES)], sample)
    with pytest.raises(fe.DataError, match="Resize one to match"):
        through([ReadImage("x", "x", min_side=25), Resize(8, 8, image_in="x", mask_in="mask")], sample)


@pytest.mark.parametrize(
    ("mask", "message"), [(np.zeros((267, 201)), r"shape \(267, 201\)"), ("m.png", "Read it first")]
)
def test_a_mask_that_does_not_fit_is_refused(tmp_path, mask, message):
    with pytest.raises(fe.DataError, match=message):
        through(ReadImage("x", "x", min_side=25, mask_in="mask"), {**photo(tmp_path / "a.jpg"), "mask": mask})


@pytest.mark.parametrize(
    ("keys", "arguments", "message"),
    [
        ("x", BOXES, "needs a min_side"),
        ("x", {"min_side": 8, "bbox_in": "boxes"}, "format"),
        ("x", {"min_side": 8, "color_flag": "unchanged"}, "blend labels"),
        (["x", "mask"], {"min_side": 8}, "reads one image"),
        ("x", {"min_side": 8, "mask_in": "x"}, "a key of its own"),
        ("x", {"min_side": 0}, "min_side"),
    ],
)
def test_bad_arguments_are_refused(keys, arguments, message):
    with pytest.raises(ValueError, match=message):
        ReadImage(keys, keys, **arguments)


def test_predictions_and_bundles_reduce_files_and_pixels_and_onnx_refuses(tmp_path):
    sample = photo(tmp_path / "a.jpg", size=(200, 264))
    ops = [
        ReadImage("x", "x", min_side=25, **BOXES),
        CenterCrop(2, 3, image_in="x", **BOXES),
        ChannelTranspose("x", "x"),
    ]
    model = mlp("torch")
    network = fe.Network([tensorop.Normalize("x", "x"), ModelOp(model, "x", "y_pred")])
    estimator = fe.Estimator(fe.Pipeline([sample], batch_size=1, ops=ops, num_process=0), network, 1)
    crop = np.array(Image.open(sample["x"]).reduce(8))[11:13, 15:18] / 255
    assert 0 < crop.mean() < 1
    scaled = ((crop - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)).transpose(2, 0, 1)
    expected = model(fe.backend.to_tensor(scaled[None].astype("f4"), "torch")).detach().numpy()
    for predictor in (estimator, fe.load(estimator.export(tmp_path / "model.fe"))):
        for given in ([sample["x"]], np.array(Image.open(sample["x"]))[None]):
            np.testing.assert_allclose(predictor.predict(given)["y_pred"], expected, atol=0.03)
    with pytest.raises(fe.GraphError, match=r"Cannot export ReadImage .* min_side"):
        estimator.export(tmp_path / "model.onnx")


def test_a_batch_reaches_the_network_as_uint8_to_be_scaled_there(framework, tmp_path):
    sample, seen = photo(tmp_path / "a.jpg"), []
    ops = [ReadImage("x", "x", min_side=25), *[ChannelTranspose("x", "x")] * (framework == "torch")]
    note = tensorop.LambdaOp(lambda x: seen.append(str(x.dtype)) or x, "x", "x")
    network = fe.Network([note, tensorop.Normalize("x", "x"), ModelOp(mlp(framework), "z", "z")])
    batch = {"x": through(ops, sample)["x"][None], "z": np.zeros((1, 3), "f4")}
    scaled = np.asarray(network.transform(batch, "train")["x"])[0]
    assert all("uint8" in name for name in seen)
    ops.insert(1, Normalize("x", "x"))
    np.testing.assert_allclose(scaled, through(ops, sample)["x"], atol=1e-5)
