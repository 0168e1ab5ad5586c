# %% [markdown]
# # Control ops
#
# Control ops hold other ops, and run them in a loop or at random. They nest, pass gradients, and compile under
# `tf.function`.

# %%
import numpy as np
import torch
from torch import nn

import fe
from fe.dataset.data import skl_digits
from fe.op.numpyop.univariate import Minmax, Reshape
from fe.op.tensorop import LambdaOp
from fe.op.tensorop.loss import MeanSquaredError
from fe.op.tensorop.meta import Fuse, OneOf, Repeat, While
from fe.op.tensorop.model import ModelOp, UpdateOp

fe.enable_deterministic(0)

# %% [markdown]
# ## Repeat and While
#
# What one pass writes, the next one reads. Here is Heron's way to a square root, in a Network that has no model.

# %%
improve = LambdaOp(lambda root, x: (root + x / root) / 2, inputs=("root", "x"), outputs="root")
start = {"x": np.array([2.0, 9.0, 1e4]), "root": np.ones(3)}

print(fe.Network(Repeat(improve, 3), framework="torch").transform(start, "infer")["root"])

# %% [markdown]
# Three passes are too few for 10,000. A predicate runs the loop for as long as it takes. Its parameter names are keys,
# and it gives one answer for the whole batch. `While` asks before each pass, and `Repeat` after.

# %%
loop = While(improve, lambda root, x: (root**2 / x - 1).abs().max() > 1e-5, max_iter=50)
root = fe.Network(loop, framework="torch").transform(start, "infer")["root"]
print(root)
assert np.allclose(root.numpy(), np.sqrt(start["x"]))

# %% [markdown]
# ## Gradients through a loop
#
# A small model cleans up a damaged digit, and is then given its own result twice more. The loss stands outside the
# loop, so its gradient flows back through all three passes.
#
# `OneOf` picks the damage for each batch. `Fuse` makes one op of several, for another op or a scheduler to hold.

# %%
ops = [Minmax("x", "x"), Reshape(64, "x", "x")]
pipeline = fe.Pipeline(skl_digits.load_data(), batch_size=32, validation_split=0.2, ops=ops)
layers = [nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 64)]
model = fe.build(lambda: nn.Sequential(*layers), lambda weights: torch.optim.Adam(weights, lr=3e-3))

damage = OneOf(
    LambdaOp(lambda x: x + 0.3 * torch.randn_like(x), "x", "guess"),
    LambdaOp(lambda x: x * (torch.rand_like(x) > 0.3), "x", "guess"),
)
refine = Fuse([ModelOp(model, "guess", "change"), LambdaOp(torch.add, ("guess", "change"), "guess")])
network = fe.Network(
    [
        damage,
        MeanSquaredError(("guess", "x"), "before"),
        Repeat(refine, 3),
        MeanSquaredError(("guess", "x"), "after"),
        UpdateOp(model, "after"),
    ]
)
history = fe.Estimator(pipeline, network, epochs=5, monitor_names="before").fit(verbose=2).history["eval"]
last = max(history["after"])
assert history["after"][last] < 0.6 * history["before"][last]

# %% [markdown]
# ## Updates inside a loop
#
# With the `UpdateOp` in the body, each pass is a step of the optimizer. This Network stays with a batch until it has
# learnt it. Such a body must hold the forward pass and the loss too, since values enter and leave a pass detached.

# %%
model = fe.build(lambda: nn.Linear(64, 64), "adam")
body = [
    ModelOp(model, "x", "copy"),
    MeanSquaredError(("copy", "x"), "mse"),
    UpdateOp(model, "mse"),
    LambdaOp(lambda passes: passes + 1, "passes", "passes"),
]
network = fe.Network([LambdaOp(lambda: torch.tensor(0), outputs="passes"), Repeat(body, lambda mse: mse > 0.05, 200)])

for result in network.transform(pipeline.get_results(num_steps=3), "train"):
    print(f"{int(result['passes'])} passes to a loss of {float(result['mse']):.3f}")

# %% [markdown]
# The Pipeline has ops of the same names in `fe.op.numpyop.meta`, which decide for each sample. The manual has
# [the rules](../docs/network.md#control-ops).
#
# Next: [traces](05_traces.py).
