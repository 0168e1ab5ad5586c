import functools
import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import served
from numpy.testing import assert_allclose, assert_array_equal
from served import CLASSES, Shift, X, by_hand, classifier, doubled, pictures, untrained
from tiny import mlp

import fe
from fe._inference.archive import FORMAT
from fe.op import tensorop
from fe.op.numpyop import Batch, LambdaOp
from fe.op.numpyop.meta import Repeat, Sometimes
from fe.op.numpyop.univariate import Calibrate, PadSequence, Tokenize, WordtoId
from fe.op.tensorop.model import ModelOp
from fe.schedule import EpochScheduler
from fe.slicer import AxisSlicer

TESTS = Path(__file__).parents[1]
STORED = TESTS / "stored/bundles"


def close(found, expected):
    assert_allclose(found, expected, rtol=1e-4, atol=1e-5)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.fe"


def with_model(model_fn, data, ops=(), inputs="x", outputs="out", **options):
    model = fe.build(model_fn, None, **options)
    return fe.Estimator(fe.Pipeline(data, batch_size=4, ops=ops), fe.Network(ModelOp(model, inputs, outputs)), 1)


def edited(source, target, name, change):
    """A copy of a bundle with one part changed, as an archive tool would save it."""
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w") as new:
        for member in old.namelist():
            if (content := change(old.read(member)) if member == name else old.read(member)) is not None:
                new.writestr(member, content)
    return target


def test_a_bundle_predicts_a_new_folder_in_another_process_and_directory(framework, tmp_path):
    estimator = classifier(framework, tmp_path / "train")
    expected = estimator.predict(pictures(tmp_path / "there/new", 11, seed=1)).to_pandas()
    assert expected["y_pred"].tolist() == [name.split("/")[0] for name in expected["file"]]
    estimator.export(tmp_path / "there/model.fe")
    (tmp_path / "train").rename(tmp_path / "gone")
    code = "import sys, fe.cli; sys.exit(fe.cli.main(sys.argv[2:]) or sys.argv[1] in sys.modules)"
    other = "torch" if framework == "tf" else "tensorflow"
    result = subprocess.run(
        [sys.executable, "-c", code, other, "predict", "model.fe", "new", "--out", "out.csv", "--batch-size", "5"],
        cwd=tmp_path / "there",
        env={**os.environ, "PYTHONPATH": str(TESTS.parent)},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert (result.returncode, result.stdout) == (0, "Wrote 11 rows to out.csv.\n"), result.stderr
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "there/out.csv"), expected, check_dtype=False, atol=1e-6)


@pytest.mark.parametrize("version", range(1, FORMAT + 1))
def test_a_stored_bundle_of_each_format(framework, version, tmp_path):
    bundle = fe.load(STORED / f"{framework}_format_{version}.fe")
    assert (bundle.framework, bundle.keys, bundle.class_names) == (framework, ["y_pred", "label"], CLASSES)
    assert bundle.inputs == {"x": {"shape": [], "dtype": "str"}}
    found = bundle.predict(pictures(tmp_path, 4, seed=1)).to_pandas()
    pd.testing.assert_frame_equal(
        found, pd.read_csv(STORED / f"{framework}_format_{version}.csv"), check_dtype=False, atol=1e-5
    )


def test_a_bundle_holds_nothing_of_the_data(tmp_path):
    files = []
    for data in (X, X[::-1] * 3):
        fe.enable_deterministic(0)
        estimator = untrained(data={"x": data}, network=lambda _: [ModelOp(mlp("torch", name="m"), "x", "y_pred")])
        files.append(estimator.export(tmp_path / "model.fe").read_bytes())
    assert files[0] == files[1]


