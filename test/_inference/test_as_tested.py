import zipfile

import numpy as np
import pytest
import served
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from served import Decide, Scale, Shift, X, by_hand, untrained

import fe
from fe._inference.chance import is_random
from fe._plan.node import Node
from fe.op import tensorop
from fe.op.numpyop import Batch, LambdaOp, multivariate, univariate
from fe.op.numpyop.meta import Fuse, OneOf, Repeat, Sometimes
from fe.op.numpyop.multivariate import CropAndPad, HorizontalFlip, LongestMaxSize, RandomCrop, Rotate, VerticalFlip
from fe.op.numpyop.univariate import CLAHE, GaussianNoise, ReadImage
from fe.op.tensorop import Argmax, meta
from fe.op.tensorop.augmentation import MixUpBatch
from fe.op.tensorop.model import ModelOp
from fe.slicer import AxisSlicer

IMAGES = np.random.default_rng(0).integers(0, 256, (4, 16, 16, 3), np.uint8)


def close(found, expected):
    assert_allclose(found, expected, rtol=1e-4, atol=1e-5)


def passing(ops=(), data=None, more=()):
    return untrained(ops=ops, data=data, network=lambda _: [*more, tensorop.LambdaOp(served.doubled, "x", "out")])


@pytest.fixture
def reloaded(tmp_path):
    return lambda estimator: fe.load(estimator.export(tmp_path / "model.fe"), trust_code=True)


def test_ops_are_stored_as_they_are_now(framework, reloaded, monkeypatch):
    shift, double, pop = Shift(1, "x", "x"), LambdaOp(lambda x: x, "x", "x"), Shift(0, "decision", "moved")
    decide, argmax = Decide("y_pred", "decision"), Argmax("y_pred", "label", axis=0)
    estimator = untrained(
        framework, [Repeat(shift, 2), double], lambda model: [ModelOp(model, "x", "y_pred"), decide, argmax], pops=pop
    )
    estimator.predict(X, keys="moved")
    shift.by, double.fn, pop.by, decide.threshold, argmax.axis = 0.25, served.doubled, 5, 0.2, 1
    decide.offsets = fe.backend.to_tensor(np.float32([0.1, 0, -0.1]), framework)
    with monkeypatch.context() as patch:
        patch.setattr(Decide, "gain", 3.0)
        bundle = reloaded(estimator)
    results, scores = bundle.predict(X), by_hand(2 * (X + 0.5))
    assert_array_equal(results["moved"], 3 * (scores + np.array([0.1, 0, -0.1]) >= 0.2) + 5)
    assert_array_equal(results["label"], scores.argmax(1))


def test_a_slicer_is_stored_as_it_is_now(reloaded):
    cube, slicer = np.random.default_rng(0).normal(size=(4, 3, 3)).astype("f4"), AxisSlicer(1, "x", "y_pred")
    estimator = untrained(data={"x": cube}, slicers=slicer)
    estimator.predict(cube)
    slicer.axis = 2
    for predictor in (estimator, reloaded(estimator)):
        close(predictor.predict(cube)["y_pred"], by_hand(cube.swapaxes(1, 2)).swapaxes(1, 2))


def test_what_an_op_has_fitted_is_stored_but_not_the_samples_that_it_saw(reloaded):
    scale = Scale("x", "x")
    scale.scaler.fit(X)
    scale.extra["shift"] = 2.0
    estimator = untrained(ops=[scale])
    estimator.predict(X)
    last, bundle = scale.last, reloaded(estimator)
    assert scale.last is last
    close(bundle.predict(X)["y_pred"], by_hand((X - X.mean(0)) / X.std(0) + 2))
    with zipfile.ZipFile(bundle.path) as archive:
        assert not any(row.tobytes() in archive.read("arrays.safetensors") for row in X)
    with pytest.raises(fe.GraphError, match="Drift.*'total' changes as it predicts"):
        reloaded(passing([served.Drift("x", "x")]))


def test_an_op_that_runs_without_its_annotations_keeps_its_border(reloaded):
    pad = multivariate.PadIfNeeded(20, 16, image_in="x", masks_in=["a", "b"], bbox_in="box", bbox_params="coco")
    estimator = passing(
        [pad, univariate.Minmax("x", "x"), univariate.Normalize("x", "x", mean=0.5, std=1)], {"x": IMAGES}
    )
    expected = 2 * (np.pad(IMAGES, [(0, 0), (2, 2), (0, 0), (0, 0)]) / IMAGES.max((1, 2, 3), keepdims=True) - 0.5)
    for predictor in (estimator, reloaded(estimator)):
        close(predictor.predict(IMAGES)["out"], expected)


def test_an_op_that_runs_without_its_mask_follows_later_changes(tmp_path):
    for value in (1, 2):
        (tmp_path / str(value)).mkdir()
        Image.new("L", (2, 2), value).save(tmp_path / f"{value}/a.png")
    estimator = passing([read := ReadImage(["x", "mask"], ["x", "mask"])])
    for value in (1, 2):
        read.parent_path = str(tmp_path / str(value))
        assert estimator.predict(["a.png"])["out"].max() == 2 * value


@pytest.mark.parametrize(
    "make",
    [
        lambda mode: Rotate(image_in="x", mode=mode),
        lambda mode: CLAHE("x", "x", mode=mode),
        lambda mode: LongestMaxSize([8, 12], image_in="x", mask_in="mask", mode=mode),
        lambda mode: Repeat(Fuse([RandomCrop(8, 8, image_in="x", mode=mode)]), 2),
        lambda mode: Sometimes(HorizontalFlip(image_in="x", mode=mode), 0.001),
        lambda mode: OneOf(HorizontalFlip(image_in="x", mode=mode), VerticalFlip(image_in="x", mode=mode)),
    ],
)
def test_a_random_op_runs_only_if_its_mode_names_infer(make, reloaded):
    for mode in (None, "!train", ["!train", "!eval"]):
        estimator = passing([make(mode)], {"x": IMAGES})
        for use in (estimator.predict, lambda _, estimator=estimator: reloaded(estimator)):
            with pytest.raises(fe.GraphError, match='is random.*mode="train"'):
                use(IMAGES)
    assert_array_equal(passing([make("train")]).predict(IMAGES)["out"], IMAGES * 2)
    assert len(passing([make(["eval", "test", "infer"])]).predict(IMAGES, batch_size=1)["out"]) == 4


