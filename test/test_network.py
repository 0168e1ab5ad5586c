import gc
import os
import subprocess
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest
from tiny import ENGINES, batches, dataset, mlp, native_mlp, regression, sgd, weights

import fe
from fe.backend import get_lr, load_model, save_model, set_lr
from fe.op import numpyop
from fe.op.tensorop import Delete, LambdaOp, TensorOp
from fe.op.tensorop.meta import Fuse
from fe.op.tensorop.model import ModelOp
from fe.schedule import EpochScheduler
from fe.util import FeInputSpec, to_number

STORED = Path(__file__).parent / "stored" / "weights"


@ENGINES
def test_transform_returns_every_key_and_trains_only_in_train_mode(framework, eager):
    model, batch = mlp(framework), {**batches(1)[0], "name": ["a", "b", "c", "é"]}
    network, before = fe.Network(regression(model)), weights(model)
    assert set(network.transform(batch, "infer", eager=eager)) == {"x", "y", "name", "y_pred"}
    evaluated = network.transform(batch, "eval", eager=eager)
    np.testing.assert_array_equal(weights(model), before)
    trained = network.transform(batch, "train", eager=eager)
    assert trained["mse"].numpy() == evaluated["mse"].numpy() > network.transform(batch, "eval")["mse"].numpy()


def test_transform_takes_tensors_batches_and_pipelines(framework):
    import tensorflow as tf
    import torch

    network, rows = fe.Network(ModelOp(mlp(framework), "x", "p")), batches(2)
    expected = [network.transform(row, "infer")["p"].numpy() for row in rows]
    for convert in (torch.tensor, tf.constant, np.ndarray.tolist):
        np.testing.assert_array_equal(network.transform({"x": convert(rows[0]["x"])}, "infer")["p"], expected[0])
    for several in (iter(rows), fe.Pipeline(test_data=dataset(rows), batch_size=4)):
        np.testing.assert_array_equal([batch["p"] for batch in network.transform(several, "test")], expected)


def test_pops_run_on_numpy_after_the_ops(framework):
    pops = [numpyop.LambdaOp(lambda rows: rows.argmax(-1), "double", "best"), numpyop.Delete("double")]
    network = fe.Network([LambdaOp(lambda x: x * 2, "x", "double"), Delete("x")], pops, framework=framework)
    result = network.transform({"x": np.array([[1.0, 3.0], [4.0, 2.0]])}, "infer")
    assert {key: value.numpy().tolist() for key, value in result.items()} == {"best": [1, 0]}


def test_build_runs_once_for_each_op(framework):
    calls = []

    class Built(TensorOp):
        def build(self, framework, device=None):
            calls.append(framework)

    op = Built("x", "x")
    network = fe.Network([op, Fuse(op), EpochScheduler({2: op}), ModelOp(mlp(framework), "x", "p")])
    network.transform(batches(2), "train", epoch=2)
    assert calls == [framework]


def test_what_a_network_says_of_itself():
    model = mlp("torch")
    network = fe.Network([Fuse(regression(model)), EpochScheduler({2: LambdaOp(abs, "x", "late")})])
    assert (network.models, network.get_loss_keys()) == ({model}, {"mse"})
    assert network.get_all_output_keys("infer", 1) == {"y_pred"}
    assert network.get_all_output_keys("eval", 2) == {"y_pred", "mse", "late"}


def test_ever_changing_shapes_stop_being_traced():
    shapes = []
    network = fe.Network(LambdaOp(lambda x: shapes.append(tuple(x.shape)) or x * 2, "x", "y"), framework="tf")
    for width in range(1, 20):
        assert network.transform({"x": np.ones((2, width))}, "infer")["y"].shape == (2, width)
    assert shapes == [(2, 1), (2, 2), (2, 3), (2, 4), (2, None)]
    static = fe.Network(LambdaOp(lambda x: x * float(x.shape[1]), "x", "y"), framework="tf")
    assert [float(static.transform({"x": np.ones((1, n))}, "infer")["y"][0, 0]) for n in range(1, 8)] == [*range(1, 8)]


