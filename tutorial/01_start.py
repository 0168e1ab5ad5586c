# %% [markdown]
# # A start in 15 minutes
#
# You will train a classifier of handwritten digits, test it, and export it to a file that works without this notebook.
#
# In `fe`, data travels as a dict of named **keys**. An **op** reads some keys and writes others. An Estimator
# drives this flow:
#
# ```text
# data set -> Pipeline (NumPy ops) -> batch -> Network (tensor ops) -> traces
# ```

# %%
import torch
from torch import nn

import fe
from fe.dataset.data import skl_digits
from fe.op.numpyop.meta import Sometimes
from fe.op.numpyop.multivariate import Rotate
from fe.op.numpyop.univariate import ExpandDims, Minmax
from fe.op.tensorop.loss import CrossEntropy
from fe.op.tensorop.model import ModelOp, UpdateOp
from fe.summary.logs import visualize_logs
from fe.trace.io import BestModelSaver
from fe.trace.metric import Accuracy
from fe.util import BatchDisplay

fe.enable_deterministic(0)

# %% [markdown]
# ## The data
#
# scikit-learn comes with 1,797 small images of digits. A sample has the image under `x` and the label under `y`.
# `split` takes samples out of a data set, and here it keeps the classes in balance.

# %%
train_data = skl_digits.load_data()
eval_data, test_data = train_data.split(0.15, 0.15, stratify="y")
print(train_data.summary())

# %% [markdown]
# ## The Pipeline prepares batches
#
# Its ops run in order. `mode="train"` keeps the rotation away from evaluation and testing.

# %%
pipeline = fe.Pipeline(
    train_data,
    eval_data,
    test_data,
    batch_size=32,
    ops=[
        Minmax(inputs="x", outputs="x"),
        Sometimes(Rotate(limit=10, image_in="x", mode="train")),
        ExpandDims(inputs="x", outputs="x", axis=0),
    ],
)
batch = pipeline.get_results("train")
BatchDisplay(image=batch["x"][:3], text=batch["y"][:3]).show()

# %% [markdown]
# ## The Network takes a step
#
# `fe.build` gives an ordinary torch model a name and an optimizer. The three ops are the forward pass, the loss and
# the update. `UpdateOp` runs only in train mode, so this one list serves for evaluation too.


# %%
def make_model():
    return nn.Sequential(nn.Conv2d(1, 16, 3), nn.ReLU(), nn.Flatten(), nn.Linear(16 * 6 * 6, 10))


model = fe.build(make_model, lambda weights: torch.optim.Adam(weights, lr=5e-3), model_name="digits")
network = fe.Network(
    [
        ModelOp(model, inputs="x", outputs="logits"),
        CrossEntropy(inputs=("logits", "y"), outputs="ce", from_logits=True),
        UpdateOp(model, loss_name="ce"),
    ]
)

# %% [markdown]
# ## Traces watch, and the Estimator runs it all
#
# Traces read and write keys too. `Accuracy` writes `accuracy`, and `BestModelSaver` reads it.

# %%
traces = [
    Accuracy(true_key="y", pred_key="logits"),
    BestModelSaver(model, "runs/start", metric="accuracy", load_best_final=True),
]
estimator = fe.Estimator(pipeline, network, epochs=8, traces=traces, log_steps=20)
summary = estimator.fit("first run")

# %% [markdown]
# `fit` returns what was logged, as `history[mode][key][step]`.

# %%
print(summary.history["eval"]["accuracy"])
visualize_logs(summary, include_metrics={"ce", "accuracy"})

# %% [markdown]
# ## Test
#
# The model now has the weights of its best epoch. The test data has had no say in that choice.

# %%
(accuracy,) = estimator.test().history["test"]["accuracy"].values()
assert accuracy > 0.9

# %% [markdown]
# ## Predict and export
#
# `predict` takes raw samples through the Pipeline and the model. `export` writes both to one file, so that the
# scaling cannot be forgotten in production.

# %%
images, labels = test_data["x"][:8], test_data["y"][:8]
print("predicted:", estimator.predict(images)["logits"].argmax(1))
print("true:     ", labels)

estimator.export("runs/start/digits.fe", class_names=list("0123456789"))
print(fe.load("runs/start/digits.fe").predict(images).to_pandas()["logits"].tolist())

# %% [markdown]
# That is all the structure there is. A GAN or a multi-task model has more ops in the same lists.
#
# Next: [the Pipeline](02_pipeline.py).
