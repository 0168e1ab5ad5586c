"""Normalize divides by 255 once."""

import numpy as np
import pytest

import fe
from fe.backend._dispatch import get_framework
from fe.op import tensorop
from fe.op.numpyop import Batch, LambdaOp, forward_numpyop
from fe.op.numpyop.meta import Fuse, OneOf, Sometimes
from fe.op.numpyop.multivariate import PadIfNeeded
from fe.op.numpyop.univariate import FromFloat, Minmax, Normalize, ToArray, ToFloat
from fe.util import to_number

MEAN, STD = np.array((0.485, 0.456, 0.406)), np.array((0.229, 0.224, 0.225))
X = np.random.default_rng(0).integers(0, 256, (4, 4, 4, 3), dtype="uint8")
X[:, 0, 0, :2] = 0, 255
EXPECTED = (X / 255 - MEAN) / STD


def pipeline(ops, x=X):
    return fe.Pipeline(*[{"x": x}] * 3, batch_size=4, ops=ops, shuffle=False)


def estimator(ops, network_ops=(), x=X, framework="torch", traces=()):
    network = fe.Network([*network_ops, tensorop.LambdaOp(lambda x: x, "x", "out")], framework=framework)
    return fe.Estimator(pipeline(ops, x), network, 1, traces=list(traces), monitor_names="out")


@pytest.mark.parametrize(
    "before",
    [
        [],
        [ToFloat("x", "x")],
        [Minmax("x", "x")],
        [Minmax("x", "x", new_max=255)],
        [ToArray("x", "x", dtype="float32")],
        [ToFloat("x", "x", max_value=1)],
        [ToFloat("x", "x"), FromFloat("x", "x", dtype="uint8")],
        [ToFloat("x", "other")],
        [ToFloat("x", "a"), Sometimes(PadIfNeeded(2, 2, image_in="a")), ToArray("a", "x"), Batch()],
        [OneOf(ToFloat("x", "x"), Minmax("x", "x"))],
        [Fuse([ToFloat("x", "x", mode="train")])],
    ],
)
def test_the_ops_before_it_decide(before):
    shared = Normalize("x", "x")
    for last in (shared, Fuse([shared])):
        for mode in ("train", "test"):
            np.testing.assert_allclose(pipeline([*before, last]).get_results(mode)["x"], EXPECTED, atol=1e-5)
    np.testing.assert_allclose(
        pipeline([*before, shared]).transform({"x": X[0]}, "infer")["x"], EXPECTED[:1], atol=1e-5
    )
    np.testing.assert_allclose(shared.forward([X[0]], {})[0], EXPECTED[0], atol=1e-5)


def test_neither_a_dark_sample_nor_the_plan_overrules_the_units():
    dark = np.float32([X[0], X[1] / 255])
    np.testing.assert_allclose(
        pipeline(Normalize("x", "x"), dark).get_results()["x"], (dark / 255 - MEAN) / STD, atol=1e-5
    )
    estimator(Normalize("x", "x"), x=dark).check()
    told = pipeline([ToFloat("x", "x"), Normalize("x", "x", max_pixel_value=255)])
    np.testing.assert_allclose(told.get_results()["x"], (X / 255**2 - MEAN) / STD, atol=1e-5)
    sample = {"x": X[0]}
    forward_numpyop([ToFloat("x", "x"), Normalize("x", "x")], sample, {})
    np.testing.assert_allclose(sample["x"], EXPECTED[0], atol=1e-5)


@pytest.mark.parametrize(
    "ops",
    [
        [ToFloat("x", "x"), LambdaOp(np.negative, "x", "x"), Normalize("x", "x")],
        [Sometimes(ToFloat("x", "x")), Normalize("x", "x")],
        [ToFloat("x", "x"), Sometimes(Normalize("x", "x"))],
        [ToFloat("x", "a"), Normalize(["a", "x"], ["a", "x"])],
    ],
)
def test_a_range_that_is_in_doubt_is_refused(ops):
    with pytest.raises(fe.GraphError, match="max_pixel_value=1"):
        pipeline(ops).get_results()


def test_warm_up_refuses_floats_that_belie_the_choice(framework):
    for made in (
        estimator([LambdaOp(lambda x: x / 255, "x", "x"), Normalize("x", "x")], framework=framework),
        estimator([ToFloat("x", "x"), Normalize("x", "x")], x=np.float32(X), framework=framework),
        estimator([], [tensorop.Normalize("x", "x")], np.float32(X / 255), framework),
    ):
        with pytest.raises(fe.GraphError, match="would take white to be .* max_pixel_value=1"):
            made.check()


def test_warm_up_asks_for_the_white_of_16_bit_images(framework):
    deep = X.astype(np.uint16) * 257
    for ops, network_ops in (([Normalize("x", "x")], []), ([], [tensorop.Normalize("x", "x")])):
        with pytest.raises(fe.GraphError, match="16-bit values up to .* max_pixel_value"):
            estimator(ops, network_ops, deep, framework).check()
    estimator([Normalize("x", "x", max_pixel_value=65535)], [], deep, framework).check()


@pytest.mark.filterwarnings("error::UserWarning:fe")
@pytest.mark.parametrize("place", ["pipeline", "network", "network alone"])
def test_training_predicting_and_a_bundle_agree(framework, place, tmp_path):
    class Watch(fe.trace.Trace):
        def on_batch_end(self, data):
            seen.append(to_number(data["out"]))

    seen = []
    ops = {"pipeline": [ToFloat("x", "x"), Normalize("x", "x")], "network": [ToFloat("x", "x")]}.get(place, [])
    network_ops = [*([] if place == "pipeline" else [tensorop.Normalize("x", "x")]), tensorop.Average("x", "out")]
    made = fe.Estimator(pipeline(ops), fe.Network(network_ops, framework=framework), 1, traces=Watch(inputs="out"))
    made.fit(verbose=0)
    made.export(tmp_path / "bundle.fe")
    seen += [source.predict({"x": X}, keys="out")["out"] for source in (made, fe.load(tmp_path / "bundle.fe"))]
    np.testing.assert_allclose(seen, [EXPECTED] * 4, atol=1e-5)


def test_where_two_axes_have_the_number_of_channels_the_framework_decides(framework):
    x = np.float32(X[:2, :3])
    tensor = get_framework(framework).to_tensor(x)
    first, last = (x / 255 - MEAN[:, None, None]) / STD[:, None, None], (x / 255 - MEAN) / STD
    for axis, expected in [(None, first if framework == "torch" else last), (1, first), (-1, last)]:
        found = tensorop.Normalize("x", "x", channel_axis=axis).forward([tensor], {})[0]
        np.testing.assert_allclose(to_number(found), expected, atol=1e-5)
