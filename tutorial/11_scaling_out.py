# %% [markdown]
# # Scaling out
#
# One argument, `strategy`, spreads a run over several devices or machines. The batch size stays that of the whole
# batch, and each worker takes a share of it. So the run learns what it would have learnt alone, as we shall check.
#
# TensorFlow can split one CPU into two devices, but only before its first use: start from a fresh kernel.

# %%
import keras
import numpy as np
import tensorflow as tf
import torch

import fe
from fe.dataset.data import skl_digits
from fe.op.numpyop.univariate import Minmax, Reshape
from fe.op.tensorop.loss import CrossEntropy
from fe.op.tensorop.model import ModelOp, UpdateOp
from fe.trace.metric import Accuracy

(cpu,) = tf.config.list_physical_devices("CPU")
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)


def train(build, strategy=None):
    fe.enable_deterministic(0)
    ops = [Minmax("x", "x"), Reshape(64, "x", "x")]
    pipeline = fe.Pipeline(skl_digits.load_data(), batch_size=32, validation_split=0.2, ops=ops)
    model = build()
    network = fe.Network(
        [ModelOp(model, "x", "logits"), CrossEntropy(("logits", "y"), "ce", from_logits=True), UpdateOp(model, "ce")]
    )
    fe.Estimator(pipeline, network, epochs=2, traces=Accuracy("y", "logits"), strategy=strategy).fit(verbose=2)
    return model


# %% [markdown]
# ## Several devices, with `tf.distribute`
#
# Pass the strategy as it is. You need no `strategy.scope()`. On a machine with GPUs, `MirroredStrategy()` takes them
# all.


# %%
def keras_model():
    layers = [keras.Input((64,)), keras.layers.Dense(10)]
    return fe.build(lambda: keras.Sequential(layers), lambda: keras.optimizers.SGD(0.5))


alone = train(keras_model)
mirrored = train(keras_model, tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]))

assert np.allclose(alone.get_weights()[0], mirrored.get_weights()[0], atol=1e-5)

# %% [markdown]
# ## Several processes or machines, with Ray
#
# This part needs the `ray` extra. It starts Ray on this machine, which takes a while. Ray opens network ports, so run
# it on a network that you trust. When `fit` returns, the model in this notebook has the trained weights.


# %%
def torch_model():
    return fe.build(lambda: torch.nn.Linear(64, 10), lambda weights: torch.optim.SGD(weights, 0.5))


alone = train(torch_model)
shared = train(torch_model, fe.distribute.Ray(num_workers=2))

assert torch.allclose(alone.weight, shared.weight, atol=1e-5)

# %% [markdown]
# A model this small only gets slower by sharing. It pays once a step takes much longer than the exchange of gradients.
# Batch norm and dropout act on each worker's share, so with those the weights do differ from a lone run's.
#
# The manual covers [clusters, GPUs, `torchrun` and failures](../docs/scale-out.md), and [Spark](../docs/spark.md).
