# %% [markdown]
# # Resuming
#
# Add a `RestoreWizard`, and running the same code again continues the run, even from the middle of an epoch. It ends
# with the very weights of a run that was never interrupted. We shall crash one and see.

# %%
import tempfile

import torch
from torch import nn

import fe
from fe.dataset.data import skl_digits
from fe.op.numpyop.multivariate import Rotate
from fe.op.numpyop.univariate import Minmax
from fe.op.tensorop.loss import CrossEntropy
from fe.op.tensorop.model import ModelOp, UpdateOp
from fe.trace import Trace
from fe.trace.io import RestoreWizard
from fe.trace.metric import Accuracy

# %% [markdown]
# ## A run with much to remember
#
# It has a random split, shuffling, augmentation, dropout, batch norm and Adam's moments. It also has a trace of our
# own that counts. Plain attributes such as `self.seen` are saved without any help from us.


# %%
class CountSamples(Trace):
    def __init__(self):
        super().__init__(inputs="y", outputs="seen", mode="train")
        self.seen = 0

    def on_batch_end(self, data):
        self.seen += len(data["y"])

    def on_epoch_end(self, data):
        data.write_with_log("seen", self.seen)


class PowerCut(Trace):
    step = None

    def on_batch_begin(self, data):
        if self.system.global_step == PowerCut.step:
            raise ConnectionError(f"The power went out at step {PowerCut.step}.")


def make_model():
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 64), nn.BatchNorm1d(64), nn.Dropout(), nn.Linear(64, 10))


def train(folder, epochs=3, batch_size=32):
    fe.enable_deterministic(0)
    ops = [Minmax("x", "x"), Rotate(limit=10, image_in="x", mode="train")]
    pipeline = fe.Pipeline(skl_digits.load_data(), batch_size=batch_size, validation_split=0.2, ops=ops)
    model = fe.build(make_model, "adam", model_name="net")
    network = fe.Network(
        [ModelOp(model, "x", "logits"), CrossEntropy(("logits", "y"), "ce", from_logits=True), UpdateOp(model, "ce")]
    )
    traces = [Accuracy("y", "logits"), CountSamples(), PowerCut(), RestoreWizard(folder, every_steps=20)]
    summary = fe.Estimator(pipeline, network, epochs, traces=traces, log_steps=None).fit()
    return model.state_dict(), summary.history


weights, history = train(tempfile.mkdtemp())

# %% [markdown]
# ## Crash, and run again
#
# An epoch has 45 steps, so step 70 lies inside the second.

# %%
folder = tempfile.mkdtemp()
PowerCut.step = 70
try:
    train(folder)
except ConnectionError as error:
    print(error)

# %%
PowerCut.step = None
resumed_weights, resumed_history = train(folder)

assert all(torch.equal(weights[name], resumed_weights[name]) for name in weights)
assert resumed_history == history
print("Every bit is the same. Samples seen, by step:", resumed_history["train"]["seen"])

# %% [markdown]
# You need not wait for a crash. On Ctrl-C, or on the SIGTERM that a cluster sends before it takes a machine away, the
# run finishes its step, saves and exits.
#
# ## Train for longer
#
# Raise `epochs`, and only the new ones run.

# %%
_, longer = train(folder, epochs=4)
print(longer["eval"]["accuracy"])

# %% [markdown]
# ## What cannot be resumed
#
# A checkpoint refuses a run that it does not fit, and says what differs.

# %%
try:
    train(folder, epochs=5, batch_size=64)
except fe.CheckpointError as error:
    print(error)

# %% [markdown]
# The manual says [what is saved, and when a resume is exact](../docs/resume.md).
#
# Next: [reports](09_reports.py).
