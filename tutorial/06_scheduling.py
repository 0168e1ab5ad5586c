# %% [markdown]
# # Scheduling
#
# Wherever a data set, a batch size, an op, an optimizer or a trace goes, a scheduler can go instead.

# %%
import torch
from torch import nn

import fe
from fe.dataset.data import skl_digits
from fe.op.numpyop.multivariate import Resize, Rotate
from fe.op.numpyop.univariate import ExpandDims, Minmax
from fe.op.tensorop.loss import CrossEntropy
from fe.op.tensorop.model import ModelOp, UpdateOp
from fe.schedule import EpochScheduler, RepeatScheduler, cosine_decay
from fe.summary.logs import visualize_logs
from fe.trace.adapt import LRScheduler
from fe.trace.metric import Accuracy

fe.enable_deterministic(0)

# %% [markdown]
# ## Two schedulers
#
# An `EpochScheduler`'s value holds from its epoch until the next one listed. A `RepeatScheduler` goes round. Epochs
# count from 1, and None means absent.

# %%
for scheduler in (EpochScheduler({2: "a", 4: "b", 6: None}), RepeatScheduler(["a", "b", None])):
    print([scheduler.get_current_value(epoch) for epoch in range(1, 8)])

# %% [markdown]
# ## A curriculum for the data
#
# The images grow in epoch 3, the batches in epoch 5, and the rotation ends before the last epoch.

# %%
pipeline = fe.Pipeline(
    skl_digits.load_data(),
    validation_split=0.2,
    batch_size=EpochScheduler({1: 32, 5: 64}),
    ops=[
        Minmax("x", "x"),
        EpochScheduler({3: Resize(12, 12, image_in="x")}),
        EpochScheduler({1: Rotate(limit=10, image_in="x", mode="train"), 6: None}),
        ExpandDims("x", "x", axis=0),
    ],
)
for epoch in (1, 3, 5):
    print(f"epoch {epoch}:", pipeline.get_results(epoch=epoch)["x"].shape)

# %% [markdown]
# ## Optimizers, rates and traces
#
# Adam starts, and SGD takes over in epoch 5. A rate that changes with every step is the job of the trace
# `LRScheduler`, whose function takes either `step` or `epoch`. It is itself scheduled here, to steer Adam alone.


# %%
def make_model():
    return nn.Sequential(nn.Conv2d(1, 16, 3), nn.ReLU(), nn.AdaptiveMaxPool2d(3), nn.Flatten(), nn.Linear(144, 10))


model = fe.build(
    make_model,
    EpochScheduler({1: "adam", 5: lambda weights: torch.optim.SGD(weights, lr=0.01, momentum=0.9)}),
    model_name="net",
)
network = fe.Network(
    [ModelOp(model, "x", "logits"), CrossEntropy(("logits", "y"), "ce", from_logits=True), UpdateOp(model, "ce")]
)
rise_and_fall = LRScheduler(model, lambda step: cosine_decay(step, 160, init_lr=0.03, start=21, warmup=True))
traces = [
    EpochScheduler({1: rise_and_fall, 5: None}),
    RepeatScheduler([None, Accuracy("y", "logits")]),  # Every second epoch.
]
summary = fe.Estimator(pipeline, network, epochs=6, traces=traces, log_steps=5).fit("curriculum", verbose=2)

assert isinstance(model.current_optimizer, torch.optim.SGD)
visualize_logs(summary, include_metrics={"ce", "accuracy", "net_lr"})

# %% [markdown]
# A mistake in a late epoch does not wait for that epoch. `fit` first tries each distinct combination on one batch.
#
# Next: [debugging](07_debugging.py).
