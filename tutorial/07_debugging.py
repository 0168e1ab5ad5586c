# %% [markdown]
# # Debugging
#
# Before step 1, `fit` calls `check`, which follows the keys and takes one batch through each distinct epoch, mode and
# data set. It changes nothing. Let us make some mistakes, and read what it says.

# %%
from contextlib import contextmanager

import numpy as np
from torch import nn

import fe
from fe.dataset.data import skl_digits
from fe.op.numpyop.univariate import Minmax, Reshape
from fe.op.tensorop import LambdaOp, TensorOp
from fe.op.tensorop.loss import CrossEntropy
from fe.op.tensorop.model import ModelOp, UpdateOp
from fe.schedule import EpochScheduler

fe.enable_deterministic(0)
digits = skl_digits.load_data()
prepare = [Minmax("x", "x"), Reshape(64, "x", "x")]
pipeline = fe.Pipeline(digits, batch_size=32, ops=prepare)
model = fe.build(lambda: nn.Linear(64, 10), "adam", model_name="linear")

forward = ModelOp(model, "x", "logits")
loss = CrossEntropy(("logits", "y"), "ce", from_logits=True)
update = UpdateOp(model, "ce")


@contextmanager
def expect(kind):
    """Print the error that the block raises, without its traceback."""
    try:
        yield
    except kind as error:
        print(f"{type(error).__name__}: {error}", *getattr(error, "__notes__", ()), sep="\n")
    else:
        raise AssertionError(f"No {kind.__name__} was raised.")


def check(*ops):
    fe.Estimator(pipeline, fe.Network(ops), epochs=100).check()


# %% [markdown]
# ## A misspelt key

# %%
with expect(fe.GraphError):
    check(forward, CrossEntropy(("logist", "y"), "ce", from_logits=True), update)

# %% [markdown]
# ## A mistake that would wait until epoch 90

# %%
with expect(fe.GraphError):
    check(forward, EpochScheduler({1: loss, 90: None}), update)

# %% [markdown]
# ## Mistakes that would train, badly
#
# Logits are taken for probabilities, and then a loss is cut off from its model.

# %%
with expect(ValueError):
    check(forward, CrossEntropy(("logits", "y"), "ce"), update)

# %%
with expect(fe.GraphError):
    check(forward, LambdaOp(lambda logits: logits.detach(), "logits", "logits"), loss, update)

# %% [markdown]
# ## Looking at values
#
# Take the flow apart with the two `transform` methods.

# %%
batch = pipeline.transform(digits[0], "eval")
result = fe.Network([forward, loss, update]).transform(batch, "eval")
for key, value in result.items():
    print(f"{key:7} {value.dtype!s:14} {tuple(value.shape)!s:8} from {value.min():.2f} to {value.max():.2f}")

# %% [markdown]
# Or put an op into the list that prints, or calls `breakpoint()`. On TensorFlow, use `fit(eager=True)` for that, since
# a traced step runs your Python only once.


# %%
class Peek(TensorOp):
    def forward(self, data, state):
        if not state["warmup"]:
            print(f"epoch {state['epoch']}: the largest logit is {data.max():.2f}")


network = fe.Network([forward, Peek("logits"), loss, update])
summary = fe.Estimator(pipeline, network, epochs=1, max_train_steps_per_epoch=3).fit(verbose=0)

# %% [markdown]
# ## Bad values
#
# No check of one batch finds a NaN deep in the data. It stops the run when it comes, and never reaches the weights.

# %%
digits[1000]["x"] = np.full((8, 8), np.nan)
pipeline = fe.Pipeline(digits, batch_size=32, ops=prepare)

with expect(fe.NonFiniteError):
    fe.Estimator(pipeline, fe.Network([forward, loss, update]), epochs=1).fit(verbose=0)
assert model.weight.isfinite().all()

# %% [markdown]
# To carry on instead, leave such batches out. The history counts them.

# %%
network = fe.Network([forward, loss, UpdateOp(model, "ce", on_nonfinite="skip")])
summary = fe.Estimator(pipeline, network, epochs=2).fit(verbose=2)

# %% [markdown]
# For a script, [`fe check script.py`](../docs/command-line.md#fe-check) does the same checks and prints every op's
# shapes.
#
# Next: [resuming](08_resuming.py).
