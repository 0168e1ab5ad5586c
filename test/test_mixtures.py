"""Parts that are listed twice, or put inside one another, keep their meaning."""

import gc
import weakref

import numpy as np
import pytest
import tiny

import fe
from fe.dataset import CombinedDataset, LabeledDirDataset, NumpyDataset, OpDataset
from fe.op import numpyop, tensorop
from fe.op.numpyop import meta as numpy_meta
from fe.op.tensorop import meta as tensor_meta
from fe.op.tensorop.model import ModelOp


def test_an_op_listed_twice_in_one_of_gets_both_its_chances(framework):
    keep, add = tensorop.LambdaOp(lambda x: x, "x", "x"), tensorop.LambdaOp(lambda x: x + 1, "x", "x")
    one_of = tensor_meta.OneOf(add, keep, add, probs=[1, 0, 0])
    network = fe.Network([ModelOp(tiny.mlp(framework), "x", "y"), one_of])
    assert np.all(np.asarray(network.transform({"x": np.zeros((2, 3), "f4")}, "train")["x"]) == 1)
    fe.enable_deterministic(0)
    network = fe.Network(
        [ModelOp(tiny.mlp(framework), "x", "y"), tensor_meta.OneOf(add, keep, add, probs=[0.8, 0.2, 0])]
    )
    draws = [float(network.transform({"x": np.zeros((2, 3), "f4")}, "train")["x"][0, 0]) for _ in range(100)]
    assert 0.65 < np.mean(draws) < 0.95


def test_one_of_runs_no_op_that_has_no_chance(framework):
    ops = [tensorop.LambdaOp(lambda x: x, "x", "x", mode=mode) for mode in ("train", None)]
    network = fe.Network([ModelOp(tiny.mlp(framework), "x", "y"), tensor_meta.OneOf(*ops, probs=[1, 0])])
    with pytest.raises(ValueError, match="chance of 0"):
        network.transform({"x": np.zeros((2, 3), "f4")}, "eval")


@pytest.mark.parametrize(("ops", "meta"), [(numpyop, numpy_meta), (tensorop, tensor_meta)])
def test_rounded_thirds_are_chances_in_a_pipeline_and_a_network(ops, meta):
    assert meta.OneOf(*(ops.LambdaOp(abs, "x", "x") for _ in range(3)), probs=[0.3333] * 3).probs == [0.3333] * 3


def test_combining_keeps_the_class_names_of_the_part_that_has_them(tmp_path):
    for name in ("cat", "dog"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "a.txt").write_text(name)
    combined = CombinedDataset([LabeledDirDataset(tmp_path), NumpyDataset({"x": ["b.txt"], "y": [1]})])
    assert combined.__fe_class_labels__ == {"cat": 0, "dog": 1}


def test_a_filter_inside_a_combined_data_set_is_seen():
    odd = OpDataset(NumpyDataset({"x": np.arange(6)}), [numpyop.RemoveIf(lambda x: x % 2 == 0, inputs="x")], "train")
    pipeline = fe.Pipeline(CombinedDataset([odd, {"x": np.array([7])}]), batch_size=2, shuffle=False, num_process=0)
    with pipeline("train") as loader:
        assert [np.asarray(batch["x"]).tolist() for batch in loader][:2] == [[1, 3], [5, 7]]


def test_a_bundle_tells_keywords_apart_and_frees_its_models(tmp_path):
    import torch

    class Difference(torch.nn.Module):
        def forward(self, a, b):
            return a - b

    model, data = fe.build(Difference, None), {"x": np.arange(8, dtype="f4").reshape(4, 2), "z": np.ones((4, 2), "f4")}
    ops = [ModelOp(model, {"a": "x", "b": "z"}, "one"), ModelOp(model, {"b": "x", "a": "z"}, "other")]
    estimator = fe.Estimator(fe.Pipeline(data, batch_size=2), fe.Network(ops), 1)
    bundle = fe.load(estimator.export(tmp_path / "bundle.fe"))
    results = bundle.predict(data)
    np.testing.assert_array_equal([results["one"], results["other"]], [data["x"] - 1, 1 - data["x"]])
    loaded = [weakref.ref(item) for item in gc.get_objects() if type(item).__name__ == "ExportedModel"]
    del bundle, results
    gc.collect()
    assert any(reference() is None for reference in loaded)
