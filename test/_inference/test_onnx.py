import json
import subprocess
import sys
from pathlib import Path

import cv2
import fsspec
import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from scipy.special import expit, softmax
from served import CLASSES, Decide, Shift, X, by_hand, classifier, doubled, untrained
from tiny import mlp

import fe
from fe._inference.onnx.graph import Graph
from fe._inference.onnx.ops import convert_ops
from fe._inference.onnx.resize import resize
from fe._inference.onnx.runtime import session_of
from fe._plan.node import Node
from fe._report.models import hash_weights
from fe.op import tensorop
from fe.op._calibration import fit_calibrator
from fe.op.numpyop import Batch, Columns, LambdaOp
from fe.op.numpyop import multivariate as geometric
from fe.op.numpyop import univariate as pixel
from fe.op.tensorop.loss import CrossEntropy
from fe.op.tensorop.meta import Sometimes
from fe.op.tensorop.model import ModelOp, UpdateOp
from fe.slicer import AxisSlicer
from fe.trace.adapt import ChooseThreshold

ALONE = """
import importlib.abc, json, sys

class Only(importlib.abc.MetaPathFinder):
    def find_spec(self, name, path=None, target=None):
        if name.partition(".")[0] not in {"onnxruntime", "numpy", "PIL", *sys.stdlib_module_names}:
            raise ModuleNotFoundError(name)

sys.meta_path.insert(0, Only())
import numpy, onnxruntime
from PIL import Image

session = onnxruntime.InferenceSession(sys.argv[1])
names = json.loads(session.get_modelmeta().custom_metadata_map["class_names"])
rows = [session.run(["label", "y_pred"], {"x": numpy.asarray(Image.open(file))[None]}) for file in sys.argv[2:]]
print(json.dumps([[names[label[0]], scores[0].tolist()] for label, scores in rows]))
"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "out/model.onnx"


def run(path, **inputs):
    return session_of(onnx.load(path))(inputs)


def noise(*shape, dtype="uint8", seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape).astype(dtype)


def converted(op, dtype, shape):
    graph = Graph()
    values = convert_ops([Node(op, "op 1")], {key: graph.input(key, np.dtype(dtype), shape) for key in op.inputs})
    model = graph.model({f"{key}.out": values[key] for key in op.outputs})
    return session_of(model), [values[key].shape for key in op.outputs]


def passing(data, ops):
    """An Estimator that predicts what its Pipeline makes."""
    network = fe.Network(ModelOp(mlp("torch"), "unused", "y_pred", mode="train"))
    return fe.Estimator(fe.Pipeline(data, batch_size=4, ops=ops, num_process=0), network, 1)


def test_raw_images_give_the_decisions_of_predict_without_fe(framework, tmp_path, path):
    estimator = classifier(framework, tmp_path / "train")
    (tmp_path / "new").mkdir()
    for number, size in enumerate([(8, 8), (16, 16), (5, 31), (97, 64), (240, 320), (33, 7)] * 4):
        image = noise(*size, 3, seed=number) // 2
        image[..., number % 3] += 120
        Image.fromarray(image).save(tmp_path / f"new/{number:02}.png")
    expected = estimator.predict(tmp_path / "new")
    assert estimator.export(path) == path

    files = sorted((tmp_path / "new").iterdir())
    done = subprocess.run([sys.executable, "-c", ALONE, path, *files], capture_output=True, text=True)
    assert not done.returncode, done.stderr
    names, scores = zip(*json.loads(done.stdout), strict=True)
    assert list(names) == [CLASSES[label] for label in expected["label"]]
    assert len(set(names)) > 1
    assert_allclose(scores, expected["y_pred"], atol=1e-5)

    batch = noise(7, 21, 40, 3)
    assert_allclose(run(path, x=batch)["y_pred"], estimator.predict(batch)["y_pred"], atol=1e-5)
    metadata = {entry.key: json.loads(entry.value) for entry in onnx.load(path).metadata_props}
    assert metadata["weights_sha256"] == {"colours": hash_weights(estimator.network.runtime.models()[0])}
    content = path.read_bytes()
    for private in (tmp_path, Path(fe.__file__).parent, sys.prefix, ".py"):
        assert str(private).encode() not in content
    assert np.asarray(Image.open(tmp_path / "train/blue/0.png"))[0].tobytes() not in content


def test_tensor_ops_and_pops_are_stored_as_they_are_now(framework):
    decide, normalize = Decide("y_pred", "decision"), pixel.Normalize("x", "x", mean=0, std=1, max_pixel_value=1)
    total = tensorop.LambdaOp(lambda y: {"sum": fe.backend.squeeze(fe.backend.reduce_sum(y, 1, True))}, "y_pred", "all")
    estimator = untrained(
        framework,
        [normalize],
        lambda model: [ModelOp(model, "x", "y_pred"), decide, total, tensorop.Argmax("y_pred", "x", axis=1)],
        pops=pixel.Binarize(0.1, "y_pred", "positive"),
    )
    decide.threshold, normalize.max_pixel_value = 0.3, 2
    estimator.export("memory://exports/model.onnx", keys=["y_pred", "decision", "x", "positive", "all"])
    with fsspec.open("memory://exports/model.onnx") as file:
        session = onnxruntime.InferenceSession(file.read())
    for rows in (X, X[:1]):
        scores, decision, label, positive = session.run(["y_pred", "decision", "x.out", "positive"], {"x": rows})
        assert_allclose(scores, by_hand(rows / 2), atol=1e-5)
        assert_allclose(session.run(["all.sum"], {"x": rows})[0], scores.sum(1), atol=1e-5, strict=True)
        assert_array_equal(decision, by_hand(rows / 2) >= 0.3)
        assert_array_equal(label, by_hand(rows / 2).argmax(1))
        assert_array_equal(positive, by_hand(rows / 2) >= 0.1)


def test_a_mixed_precision_model_is_exported_in_float32_for_any_size_and_left_as_it_was(framework, path):
    def model_fn():
        if framework == "torch":
            from torch import nn

            return nn.Sequential(nn.Conv2d(3, 2, 3), nn.GELU(), nn.AdaptiveAvgPool2d(1), nn.Flatten())
        from keras import Input, Sequential, layers

        return Sequential([Input((None, None, 3)), layers.Conv2D(2, 3, activation="gelu"), layers.GlobalAvgPool2D()])

    ops = [geometric.LongestMaxSize(24, image_in="x"), pixel.ToFloat("x", "x")]
    ops += [pixel.ChannelTranspose("x", "x")] * (framework == "torch")
    model = fe.build(model_fn, None, mixed_precision="bfloat16")
    pipeline = fe.Pipeline({"x": noise(4, 30, 30, 3)}, batch_size=4, ops=ops, num_process=0)
    estimator, images = fe.Estimator(pipeline, fe.Network(ModelOp(model, "x", "out")), 1), noise(2, 90, 41, 3)
    before = estimator.predict(images)["out"]
    found = run(estimator.export(path), x=images)["out"]
    assert_allclose(found, before, atol=0.01)
    assert not np.array_equal(found, before)
    assert_array_equal(estimator.predict(images)["out"], before)


@pytest.mark.parametrize(
    ("dtype", "flag"),
    [
        *(("uint8", flag) for flag in ("NEAREST", "NEAREST_EXACT", "LINEAR", "LINEAR_EXACT", "AREA")),
        *(("float32", flag) for flag in ("LINEAR", "LINEAR_EXACT", "AREA", "CUBIC")),
        ("uint16", "NEAREST"),
    ],
)
def test_a_resize_gives_the_pixels_of_opencv(dtype, flag):
    graph, rng, flag = Graph(), np.random.default_rng(0), getattr(cv2, f"INTER_{flag}")
    images, size = graph.input("x", np.dtype(dtype), (None,) * 4), graph.input("size", np.dtype("int64"), (None,))
    resized = session_of(graph.model({"y": resize(images, size.take(0, 0), size.take(1, 0), flag).shaped((None,) * 4)}))
    for trial in range(200):
        new = rng.integers(1, 50, 2)
        image = noise(*(rng.integers(1, 120, 2) if trial % 2 else new * rng.integers(1, 4, 2)), rng.integers(1, 5))
        expected = np.atleast_3d(cv2.resize(image.astype(dtype), new[::-1].tolist(), interpolation=flag))
        found = resized({"x": image.astype(dtype)[None], "size": new})["y"][0]
        assert_allclose(found, expected, rtol=0, atol=0.005)


BOTH = {"image_in": "x", "mask_in": "m"}
OPS = [
    geometric.Resize(7, 9, **BOTH),
    geometric.Resize(10, 10, "area", image_in="x"),
    geometric.LongestMaxSize(15, **BOTH),
    geometric.SmallestMaxSize([9], "nearest", **BOTH),
    geometric.CenterCrop(4, 5, **BOTH),
    geometric.Crop(1, 2, 5, 4, image_in="x"),
    geometric.PadIfNeeded(23, 30, **BOTH),
    geometric.PadIfNeeded(23, 30, value=(1, 2, 3), mask_value=9, **BOTH),
    *(geometric.PadIfNeeded(23, 30, border, image_in="x") for border in ("edge", "symmetric", "wrap", "constant")),
    geometric.HorizontalFlip(**BOTH),
    geometric.VerticalFlip(image_in="x"),
    geometric.Transpose(image_in="x"),
    pixel.Minmax("x", "x", new_min=-1, new_max=2),
    pixel.Normalize(["x", "m"], ["x", "m"]),
    pixel.Normalize("x", "x", mean=0.5, std=0.2, max_pixel_value=100),
    pixel.ToFloat("x", "x"),
    pixel.FromFloat("x", "x", max_value=1.5, dtype="uint8"),
    pixel.Binarize(100, "x", "x"),
    pixel.ExpandDims("x", "x", axis=0),
    pixel.ChannelTranspose("x", "x"),
    pixel.Reshape((-1, 3), "x", "x"),
    pixel.ToArray("x", "x", dtype="int32"),
    pixel.Onehot("x", "x", 256, 0.1),
    pixel.PadSequence("x", "x", 15, value=-1),
    pixel.PadSequence("x", "x", 15, append=False),
    pixel.ToGray("x", "x"),
]


@pytest.mark.parametrize("dtype", ["uint8", "float32"])
@pytest.mark.parametrize("op", OPS, ids=lambda op: type(op).__name__)
def test_an_op_gives_its_own_values_for_every_size(op, dtype):
    function, shapes = converted(op, dtype, (None, None, None, 3))
    for size in [(4, 5), (20, 20), (14, 18), (37, 11), (6, 45), (30, 30)]:
        given = {key: noise(2, *size, 3, dtype=dtype, seed=seed) for seed, key in enumerate(op.inputs)}
        expected = op.forward_batch(list(given.values()), {"mode": "infer"})
        for found, wanted, shape in zip(function(given).values(), expected, shapes, strict=True):
            assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape)
            assert all(size in (None, actual) for size, actual in zip(shape, wanted.shape, strict=True))
            assert_allclose(found, wanted, rtol=1e-6, atol=1e-3 * (dtype == "float32"))


@pytest.mark.parametrize(
    ("op", "dtype", "shape"),
    [
        (geometric.Resize(4, 4, image_in="x"), "uint8", (8, 8)),
        (geometric.Resize(4, 4, image_in="x"), "uint8", (8, 8, 6)),
        (geometric.PadIfNeeded(9, 9, value=7, image_in="x"), "uint16", (1, 4)),
        (geometric.PadIfNeeded(9, 9, image_in="x"), "bool", (1, 4)),
        (pixel.InvertImg("x", "x"), "uint8", (5, 5, 3)),
        (pixel.Onehot("x", "x", 256), "int64", ()),
        (pixel.Onehot("x", "x", 256), "int64", (1,)),
        (pixel.Normalize("x", "x", mean=1, std=2), "float64", ()),
    ],
)
def test_an_op_takes_other_types_and_axes(op, dtype, shape):
    batch = noise(3, *shape, dtype=dtype)
    found = converted(op, dtype, (None, *shape))[0]({"x": batch})["x.out"]
    assert_array_equal(found, op.forward_batch([batch], {"mode": "infer"})[0], strict=True)


def test_an_image_too_small_for_a_crop_is_an_error_that_says_so():
    function, _ = converted(geometric.CenterCrop(8, 8, image_in="x"), "uint8", (None, None, None, 3))
    with pytest.raises(Exception, match="The crop needs an image at least 8 high and 8 wide"):
        function({"x": noise(1, 7, 9, 3)})


@pytest.mark.parametrize("outputs", ["v", ("v", "ids")])
def test_columns_keeps_what_it_fitted(outputs, path):
    table = {
        "age": np.array([20, 30, np.nan, 40], "f4"),
        "city": np.array(["Oslo", " São Paulo", "", "Oslo"]),
        "dose": np.array([0.1, 2, np.nan, 2], "f4"),
        "ward": np.array([0, 7, 7, 0]),
    }
    estimator = passing(table, [Columns("age", ["city", "dose", "ward"], outputs)])
    new = {
        "age": np.array([np.nan, 50, 30], "f4"),
        "city": np.array(["São Paulo  ", " ", "Rome"], object),
        "dose": np.array([np.nan, 0.1, 0], "f4"),
        "ward": np.array([np.nan, 0, 7]),
    }
    found = run(estimator.export(path, keys=outputs), **new)
    for key, wanted in estimator.predict(pd.DataFrame(new), keys=outputs).items():
        assert_array_equal(found[key], wanted, strict=True)
    assert_allclose(found["v"][:, 0], [0, 20 / np.std([20, 30, 40]), 0], rtol=1e-6)
    blank = run(path, **{key: column[1:2] for key, column in new.items()})
    assert_array_equal(blank["v"], found["v"][1:2])
    with pytest.raises(Exception, match="'age' holds an infinite value"):
        run(path, **{**new, "age": np.full(3, np.inf, "f4")})
    with pytest.raises(Exception, match="'city' has white space"):
        run(path, **{**new, "city": np.array(["Oslo\n"] * 3, object)})


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((), {}),
        ((1,), {"positive": 0}),
        ((4,), {"positive": 2}),
        ((3,), {"from_logits": True, "threshold": 0.3}),
        ((1,), {"from_logits": True, "threshold": 0.6}),
        ((3,), {"from_logits": True, "threshold": 0.6, "multi_label": True}),
        ((3, 2, 2), {"class_axis": 1, "positive": 0}),
        ((2, 2), {"class_axis": None}),
        ((2, 2), {"class_axis": None, "multi_label": True}),
        ((3, 2), {"class_axis": 1, "multi_label": True, "threshold": [0.25, 0.5, 0.75]}),
    ],
)
def test_a_threshold_decides_alike_on_ties_and_nan(shape, options):
    op = pixel.Threshold(**{"threshold": 0.5, **options}, inputs="x", outputs="x")
    scores = np.random.default_rng(0).choice(np.float32([0, 0.25, 0.5, 0.75, 1] * 4 + [np.nan]), (100, *shape))
    function, shapes = converted(op, "float32", (None, *shape))
    assert_array_equal(found := function({"x": scores})["x.out"], op.of_batch(scores), strict=True)
    assert shapes == [(None, *found.shape[1:])]


def test_a_threshold_for_probabilities_refuses_logits_in_the_file_too():
    function, _ = converted(pixel.Threshold(0.3, "x", "x"), "float32", (None, 2))
    with pytest.raises(Exception, match="Threshold takes probabilities"):
        function({"x": np.float32([[6, 1]])})


def test_a_softmax_a_sigmoid_and_a_threshold_are_built_in(framework, path):
    def network(model):
        return [ModelOp(model, "x", "z"), tensorop.Softmax("z", "soft"), tensorop.Sigmoid("z", "each")]

    estimator = untrained(framework, network=network, pops=pixel.Threshold(0.3, "soft", "class"))
    found = run(estimator.export(path), x=X)
    assert_allclose(found["soft"], softmax(by_hand(X), 1), atol=1e-6)
    assert_allclose(found["each"], expit(by_hand(X)), atol=1e-6)
    assert_array_equal(found["class"] == 1, softmax(by_hand(X), 1)[:, 1] >= 0.3)


def test_missing_cells_get_the_fill_of_the_training_data(tmp_path, path):
    (tmp_path / "train.csv").write_text("age,dose,city\n20,1.5,Oslo\n,2.5,\n40,,Rome\n0,1.5,Oslo\n")
    table = fe.dataset.CSVDataset(tmp_path / "train.csv", fill_na={"age": 20, "dose": -1, "city": "Rome"})
    ops = [Columns("age", "city", "v"), pixel.ToArray("dose", "d", dtype="float32")]
    estimator = passing(table, ops)
    new = {"age": np.array([np.nan, 0]), "dose": np.array([2, np.nan]), "city": np.array(["", "Oslo"], object)}
    estimator.export(path, keys=["v", "d"])
    kinds = {one.name: one.type.tensor_type.elem_type for one in onnx.load(path).graph.input}
    found = run(path, **{key: new[key].astype(onnx.helper.tensor_dtype_to_np_dtype(kinds[key])) for key in new})
    assert_allclose(found["v"], [[0, 0, 1], [-(2**0.5), 1, 0]], atol=1e-6)
    assert_array_equal(found["d"], [2, -1])
    (tmp_path / "new.csv").write_text("age,dose,city\n,2,\n0,,Oslo\n")
    assert_allclose(found["v"], estimator.predict(tmp_path / "new.csv", keys="v")["v"], atol=1e-6)


def test_the_order_of_a_tables_columns_is_in_the_file(path):
    table = fe.dataset.NumpyDataset({"x": pd.DataFrame({"weight": [1.0, 2], "age": [3.0, 4]})})
    passing(table, [pixel.Minmax("x", "v")]).export(path, keys="v")
    metadata = {entry.key: json.loads(entry.value) for entry in onnx.load(path).metadata_props}
    assert metadata["columns"] == {"x": ["weight", "age"]}


def test_class_names_are_counted_against_the_scores_alone(path):
    estimator = untrained(network=lambda model: [ModelOp(model, "x", "z"), tensorop.Argmax("z", "label", axis=1)])
    names = list("abcdefgh"[: by_hand(X).shape[1]])
    with pytest.raises(ValueError, match="class_names has 1 names"):
        estimator.export(path, class_names=names[:1])
    metadata = onnx.load(estimator.export(path, keys="label", class_names=names)).metadata_props
    assert {entry.key: json.loads(entry.value) for entry in metadata}["class_names"] == names


def test_an_attribute_counts_only_if_the_op_reads_it():
    binarize, to_float = pixel.Binarize(0.5, "x", "x"), pixel.ToFloat("x", "x", max_value=2)
    binarize.threshold, to_float.max_value = 0.7, 4
    for op, expected in ((binarize, [[0, 1]]), (to_float, [[0.3, 0.4]])):
        batch = np.float32([[0.6, 0.8]])
        assert_allclose(op.forward_batch([batch], {"mode": "infer"})[0], expected)
        assert_allclose(converted(op, "float32", (None, 2))[0]({"x": batch})["x.out"], expected)


def test_a_word_for_a_gap_is_the_missing_category_beside_numbers(path):
    passing({"grade": np.array(["1", "x", "NA", ""])}, [Columns(categorical="grade", outputs="v")]).export(
        path, keys="v"
    )
    found = run(path, grade=np.array(["1", " NA", "#N/A n/a", "", "nah"], object))["v"]
    assert_array_equal(found, [[1, 0, 0], *[[0, 0, 1]] * 3, [0, 0, 0]])


def test_a_column_of_whole_numbers_takes_gaps_and_fractions(path):
    table = {"visits": np.array([1, 3, 1, 3]), "code": np.array([1, 2, 1, 2]) + 2**60}
    passing(table, [Columns("visits", "code", "v")]).export(path, keys="v")
    found = run(path, visits=np.array([np.nan, 2.5]), code=np.array([2, 3]) + 2**60)["v"]
    assert_array_equal(found, [[0, 0, 1], [0.5, 0, 0]])


def test_the_threshold_that_was_chosen_on_the_eval_data_is_exported(framework, path):
    x = np.random.default_rng(1).normal(size=(60, 3)).astype("f4")
    data, model = {"x": x, "y": np.arange(60) % 3}, mlp(framework)
    ops = [ModelOp(model, "x", "y_pred"), CrossEntropy(("y_pred", "y"), "ce", from_logits=True), UpdateOp(model, "ce")]
    pipeline = fe.Pipeline(data, eval_data=data, batch_size=20, num_process=0)
    chosen = ChooseThreshold("y", "y_pred", sensitivity=0.9, positive=2)
    estimator = fe.Estimator(pipeline, fe.Network(ops), 1, traces=chosen)
    estimator.fit(verbose=0)
    found = run(estimator.export(path), x=x)
    assert_array_equal(found["y_pred_decision"], estimator.predict(x)["y_pred_decision"])
    assert (found["y_pred_decision"][2::3] == 2).mean() >= 0.9 > (found["y_pred"].argmax(1)[2::3] == 2).mean()


def test_a_calibrator_is_stored_without_its_file(tmp_path):
    rng = np.random.default_rng(0)
    scores = rng.dirichlet([0.3] * 3, 300).astype("f4")
    fit_calibrator(rng.random((300, 3)) < scores, scores, 8).save(tmp_path / "curves.json")
    op = pixel.Calibrate("x", "x", tmp_path / "curves.json")
    scores[0] = 0, 1, 0
    expected, (function, _) = op.forward_batch([scores], {})[0], converted(op, "float32", (None, 3))
    (tmp_path / "curves.json").unlink()
    assert_array_equal(function({"x": scores})["x.out"], expected, strict=True)
    with pytest.raises(Exception, match="Calibrate takes probabilities"):
        function({"x": scores * 2})


RARELY = Sometimes(tensorop.LambdaOp(doubled, "x", "x", mode="infer"), prob=0.01)


class Brighter(pixel.ToFloat):
    pass


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"ops": [Shift(1, "x", "x")]}, r"Shift \(pipeline op 1\)"),
        ({"ops": [Brighter("x", "x")]}, "Brighter"),
        ({"ops": [Batch(collate_fn=lambda rows: {"x": np.stack([row["x"] for row in rows])})]}, "collate_fn"),
        ({"network": lambda model: [RARELY, ModelOp(model, "x", "y_pred")]}, "Sometimes .* it is random"),
        ({"pops": LambdaOp(doubled, "y_pred", "twice")}, "LambdaOp .*fe.op.tensorop has Softmax, Sigmoid"),
        ({"slicers": AxisSlicer(slice="x", unslice="y_pred", axis=0)}, "AxisSlicer"),
    ],
)
def test_what_cannot_be_converted_is_refused_by_name(options, named, path):
    with pytest.raises(fe.GraphError, match=f"Cannot export .*{named}"):
        untrained(**options).export(path)
    assert not path.parent.exists()


@pytest.mark.parametrize(("dtype", "flag"), [("uint8", "bicubic"), ("uint16", "bilinear"), ("float32", "lanczos")])
def test_a_resize_that_cannot_be_matched_is_refused(dtype, flag, path):
    estimator = passing({"x": noise(4, 9, 9, 3, dtype=dtype)}, [geometric.Resize(6, 6, flag, image_in="x")])
    with pytest.raises(fe.GraphError, match=f"Cannot export Resize .* {dtype} images cannot be matched"):
        estimator.export(path, keys="x")


def test_another_opencv_is_noticed_even_if_the_examples_need_no_resize(path, monkeypatch):
    real = cv2.resize
    monkeypatch.setattr(cv2, "resize", lambda image, size, **_: real(image, size, interpolation=cv2.INTER_LINEAR_EXACT))
    estimator = passing({"x": noise(4, 9, 9, 3)}, [geometric.Resize(9, 9, image_in="x"), pixel.Normalize("x", "x")])
    with pytest.raises(fe.GraphError, match="Nothing was exported, since in ONNX the ops Resize"):
        estimator.export(path, keys="x")
    assert not path.parent.exists()


def test_a_tensor_op_that_leaves_its_framework_is_refused_by_name(framework, path):
    def network(model):
        outside = tensorop.LambdaOp(lambda x: fe.backend.to_tensor(np.sort(x.numpy()), framework), "x", "x")
        return [outside, ModelOp(model, "x", "y_pred")]

    with pytest.raises(fe.GraphError, match=r"Cannot export LambdaOp \(network op 1\) to ONNX"):
        untrained(framework, network=network).export(path)
    assert not path.parent.exists()


def test_a_file_that_would_predict_differently_does_not_replace_the_old_one(path):
    path.parent.mkdir()
    path.write_bytes(b"old")
    shaken = tensorop.LambdaOp(lambda y: y + float(np.random.rand()), "y_pred", "y_pred")
    with pytest.raises(fe.GraphError, match="Nothing was exported, since the ONNX file would predict differently"):
        untrained("tf", network=lambda model: [ModelOp(model, "x", "y_pred"), shaken]).export(path)
    assert [(file.name, file.read_bytes()) for file in path.parent.iterdir()] == [("model.onnx", b"old")]


@pytest.mark.parametrize("module", ["onnx", "onnxruntime", "onnxscript"])
def test_the_extra_is_named_when_it_is_missing(module, path, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ModuleNotFoundError, match=rf"needs {module}, .*\[onnx\]"):
        untrained().export(path)