def test_a_step_frees_its_tensors_without_the_garbage_collector():
    seen = []
    ops = regression(mlp("torch"))
    network = fe.Network([ops[0], LambdaOp(lambda p: seen.append(weakref.ref(p)), "y_pred"), *ops[1:]])
    gc.disable()
    try:
        network.transform(batches(1)[0], "train")
        assert seen[0]() is None
    finally:
        gc.enable()


RATES = {
    "torch": {"adam": 1e-3, "adamax": 2e-3, "adagrad": 1e-2, "adadelta": 1.0, "rmsprop": 1e-2, "sgd": 1e-2},
    "tf": {"adam": 1e-3, "adamax": 1e-3, "adagrad": 1e-3, "adadelta": 1e-3, "rmsprop": 1e-3, "sgd": 1e-2},
}


def test_optimizers_by_name(framework):
    for name, rate in RATES[framework].items():
        model = mlp(framework, optimizer=name)
        assert (type(model.optimizer).__name__.lower(), get_lr(model)) == (name, pytest.approx(rate))


def test_build_returns_the_native_model_with_few_attributes(framework):
    native = native_mlp(framework)
    before = set(vars(native))
    assert fe.build(lambda: native, "sgd") is native
    assert set(vars(native)) - before <= {"model_name", "optimizer", "current_optimizer", "mixed_precision"}
    assert native.current_optimizer is native.optimizer


def test_a_model_that_is_no_longer_used_is_freed():
    reference = weakref.ref(mlp("torch"))
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda make: (make(), "adam"), "model_fn must be a function"),
        (lambda make: (lambda: None, "adam"), "must return a torch Module"),
        (lambda make: (make, "adan"), "Did you mean 'adam'"),
        (lambda make: (lambda: [make(), make()], "adam"), "optimizer_fn needs 2"),
        (lambda make: (make, lambda a, b: None), "optimizer_fn looks like"),
        (lambda make: (make, "adam", "nowhere"), "no weights file"),
    ],
)
def test_build_explains_bad_arguments(framework, arguments, message):
    with pytest.raises((TypeError, ValueError, FileNotFoundError), match=message):
        fe.build(*arguments(lambda: native_mlp(framework)))


def test_a_new_rate_and_weight_decay_take_effect(framework):
    model = mlp(framework)
    network = fe.Network([*regression(model)[:2], LambdaOp(lambda mse: mse * 0, "mse", "mse"), regression(model)[2]])
    before = weights(model)
    network.transform(batches(1), "train")
    set_lr(model, 0.5, weight_decay=0.2)
    network.transform(batches(1), "train")
    np.testing.assert_allclose(weights(model), before * 0.9, rtol=1e-6)


def trained(framework):
    model = mlp(framework, optimizer=sgd(framework, momentum=0.9))
    fe.Network(regression(model)).transform(batches(3), "train")
    return model


def test_weights_and_optimizer_come_back_from_files(framework, tmp_path):
    """From new files, and from the stored ones of format 1."""
    suffix = {"torch": ".pt", "tf": ".weights.h5"}[framework]
    model = trained(framework)
    assert save_model(model, tmp_path, "mlp", save_optimizer=True) == str(tmp_path / f"mlp{suffix}")
    np.testing.assert_array_equal(
        weights(fe.build(lambda: native_mlp(framework), None, tmp_path / f"mlp{suffix}")), weights(model)
    )
    fe.Network(regression(model)).transform(batches(1), "train")
    for folder in (tmp_path, STORED):
        other = mlp(framework, seed=5, optimizer=sgd(framework, momentum=0.9))
        load_model(other, folder / f"mlp{suffix}", load_optimizer=True)
        fe.Network(regression(other)).transform(batches(1), "train")
        np.testing.assert_allclose(weights(other), weights(model), atol=1e-6)