def test_damage_anywhere_is_refused_by_name_or_harmless(path):
    whole = (STORED / "torch_format_1.fe").read_bytes()
    pixels = np.full((1, 8, 8, 3), 90, np.uint8)
    expected = fe.load(STORED / "torch_format_1.fe").predict(pixels)["y_pred"]
    for length in (0, 2, 100, len(whole) // 2, len(whole) - 1):
        path.write_bytes(whole[:length])
        with pytest.raises(fe.DataError, match="model.fe is damaged"):
            fe.load(path)
    refused = 0
    for at in [*range(0, len(whole), 211), *range(len(whole) - 300, len(whole), 3)]:
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 0x55]) + whole[at + 1 :])
        try:
            assert_array_equal(fe.load(path).predict(pixels)["y_pred"], expected)
        except fe.DataError as error:
            refused += 1
            assert "model.fe" in str(error)
    assert refused > len(whole) // 211


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("bundle.json", lambda text: text.replace(b'"format_version": 1', b'"format_version": 3'), "format 3.*Upgrade"),
        ("bundle.json", lambda text: text[:50], "is damaged"),
        ("bundle.json", lambda text: None, "is not a bundle"),
        ("bundle.json", lambda text: text.replace(b"scale:Normalize", b"scale:Minmax"), "fails its self-test"),
        ("bundle.json", lambda text: text.replace(b"fe.op.numpyop.univariate.scale:", b"served:"), "trust_code"),
        ("models/0/weights.safetensors", lambda content: None, "cannot be loaded"),
        ("models/0/graphs.json", lambda text: text.replace(b"aten.relu.default", b"print"), "does not run"),
    ],
)
def test_a_bundle_that_was_edited_is_refused(path, name, change, message):
    with pytest.raises(fe.DataError, match=f"model.fe.*{message}"):
        fe.load(edited(STORED / "torch_format_1.fe", path, name, change))


def test_users_code_is_imported_only_when_trusted(framework, path, monkeypatch):
    def network(model):
        return [served.Through(model, "x", "y_pred")]

    ops = [
        Shift(np.float32(1), "x", "x"),
        LambdaOp(doubled, "x", "x"),
        LambdaOp(functools.partial(np.maximum, 0), "x", "x"),
    ]
    untrained(framework, ops, network).export(path)
    close(fe.load(path, trust_code=True).predict(X)["y_pred"], 2 * by_hand(np.maximum(0, 2 * (X + 1))))
    monkeypatch.setattr(Shift, "forward", lambda self, data, state: data)
    with pytest.raises(fe.DataError, match="fails its self-test"):
        fe.load(path, trust_code=True)
    monkeypatch.delitem(sys.modules, "served")
    with pytest.raises(fe.DataError, match="served:Shift, served:Through, served:doubled.*trust_code=True"):
        fe.load(path)
    assert "served" not in sys.modules
    monkeypatch.setitem(sys.modules, "served", None)
    with pytest.raises(ImportError, match="model.fe needs code that cannot be imported"):
        fe.load(path, trust_code=True)


def local_op():
    class Local(Shift):
        pass

    return Local(1, "x", "x")


def changed_op():
    op = Shift(1, "x", "x")
    op.by = pd.Series([1, 2, 3])
    return op


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: LambdaOp(lambda x: x, "x", "x"), r"LambdaOp \(pipeline op 1\): a lambda(?s:.*)test_bundle.py"),
        (local_op, "Local is defined inside a function"),
        (
            lambda: type("Mine", (Shift,), {"__module__": "__main__"})(1, "x", "x"),
            "Mine is defined in the running script",
        ),
        (lambda: Shift(pd.Series([1, 2, 3]), "x", "x"), "a Series cannot be stored"),
        (changed_op, "Shift: its attribute 'by' has changed.*Series"),
    ],
)
def test_what_cannot_be_stored_is_refused_by_name_and_the_old_file_stays(path, make, message):
    path.write_text("old")
    with pytest.raises(fe.GraphError, match=message):
        untrained(ops=[make()]).export(path)
    assert [file.read_text() for file in path.parent.iterdir()] == ["old"]


