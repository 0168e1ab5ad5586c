# %% [markdown]
# # Reports
#
# Two traces write for those who must trust your model. `Traceability` records what a run was made of, and `TestReport`
# whether the result meets its requirements. Each writes HTML, PDF and JSON.

# %%
import json
from pathlib import Path

import numpy as np
from torch import nn

import fe
from fe.dataset.data import breast_cancer
from fe.op.tensorop.loss import CrossEntropy
from fe.op.tensorop.model import ModelOp, UpdateOp
from fe.trace.io import BestModelSaver, ModelCard, TestCase, TestReport, Traceability
from fe.trace.metric import Accuracy

fe.enable_deterministic(0)
train_data, test_data = breast_cancer.load_data()  # "y" is 0 for malignant and 1 for benign.
test_data["size"] = np.where(test_data["x"][:, 0] < 14, "small", "large")  # Derived from the mean radius.

# %% [markdown]
# ## Requirements as code
#
# The parameter names of a case's function are keys. A case judges either the whole test or each sample, and with `by`
# it must hold in every subgroup too. The last one here asks too much, on purpose.

# %%
cases = [
    TestCase("Accuracy is above 90% at either size", lambda accuracy: accuracy > 0.9, by="size"),
    TestCase("Every sample is right with 99% confidence", lambda y, p: p[np.arange(len(y)), y] > 0.99, aggregate=False),
]
card = ModelCard(
    intended_use="A tutorial.",
    limitations="Not for diagnosis.",
    label_provenance="The Wisconsin diagnostic data set's own labels.",
)

model = fe.build(lambda: nn.Sequential(nn.BatchNorm1d(30), nn.Linear(30, 2), nn.Softmax(1)), "rmsprop")
estimator = fe.Estimator(
    fe.Pipeline(train_data, test_data=test_data, batch_size=32, validation_split=0.2),
    fe.Network([ModelOp(model, "x", "p"), CrossEntropy(("p", "y"), "ce"), UpdateOp(model, "ce")]),
    epochs=5,
    traces=[
        Accuracy("y", "p"),
        BestModelSaver(model, "runs/reports/weights", load_best_final=True),
        Traceability("runs/reports/run", card=card),
        TestReport(cases, "runs/reports/test", "Breast cancer"),
    ],
)
summary = estimator.fit("tutorial", verbose=2)

# %% [markdown]
# ## Test
#
# With `strict=True` a failed case raises, once the report is written. That makes it a gate for a release.

# %%
try:
    estimator.test(strict=True, verbose=2)
except fe.CriteriaError as error:
    print(error)

# %% [markdown]
# Now open `runs/reports/test/test_report.html` and `runs/reports/run/report.html`. Programs read the JSON beside them.
# Each result has a bootstrap interval, which shows how little 114 samples can prove.

# %%
by_size, confident = json.loads(Path("runs/reports/test/test_report.json").read_text())["cases"]
for group in by_size["subgroups"]:
    low, high = group["values"]["accuracy"]["interval"]
    print(f"{group['name']}: {group['samples']} samples, accuracy between {low:.0%} and {high:.0%}")
assert by_size["passed"] and not confident["passed"]

# %% [markdown]
# ## Verify
#
# The record holds hashes of the saved weights, any data files and, for a script, the code. `fe verify FOLDER` checks
# them, and exits with 1 on a difference. Let us swap the saved weights for something else.

# %%
assert fe.cli.main(["verify", "runs/reports/run"]) == 0

# %%
next(Path("runs/reports/weights").glob("*.pt")).write_bytes(b"something else")
assert fe.cli.main(["verify", "runs/reports/run"]) == 1

# %% [markdown]
# For a script, `fe verify --rerun` trains again and compares the final weights, and `fe diff` tells two runs apart.
# The manual covers those and the [leakage check](../docs/reports.md), and [test reports](../docs/test-reports.md).
#
# Next: [speed](10_speed.py).