def test_a_file_that_does_not_fit_changes_nothing(framework, tmp_path):
    path = save_model(mlp(framework, sizes=(3, 4, 5), seed=9), tmp_path)
    model = mlp(framework)
    before = weights(model)
    with pytest.raises((ValueError, RuntimeError), match="While loading"):
        load_model(model, path)
    np.testing.assert_array_equal(weights(model), before)


def test_a_keras_architecture_opens_in_plain_keras(tmp_path):
    import keras

    model = trained("tf")
    save_model(model, tmp_path, "whole", save_architecture=True)
    np.testing.assert_array_equal(weights(keras.saving.load_model(tmp_path / "whole.keras")), weights(model))
    with pytest.raises(ValueError, match="is for Keras models"):
        save_model(mlp("torch"), tmp_path, save_architecture=True)


def test_an_input_spec_keeps_nesting_shapes_and_dtypes(framework):
    from fe.backend import to_tensor

    a, b = to_tensor(np.zeros((2, 3), "f2"), framework), to_tensor(np.zeros(4, "i8"), framework)
    dummy = FeInputSpec({"list": [a, b], "tuple": (b, {"deep": a}), "flag": None}, mlp(framework)).get_dummy_input()
    assert (type(dummy["list"]), type(dummy["tuple"]), dummy["flag"]) == (list, tuple, None)
    for found, like in zip([*dummy["list"], dummy["tuple"][0], dummy["tuple"][1]["deep"]], [a, b, b, a], strict=True):
        assert (type(found), found.shape, found.dtype) == (type(like), like.shape, like.dtype)


def test_an_input_spec_keeps_a_set_of_equal_shapes():
    import torch

    dummy = FeInputSpec({torch.ones(2), torch.ones(2)}, mlp("torch")).get_dummy_input()
    assert type(dummy) is set
    assert [tensor.shape for tensor in dummy] == [(2,), (2,)]


def test_a_model_op_records_the_input_spec_unless_the_user_did(framework):
    model, preset = mlp(framework), mlp(framework)
    preset.fe_input_spec = FeInputSpec(np.zeros((9, 3), "f4"), preset)
    fe.Network([ModelOp(model, "x", "p"), ModelOp(preset, "x", "q")]).transform(batches(1)[0], "infer")
    assert [to_number(m(m.fe_input_spec.get_dummy_input())).shape for m in (model, preset)] == [(4, 3), (9, 3)]


def python(code):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    return subprocess.run(
        [sys.executable, "-c", code], env=environment, check=True, capture_output=True, text=True
    ).stdout


def test_importing_fe_loads_nothing_heavy():
    heavy = {"torch", "tensorflow", "keras", "cv2", "pandas", "sklearn", "matplotlib", "scipy", "pyarrow", "rich"}
    code = "import fe, sys; fe.Estimator, fe.Pipeline, fe.build, fe.enable_deterministic(0); print(*sys.modules)"
    assert not heavy & set(python(code).split())


def test_one_framework_never_loads_the_other_and_is_seeded_even_if_imported_late(framework):
    code = f"""
import fe, sys
from tiny import *
def run():
    fe.enable_deterministic(7)
    package = "pytorch" if {framework!r} == "torch" else "tensorflow"
    lenet = fe.build(lambda: getattr(fe.architecture, package).LeNet(), "adam")
    estimator(regression(mlp({framework!r}))).fit(verbose=0)
    print(lenet.model_name, weights(lenet).sum())
run(), run()
print("torch" in sys.modules, "tensorflow" in sys.modules)
estimator(regression(mlp("tf" if {framework!r} == "torch" else "torch", optimizer="adam"))).fit(verbose=0)
"""
    first, second, loaded = (line.split() for line in python(code).splitlines())
    assert (first[0], second[0]) == ("model", "model2")
    assert first[1] == second[1]
    assert loaded == [str(framework == "torch"), str(framework == "tf")]