def test_only_the_ops_that_predict_are_stored(path):
    training = LambdaOp(lambda x: x * 9, "x", "x", mode="train")
    inner = [training, EpochScheduler({1: Shift(1, "x", "x"), 5: training})]
    untrained(ops=[training, LambdaOp(lambda y: y, "y", "y"), Repeat(inner, 2)]).export(
        path, class_names={"b": 1, "a": 0, "c": 2}
    )
    bundle = fe.load(path, trust_code=True)
    assert (list(bundle.inputs), bundle.class_names) == (["x"], ["a", "b", "c"])
    close(bundle.predict(X)["y_pred"], by_hand(X + 2))
    with pytest.raises(ValueError, match="class_names has 2 names"):
        untrained().export(path, class_names=["a", "b"])


def test_random_ops_draw_as_they_did(path):
    estimator = untrained(ops=[Sometimes(Shift(1, "x", "x", mode="infer"))])
    fe.enable_deterministic(1)
    expected = estimator.predict(X)["y_pred"]
    assert 0 < np.isclose(expected, by_hand(X), atol=1e-5).all(1).sum() < 10
    estimator.export(path)
    fe.enable_deterministic(2)
    close(fe.load(path, trust_code=True).predict(X, batch_size=3)["y_pred"], expected)


def test_tapped_layers_slicers_and_a_model_that_is_called_twice(framework, path):
    def network(model):
        return [ModelOp(model, "x", ["once", "hidden"], intermediate_layers=0), ModelOp(model, "once", "twice")]

    stack = np.stack([X, -X], 1)
    slicer = AxisSlicer(slice=["x", "y"], unslice=["hidden", "twice"], axis=1)
    estimator = untrained(framework, network=network, data={"x": stack, "y": stack}, slicers=slicer)
    results = fe.load(estimator.export(path)).predict(stack)
    close(results["hidden"], by_hand(stack, hidden=True))
    close(results["twice"], by_hand(by_hand(stack)))


def test_a_calibrator_travels_with_the_bundle(path, tmp_path):
    (file := tmp_path / "calibrator.json").write_bytes(
        (TESTS / "stored/calibrators/calibrator_format_1.json").read_bytes()
    )

    def network(_):
        return [ModelOp(mlp("torch", (3, 4, 2)), "x", "logits"), tensorop.LambdaOp(served.softmax, "logits", "p")]

    estimator = untrained(network=network, pops=Calibrate("p", "calibrated", file))
    expected = estimator.predict(X)["calibrated"]
    estimator.export(path)
    file.unlink()
    close(fe.load(path, trust_code=True).predict(X)["calibrated"], expected)


