# %% [markdown]
# # Traces
#
# A trace runs between steps. Metrics, learning-rate schedules, early stopping and logging are all traces.

# %%
import numpy as np
import pandas as pd
from torch import nn

import fe
from fe.dataset.data import breast_cancer
from fe.op.tensorop.loss import CrossEntropy
from fe.op.tensorop.model import ModelOp, UpdateOp
from fe.trace import Trace
from fe.trace.adapt import EarlyStopping
from fe.trace.io import BestModelSaver, CSVLogger
from fe.trace.metric import AUC, Accuracy, ConfusionMatrix, Metric

fe.enable_deterministic(0)
train_data, eval_data = breast_cancer.load_data()  # "y" is 0 for malignant and 1 for benign.


def setup():
    model = fe.build(lambda: nn.Sequential(nn.BatchNorm1d(30), nn.Linear(30, 2), nn.Softmax(1)), "rmsprop")
    ops = [ModelOp(model, "x", "y_pred"), CrossEntropy(("y_pred", "y"), "ce"), UpdateOp(model, "ce")]
    return fe.Pipeline(train_data, eval_data, batch_size=32), fe.Network(ops), model


# %% [markdown]
# ## Built-in traces
#
# Their order in the list does not matter: a trace runs after those whose keys it reads. Nor do you have to say that a
# higher AUC is better, since the metric knows.

# %%
pipeline, network, model = setup()
traces = [
    EarlyStopping("auc", patience=2),
    BestModelSaver(model, "runs/traces", metric="auc"),
    CSVLogger("runs/traces/log.csv"),
    AUC("y", "y_pred"),
    ConfusionMatrix("y", "y_pred", num_classes=2),
]
history = fe.Estimator(pipeline, network, epochs=30, traces=traces).fit(verbose=2).history

*_, matrix = history["eval"]["confusion_matrix"].values()
print(matrix)
print(pd.read_csv("runs/traces/log.csv").query("mode == 'eval'")[["epoch", "ce", "auc"]].tail(3))

# %% [markdown]
# ## Your own metric
#
# Say what a batch adds to the tally, and how the tally becomes a score. The result is then exact for any batch size,
# after a resume, and on several workers.


# %%
class MissedTumours(Metric):
    """The share of malignant samples that are called benign."""

    higher_is_better = False

    def measure(self, data):
        malignant = data["y"].numpy() == 0
        called_benign = data["y_pred"].numpy().argmax(1) == 1
        return {"missed": np.sum(malignant & called_benign), "malignant": np.sum(malignant)}

    def result(self, state):
        return state["missed"] / state["malignant"]


# %% [markdown]
# ## Your own trace
#
# There are six hooks: `on_begin`, `on_epoch_begin`, `on_batch_begin`, `on_batch_end`, `on_epoch_end` and `on_end`.
# `data` holds the keys of that moment, and `self.system` the state of the run. This trace ends it once two other
# traces' results are good enough.


# %%
class GoodEnough(Trace):
    def __init__(self):
        super().__init__(inputs=("accuracy", "missed"), mode="eval")

    def on_epoch_end(self, data):
        if data["accuracy"] > 0.95 and data["missed"] < 0.1:
            print(f"Good enough after {self.system.global_step} steps.")
            self.system.stop_training = True


pipeline, network, model = setup()
traces = [GoodEnough(), Accuracy("y", "y_pred"), MissedTumours(inputs=("y", "y_pred"), outputs="missed")]
estimator = fe.Estimator(pipeline, network, epochs=30, traces=traces)
estimator.fit(verbose=2)
assert estimator.system.epoch_idx < 30

# %% [markdown]
# ## Several data sets
#
# Name them in a dict, and each metric reports `key|name` beside the total. Ops and traces take `ds_id` to act on only
# some of them.

# %%
small = eval_data.split(np.flatnonzero(eval_data["x"][:, 0] < 14))  # The first feature is the mean radius.
by_size = fe.Pipeline(eval_data={"small": small, "large": eval_data}, batch_size=32)
summary = fe.Estimator(by_size, network, epochs=1, traces=Accuracy("y", "y_pred")).evaluate(verbose=2)

# %% [markdown]
# The manual lists all the [traces](../docs/traces.md) and [metrics](../docs/metrics.md).
#
# Next: [scheduling](06_scheduling.py).
