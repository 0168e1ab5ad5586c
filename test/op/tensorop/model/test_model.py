import numpy as np
import pytest
from tiny import ENGINES, batches, estimator, mlp, native_mlp, regression, weights

import fe
from fe.op.tensorop.model import ModelOp, UpdateOp
from fe.util import to_number


def outputs(op, batch, mode="train", eager=False):
    return {key: to_number(value) for key, value in fe.Network(op).transform(batch, mode, eager=eager).items()}


def wrap(framework, forward):
    """A model without weights whose `forward` or `call` is the given function."""
    if framework == "torch":
        import torch

        return fe.build(type("Net", (torch.nn.Module,), {"forward": forward}), None)
    import keras

    return fe.build(type("Net", (keras.Model,), {"call": forward}), None)


@ENGINES
def test_training_behaviour_needs_train_mode_and_trainable(framework, eager):
    model, batch = mlp(framework, norm=True, dropout=0.5), batches(1)[0]
    before = weights(model)
    calm = outputs(ModelOp(model, "x", "p"), batch, "eval", eager)["p"]
    np.testing.assert_array_equal(outputs(ModelOp(model, "x", "p", trainable=False), batch, "train", eager)["p"], calm)
    np.testing.assert_array_equal(weights(model), before)
    assert not np.allclose(outputs(ModelOp(model, "x", "p"), batch, "train", eager)["p"], calm)
    assert not np.array_equal(weights(model), before)


@pytest.mark.parametrize(
    ("forward", "inputs", "keys"),
    [
        (lambda self, a, b: (a + b, a - b), ("x", "y"), ("sum", "gap")),
        (lambda self, both: [both[0] + both[1], both[0] - both[1]], ("x", "y"), ("sum", "gap")),
        (lambda self, b, a: {"gap": a - b, "other": a, "sum": a + b}, {"a": "x", "b": "y"}, ("sum", "gap")),
        (lambda self, a, b: {"minus": a - b, "plus": a + b}, ("x", "y"), {"plus": "sum", "minus": "gap"}),
    ],
)
def test_several_inputs_and_outputs(framework, forward, inputs, keys):
    batch = batches(1)[0]
    found = outputs(ModelOp(wrap(framework, forward), inputs, keys), batch)
    np.testing.assert_array_equal([found["sum"], found["gap"]], [batch["x"] + batch["y"], batch["x"] - batch["y"]])


def test_a_functional_keras_model_takes_inputs_by_position_or_name():
    import keras

    a, b = keras.Input((3,), name="a"), keras.Input((3,), name="b")
    batch = batches(1)[0]
    for structure, inputs in (([a, b], ("x", "y")), ({"a": a, "b": b}, {"b": "y", "a": "x"})):
        model = fe.build(lambda structure=structure: keras.Model(structure, a - b), None)
        np.testing.assert_array_equal(outputs(ModelOp(model, inputs, "p"), batch)["p"], batch["x"] - batch["y"])


@ENGINES
def test_intermediate_layers(framework, eager):
    model, batch = mlp(framework), batches(1)[0]
    name = "1" if framework == "torch" else model.layers[1].name
    found = outputs(ModelOp(model, "x", ("p", "first", "hidden"), intermediate_layers=[0, name]), batch, eager=eager)
    values = weights(model)
    first = batch["x"] @ values[:12].reshape(3, 4) + values[12:16]
    np.testing.assert_allclose([found["first"], found["hidden"]], [first, np.tanh(first)], atol=1e-6)
    with pytest.raises(ValueError, match=f"Did you mean '{name}'"):
        ModelOp(model, "x", ("p", "h"), intermediate_layers=name + "_")


def test_an_in_place_activation_does_not_change_a_tapped_output():
    import torch

    model = fe.build(lambda: torch.nn.Sequential(torch.nn.Linear(3, 20), torch.nn.ReLU(inplace=True)), None)
    assert outputs(ModelOp(model, "x", ("p", "h"), intermediate_layers=model[0]), batches(1)[0])["h"].min() < 0


def test_batches_take_the_models_float_type():
    batch = {"x": np.ones((2, 3))}
    assert outputs(ModelOp(mlp("torch"), "x", "p"), batch)["p"].dtype == np.float32
    double = fe.build(lambda: native_mlp("torch").double(), None)
    assert outputs(ModelOp(double, "x", "p"), {"x": batch["x"].astype("f4")})["p"].dtype == np.float64


@pytest.mark.parametrize("warmup", [True, False])
def test_a_model_that_makes_its_weights_in_its_first_call(framework, warmup):
    def lazy():
        if framework == "torch":
            import torch

            return torch.nn.Sequential(torch.nn.LazyBatchNorm1d(momentum=0.5), torch.nn.LazyLinear(3))
        import keras

        class Net(keras.Model):
            def __init__(self):
                super().__init__()
                self.norm, self.dense = keras.layers.BatchNormalization(momentum=0.5), keras.layers.Dense(3)

            def call(self, x, training=False):
                return self.dense(self.norm(x, training=training))

        return Net()

    model, rows = fe.build(lazy, "adam"), batches(1)
    estimator(regression(model, merge_grad=2), rows).fit(warmup=warmup, verbose=0)
    mean = model[0].running_mean if framework == "torch" else model.norm.moving_mean
    np.testing.assert_allclose(to_number(mean), rows[0]["x"].mean(axis=0) / 2, atol=1e-6)


def test_a_variable_that_keras_does_not_track_is_refused():
    import tensorflow as tf

    gain = tf.Variable(1.0, name="gain")
    with pytest.raises(fe.GraphError, match="does not track.*gain"):
        estimator([ModelOp(wrap("tf", lambda self, x: x * gain), "x", "p")]).check()


def test_a_model_must_come_from_build(framework):
    with pytest.raises(TypeError, match=r"needs a model from fe\.build"):
        ModelOp(native_mlp(framework), "x", "p")
    with pytest.raises(ValueError, match="has no optimizer"):
        UpdateOp(fe.build(lambda: native_mlp(framework), None), "mse")


def test_a_hugging_face_model_trains_with_keyword_inputs_and_a_structured_output():
    transformers = pytest.importorskip("transformers")
    config = transformers.DistilBertConfig(vocab_size=9, dim=8, n_layers=1, n_heads=2, hidden_dim=8)
    fe.enable_deterministic(0)
    model = fe.build(
        lambda: transformers.DistilBertForSequenceClassification(config), "adam", mixed_precision="bfloat16"
    )
    inputs = {"input_ids": "x", "attention_mask": "mask", "labels": "y"}
    ops = [ModelOp(model, inputs, {"loss": "ce", "logits": "y_pred"}), UpdateOp(model, "ce")]
    batch = {"x": np.array([[1, 2, 0], [3, 4, 5]]), "mask": np.array([[1, 1, 0], [1, 1, 1]]), "y": np.array([0, 1])}
    network = fe.Network(ops)
    network.transform([batch] * 80, "train")
    result = network.transform(batch, "eval")
    assert float(result["ce"]) < 0.6
    assert result["y_pred"].numpy().argmax(axis=1).tolist() == [0, 1]