def test_random_tensor_ops_are_refused_too():
    one, other = (tensorop.LambdaOp(fn, "x", "x") for fn in (abs, served.doubled))
    for op in (MixUpBatch(["x", "y"], ["x", "y"], mode=None), meta.Sometimes(one), meta.OneOf(one, other)):
        with pytest.raises(fe.GraphError, match='mode="train"'):
            passing(more=[op]).predict({"x": X, "y": X})


def test_ops_that_leave_nothing_to_chance_and_ops_that_are_not_needed_pass():
    ops = [LongestMaxSize(16, image_in="x"), CropAndPad(px=0, image_in="x"), Rotate((0, 0), image_in="x")]
    ops += [Sometimes(HorizontalFlip(image_in="x"), 1), GaussianNoise("x", "noisy")]
    ops += [OneOf(VerticalFlip(image_in="x"), Rotate(image_in="x", mode="train"))]
    assert_array_equal(passing(ops).predict(IMAGES)["out"], IMAGES[:, ::-1, ::-1] * 2)


@pytest.mark.parametrize("size", [1, 3, 10])
def test_an_output_that_is_squeezed_keeps_its_rows(framework, size):
    if framework == "tf":
        from tensorflow import squeeze
    else:
        from torch import squeeze
    after = tensorop.LambdaOp(lambda y: (squeeze(y[:, 0]), squeeze(y), fe.backend.reduce_mean(y)), "y", ["a", "b", "c"])
    results = untrained(framework, network=lambda model: [ModelOp(model, "x", "y"), after]).predict(X, batch_size=size)
    assert list(results) == ["y", "a", "b"]
    close(results["a"], by_hand(X)[:, 0])
    close(results["b"], by_hand(X))


def test_a_bundle_keeps_an_output_that_is_squeezed(framework, reloaded):
    def model_fn():
        if framework == "tf":
            import keras

            return keras.Sequential([keras.Input((3,)), keras.layers.Dense(1), keras.layers.Reshape(())])
        import torch

        class Squeezing(torch.nn.Linear):
            def forward(self, x):
                return super().forward(x).squeeze()

        return Squeezing(3, 1)

    estimator = untrained(framework, network=lambda _: [ModelOp(fe.build(model_fn, None), "x", "risk")])
    close(reloaded(estimator).predict(X, batch_size=3)["risk"], estimator.predict(X, batch_size=10)["risk"])


def test_layers_and_variables_inside_an_op_are_stored(framework, reloaded):
    op = served.Weigh("y_pred", "weighed")
    estimator = untrained(framework, network=lambda model: [ModelOp(model, "x", "y_pred"), op])
    estimator.predict(X)
    op.set(np.float32([1, 2, 3]))
    close(reloaded(estimator).predict(X)["weighed"], by_hand(X) * np.array([1, 2, 3]))


def test_a_transform_of_albumentations_is_random_if_any_part_of_it_is():
    library = pytest.importorskip("albumentations")
    fixed = [library.Resize(300, 300), library.CenterCrop(280, 280)]
    for more, expected in [([], False), ([library.HorizontalFlip(p=0.001)], True), ([library.RandomCrop(9, 9)], True)]:
        op = multivariate.Albumentation(library.Compose([*fixed, *more]), image_in="x")
        assert is_random(Node(op, "")) == expected


def test_an_output_without_a_first_axis_of_samples_does_not_vanish():
    estimator = untrained(network=lambda m: [ModelOp(m, "x", "y"), tensorop.LambdaOp(lambda y: y.T, "y", "turned")])
    with pytest.raises(fe.GraphError, match="'turned' has the shape.*`keys`"):
        estimator.predict(X)
    close(estimator.predict(X, keys="y")["y"], by_hand(X))


@pytest.mark.parametrize("size", [1, 2, 5])
def test_no_sample_is_padded_to_the_length_of_another(framework, size):
    rows = [np.float32(row) for row in ([1, 2], [3], [4, 5, 6], [7, 9], [5])]
    mean = tensorop.LambdaOp(lambda x: fe.backend.reduce_mean(x, 1), "x", "mean")
    estimator = fe.Estimator(fe.Pipeline(ops=Batch(pad_value=0)), fe.Network(mean, framework=framework), 1)
    close(estimator.predict(rows, batch_size=size)["mean"], [1.5, 3, 5, 8, 5])


def test_a_folder_loses_no_image_to_its_name(tmp_path):
    Image.fromarray(IMAGES[0]).save(tmp_path / "scan.001", "png")
    estimator = passing([ReadImage("x", "x")])
    assert estimator.predict(tmp_path)["file"].tolist() == ["scan.001"]
    (tmp_path / "phone.heic").write_bytes(b"\0\0\0\x18ftypheic" + bytes(64))
    with pytest.raises(fe.DataError, match="phone.heic.*Convert it"):
        estimator.predict(tmp_path)


def test_what_an_op_holds_in_a_slot_is_stored(reloaded):
    estimator = untrained(ops=(shift := served.SlottedShift(1, "x", "x")))
    shift.by = 3
    close(reloaded(estimator).predict(X)["y_pred"], by_hand(X + 3))
