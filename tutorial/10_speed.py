# %% [markdown]
# # Speed
#
# Measure first. A run spends its time waiting for data, in the Network or in traces, and each has its own remedy.

# %%
import keras
import numpy as np
import scipy.ndimage

import fe
from fe.dataset.data import skl_digits
from fe.op.numpyop import LambdaOp
from fe.op.numpyop.multivariate import Resize
from fe.op.numpyop.univariate import Minmax
from fe.op.tensorop.loss import CrossEntropy
from fe.op.tensorop.model import ModelOp, UpdateOp
from fe.util import Timer


def make_estimator(enlarge, batch_size=32, **options):
    fe.enable_deterministic(0)
    pipeline = fe.Pipeline(skl_digits.load_data(), batch_size=batch_size, ops=[Minmax("x", "x"), enlarge])
    layers = [keras.Input((16, 16)), keras.layers.Flatten(), keras.layers.Dense(10, "softmax")]
    model = fe.build(lambda: keras.Sequential(layers), "adam")
    network = fe.Network([ModelOp(model, "x", "y_pred"), CrossEntropy(("y_pred", "y"), "ce"), UpdateOp(model, "ce")])
    return fe.Estimator(pipeline, network, epochs=1, **options), model


# %% [markdown]
# ## Profile
#
# `profile=True` ends the run with a table, the bottleneck and what to do about it. This Pipeline enlarges each image
# with SciPy, one at a time.

# %%
one_by_one = LambdaOp(lambda x: scipy.ndimage.zoom(x, 2), "x", "x")
estimator, _ = make_estimator(one_by_one)
estimator.fit(verbose=0)  # TensorFlow's first step is slow, and would swamp so short a profile.
summary = estimator.fit(verbose=0, profile=True)

# %% [markdown]
# ## Faster data
#
# Built-in ops take a whole batch at once, so prefer them to your own. `benchmark` times a Pipeline by itself.
#
# For an op that has to be slow, the Pipeline starts worker processes by itself once they would pay. `num_process` sets
# their number, and the batches stay the same.

# %%
built_in = Resize(16, 16, image_in="x")
for enlarge in (one_by_one, built_in):
    make_estimator(enlarge)[0].pipeline.benchmark()

# %% [markdown]
# ## Faster steps
#
# With a small model, much of a step is the call from Python. `steps_per_execution` takes several steps in one call.
# Traces still see each batch afterwards, and the weights come out the same.

# %%
weights = []
for steps in (1, 32):
    estimator, model = make_estimator(built_in, batch_size=4, steps_per_execution=steps)
    estimator.fit(verbose=0)
    with Timer(f"steps_per_execution={steps}"):
        estimator.fit(verbose=0)
    weights.append(model.get_weights()[0])

assert np.allclose(*weights, atol=1e-6)

# %% [markdown]
# With a large model, the arithmetic is what counts. Try these, one at a time. The first two change the last digits.
#
# | change | what it does |
# |---|---|
# | `fe.build(..., mixed_precision=True)` | computes in 16 bits, which pays on hardware made for that |
# | `fe.Network(..., compile=True)` | compiles the whole step, after a slow first step |
# | a larger `batch_size` | keeps a GPU busy |
#
# The manual says [what `fe` does by itself](../docs/speed.md), and has [measurements](../docs/figures.md).
#
# Next: [scaling out](11_scaling_out.py).
