# %% [markdown]
# # The Network
#
# A Network is what happens to a batch in one step: forward passes, losses and updates, as a list of ops on tensors.

# %%
import keras
from torch import nn

import fe
from fe.backend import reduce_mean
from fe.dataset.data import skl_digits
from fe.op.numpyop.univariate import Minmax, Reshape
from fe.op.tensorop import LambdaOp, TensorOp
from fe.op.tensorop.loss import CrossEntropy, MeanSquaredError
from fe.op.tensorop.model import ModelOp, UpdateOp
from fe.trace.metric import Accuracy

fe.enable_deterministic(0)
ops = [Minmax("x", "x"), Reshape(64, "x", "x")]
pipeline = fe.Pipeline(skl_digits.load_data(), batch_size=32, validation_split=0.2, ops=ops)
batch = pipeline.get_results()

# %% [markdown]
# ## One step at a time
#
# `transform` runs a single step and returns every key. In train mode it updates the weights, so the loss falls.

# %%
model = fe.build(lambda: nn.Linear(64, 10), "adam")
network = fe.Network(
    [
        ModelOp(model, inputs="x", outputs="logits"),
        CrossEntropy(inputs=("logits", "y"), outputs="ce", from_logits=True),
        UpdateOp(model, loss_name="ce"),
    ]
)
print({key: tuple(value.shape) for key, value in network.transform(batch, "eval").items()})

for mode in ("eval", "train"):
    print(mode, [round(float(network.transform(batch, mode)["ce"]), 3) for _ in range(4)])

# %% [markdown]
# ## Your own op
#
# `forward` may call torch or TensorFlow directly. If it keeps to operators and `fe.backend`, it runs on both.


# %%
class Sparsity(TensorOp):
    """The mean size of the activations."""

    def forward(self, data, state):
        return reduce_mean(abs(data))


# %% [markdown]
# ## Several models and losses
#
# An encoder feeds both a classifier and a decoder. Each model has its own `UpdateOp` and the loss of your choice. The
# updates all take their gradients at the weights of the forward pass, as a GAN needs too.


# %%
def train(encoder, head, decoder):
    network = fe.Network(
        [
            ModelOp(encoder, "x", "code"),
            ModelOp(head, "code", "logits"),
            ModelOp(decoder, "code", "x_again"),
            CrossEntropy(("logits", "y"), "ce", from_logits=True),
            MeanSquaredError(("x_again", "x"), "mse"),
            Sparsity("code", "sparsity"),
            LambdaOp(lambda ce, mse, sparsity: ce + mse + 0.01 * sparsity, ("ce", "mse", "sparsity"), "total"),
            UpdateOp(encoder, "total", clip_norm=1.0),
            UpdateOp(head, "ce"),
            UpdateOp(decoder, "mse"),
        ]
    )
    return fe.Estimator(pipeline, network, epochs=4, traces=Accuracy("y", "logits")).fit(verbose=2)


def torch_models():
    return nn.Sequential(nn.Linear(64, 96), nn.ReLU()), nn.Linear(96, 10), nn.Linear(96, 64)


on_torch = train(*fe.build(torch_models, ["adam"] * 3))

# %% [markdown]
# ## The same on TensorFlow
#
# The models decide the framework, and nothing else changes. The step is now traced into one `tf.function`.


# %%
def keras_models():
    shapes = [(64, 96, "relu"), (96, 10, None), (96, 64, None)]
    return [keras.Sequential([keras.Input((n,)), keras.layers.Dense(m, activation)]) for n, m, activation in shapes]


on_tensorflow = train(*fe.build(keras_models, ["adam"] * 3))

for summary in (on_torch, on_tensorflow):
    assert max(summary.history["eval"]["accuracy"].values()) > 0.8

# %% [markdown]
# ## Looking inside a model
#
# `intermediate_layers` writes a layer's output to a key of its own, with no change to the model. `pops` are NumPy ops
# that run after the step.

# %%
model = fe.build(lambda: nn.Sequential(nn.Linear(64, 16), nn.ReLU(), nn.Linear(16, 10)), None)
network = fe.Network(
    ModelOp(model, "x", ["logits", "hidden"], intermediate_layers="1"),
    pops=fe.op.numpyop.LambdaOp(lambda hidden: (hidden == 0).mean(), "hidden", "silent"),
)
print(f"{float(network.transform(batch, 'infer')['silent']):.0%} of the hidden activations are zero")

# %% [markdown]
# The manual has the [Network's options](../docs/network.md), and the [losses and other ops](../docs/tensor-ops.md).
#
# Next: [control ops](04_control_ops.py).
