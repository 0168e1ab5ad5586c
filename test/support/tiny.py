"""Small models with known weights, on either framework, and plain loops to compare fe with."""

import itertools

import numpy as np
import pytest

import fe
from fe.dataset import NumpyDataset
from fe.op.tensorop.loss import MeanSquaredError
from fe.op.tensorop.model import ModelOp, UpdateOp
from fe.trace import Trace
from fe.util import get_device, to_number

ENGINES = pytest.mark.parametrize(
    ("framework", "eager"), [("torch", True), ("tf", True), ("tf", False)], ids=["torch", "tf-eager", "tf-graph"]
)
LR = 0.1


def native_mlp(framework, sizes=(3, 4, 3), seed=0, norm=False, dropout=0.0):
    """Dense layers with tanh between them. Equal seeds give equal weights on both frameworks."""
    rng = np.random.default_rng(seed)
    shapes = list(itertools.pairwise(sizes))
    values = [(rng.normal(0, 0.5, shape).astype("f4"), rng.normal(0, 0.1, shape[1]).astype("f4")) for shape in shapes]
    layers = []
    if framework == "torch":
        import torch

        for kernel, bias in values:
            layers += [torch.nn.Tanh()] if layers else []
            layers += [torch.nn.BatchNorm1d(len(kernel))] if norm and layers else []
            layers += [torch.nn.Dropout(dropout)] if dropout and layers else []
            layers.append(torch.nn.Linear(*kernel.shape))
            layers[-1].load_state_dict({"weight": torch.tensor(kernel.T), "bias": torch.tensor(bias)})
        return torch.nn.Sequential(*layers).to(get_device("torch"))
    import keras

    for kernel, _ in values:
        layers += [keras.layers.Activation("tanh")] if layers else []
        layers += [keras.layers.BatchNormalization()] if norm and layers else []
        layers += [keras.layers.Dropout(dropout)] if dropout and layers else []
        layers.append(keras.layers.Dense(kernel.shape[1]))
    model = keras.Sequential([keras.Input(sizes[:1]), *layers])
    for layer, pair in zip([layer for layer in layers if hasattr(layer, "kernel")], values, strict=True):
        layer.set_weights(pair)
    return model


def sgd(framework, lr=LR, momentum=0.0):
    if framework == "torch":
        import torch

        return lambda parameters: torch.optim.SGD(parameters, lr=lr, momentum=momentum)
    import keras

    return lambda: keras.optimizers.SGD(lr, momentum=momentum)


def mlp(framework, sizes=(3, 4, 3), seed=0, optimizer=None, name=None, mixed_precision=False, **layers):
    return fe.build(
        lambda: native_mlp(framework, sizes, seed, **layers),
        optimizer or sgd(framework),
        model_name=name,
        mixed_precision=mixed_precision,
    )


def is_torch(model):
    return hasattr(model, "named_parameters")


def weights(model):
    """All the weights and statistics as one vector, with dense kernels in the same order on both frameworks."""
    if is_torch(model):
        return np.concatenate([to_number(value).T.ravel() for value in model.state_dict().values()]).astype("f8")
    return np.concatenate([value.ravel() for value in model.get_weights()]).astype("f8")


def batches(count=20, size=4, seed=1):
    rng = np.random.default_rng(seed)
    return [{key: rng.normal(size=(size, 3)).astype("f4") for key in "xy"} for _ in range(count)]


def dataset(rows):
    return NumpyDataset({key: np.concatenate([batch[key] for batch in rows]) for key in rows[0]})


def regression(model, **update):
    return [
        ModelOp(model, inputs="x", outputs="y_pred"),
        MeanSquaredError(inputs=("y_pred", "y"), outputs="mse"),
        UpdateOp(model, "mse", **update),
    ]


def estimator(ops, rows=None, epochs=1, with_eval=False, **options):
    """An Estimator that takes `rows` as its batches, in order."""
    rows = rows or batches()
    held_out = dataset(rows) if with_eval else None
    pipeline = fe.Pipeline(dataset(rows), held_out, held_out, len(rows[0]["x"]), num_process=0, shuffle=False)
    return fe.Estimator(pipeline, fe.Network(ops), epochs, **options)


def mean(tensor):
    """The mean, without fe."""
    if hasattr(tensor, "mean"):
        return tensor.mean()
    import tensorflow as tf

    return tf.reduce_mean(tensor)


def plain_step(models, optimizers, losses_fn):
    """One step of a hand-written loop: `losses_fn` gives a loss for each model, and all step from the same weights."""
    if is_torch(models[0]):
        losses = losses_fn()
        for model, optimizer, loss in zip(models, optimizers, losses, strict=True):
            optimizer.zero_grad()
            if loss.requires_grad:
                loss.backward(inputs=list(model.parameters()), retain_graph=True)
        for optimizer in optimizers:
            optimizer.step()
        return losses
    import tensorflow as tf

    with tf.GradientTape(persistent=True) as tape:
        losses = losses_fn()
    found = [
        tape.gradient(loss, [weight.value for weight in model.trainable_weights], unconnected_gradients="zero")
        for model, loss in zip(models, losses, strict=True)
    ]
    for model, optimizer, gradients in zip(models, optimizers, found, strict=True):
        optimizer.apply(gradients, model.trainable_weights)
    return losses


def plain_optimizer(model, **settings):
    return sgd("torch", **settings)(model.parameters()) if is_torch(model) else sgd("tf", **settings)()


def on_device(values):
    """A torch tensor on the device to which `fe.build` moves models."""
    import torch

    return torch.tensor(values, device=get_device("torch"))


def as_tensors(framework, batch):
    if framework == "torch":
        return [on_device(batch[key]) for key in "xy"]
    import tensorflow as tf

    return [tf.constant(batch[key]) for key in "xy"]


class Hook(Trace):
    """Calls the functions given by hook name, with the trace's system and the data."""

    def __init__(self, inputs=None, outputs=None, mode=None, ds_id=None, **hooks):
        super().__init__(inputs, outputs, mode, ds_id)
        for name, fn in hooks.items():
            setattr(self, name, lambda data, fn=fn: fn(self.system, data))