def test_text_of_any_length_through_a_transformer_with_keywords_and_fields(path):
    import torch

    class Reader(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.mix = torch.nn.Embedding(4, 4), torch.nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
            self.head = torch.nn.Linear(4, 4)
            self.head.weight = self.embed.weight

        def forward(self, ids):
            with torch.no_grad():
                places = torch.arange(ids.shape[1], device=ids.device)[:, None] * torch.tensor([0.1, 0.2, 0.3, 0.4]).to(
                    ids.device
                )
            return {"logits": self.head(self.mix(self.embed(ids) + places).mean(1)), "other": None}

    ops = [Tokenize("x", "x"), WordtoId({"a": 1, "b": 2, "c": 3}, "x", "x"), Batch(pad_value=0)]
    estimator = with_model(Reader, {"x": ["a b", "c b a", "a"]}, ops, {"ids": "x"}, {"logits": "out"})
    texts = ["a b c a b c a", "c", "b b", "a c c", "c"]
    close(fe.load(estimator.export(path)).predict(texts)["out"], estimator.predict(texts)["out"])


def test_a_recurrent_model_and_a_size_that_was_fixed(path):
    import torch

    class Last(torch.nn.LSTM):
        def forward(self, x):
            return super().forward(x[..., None])[0][:, -1]

    estimator = with_model(lambda: Last(1, 2, batch_first=True).double(), {"x": X.astype("f8")})
    bundle = fe.load(estimator.export(path))
    assert_allclose(bundle.predict(X, batch_size=9)["out"], estimator.predict(X)["out"], rtol=1e-5)
    with pytest.raises(fe.DataError, match=r"exported for inputs of shape \(1\.\., 3\), but got \(4, 2\)"):
        bundle.predict(X[:, :2])


def test_channels_last_weights_and_mixed_precision(path):
    import torch

    images = np.random.default_rng(0).random((5, 3, 8, 8), "f4")
    estimator = with_model(
        lambda: served.convnet("torch").to(memory_format=torch.channels_last), {"x": images}, mixed_precision=True
    )
    assert_allclose(fe.load(estimator.export(path)).predict(images)["out"], estimator.predict(images)["out"], atol=0.01)


def test_a_model_that_branches_on_values_is_refused_by_name(path):
    import torch

    class Branching(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x) if x.sum() > 0 else x

    with pytest.raises(fe.GraphError, match="Cannot export model 'fickle'.*must not branch"):
        with_model(lambda: Branching(3, 3), {"x": X}, model_name="fickle").export(path)


def test_keras_models_with_code_of_their_own(path, tmp_path, monkeypatch):
    import keras

    from fe.layers.tensorflow import HadamardCode

    (tmp_path / "own_layers.py").write_text(
        "import keras\n"
        "def squash(x): return keras.ops.tanh(x) / 2\n"
        "class Own(keras.Model):\n"
        "    def __init__(self, width=2, **kwargs):\n"
        "        super().__init__(**kwargs)\n"
        "        self.dense = keras.layers.Dense(width)\n"
        "    def call(self, x): return self.dense(x) * 3\n"
        "class Configured(Own):\n"
        "    def get_config(self): return {**super().get_config(), 'width': self.dense.units}\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    from own_layers import Configured, Own, squash

    def stack(*layers):
        return lambda: keras.Sequential([keras.Input((3,)), *layers])

    for model_fn in (Own, lambda: Configured(5), stack(keras.layers.Dense(2, squash), keras.layers.Lambda(squash))):
        estimator = with_model(model_fn, {"x": X})
        close(fe.load(estimator.export(path), trust_code=True).predict(X)["out"], estimator.predict(X)["out"])
        with pytest.raises(fe.DataError, match="own_layers:"):
            fe.load(path)
    assert fe.load(with_model(stack(HadamardCode(3)), {"x": X}).export(path)).predict(X)["out"].shape == (10, 3)
    with pytest.raises(fe.GraphError, match="Nothing was exported.*get_config"):
        with_model(lambda: Own(5), {"x": X}).export(path)
    with pytest.raises(fe.GraphError, match="in its layer 'twice', a lambda"):
        with_model(stack(keras.layers.Lambda(lambda x: x * 2, name="twice")), {"x": X}).export(path)


def test_an_example_stands_in_for_the_pipelines_data(path):
    estimator = fe.Estimator(
        fe.Pipeline(ops=[PadSequence("x", "x", max_len=3)]), fe.Network(ModelOp(mlp("torch"), "x", "out")), 1
    )
    with pytest.raises(fe.DataError, match="example="):
        estimator.export(path)
    close(fe.load(estimator.export(path, example=X[:1])).predict(X)["out"], by_hand(X))
    assert json.loads(zipfile.ZipFile(path).read("bundle.json"))["inputs"] == {"x": {"shape": [3], "dtype": "float32"}}


def test_built_in_ops_are_stored_by_their_public_names(path, tmp_path):
    classifier("torch", tmp_path / "train").export(path)
    with zipfile.ZipFile(path) as bundle:
        text = b"".join(bundle.read(name) for name in bundle.namelist() if name.endswith(".json")).decode()
    assert '"fe.op.numpyop.univariate:ReadImage"' in text
    assert '"fe.op.tensorop.model:ModelOp"' in text


@pytest.mark.parametrize("name", ["borders", "windows", "padded", "reflection"])
def test_a_bundle_of_format_1_keeps_the_defaults_of_its_release(name):
    """Each was written, with the predictions beside it, by the release of format 1."""
    with np.load(STORED / "defaults_format_1.npz") as stored:
        data, expected = stored[f"{name}_in"], stored[f"{name}_out"]
    data = [np.trim_zeros(row) for row in data] if name == "padded" else data
    close(fe.load(STORED / f"{name}_format_1.fe").predict(data)["out"], expected)
