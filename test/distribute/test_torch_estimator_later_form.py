"""TorchEstimator as RayDP has had it since 0.5, and losses that count. Expected values come from torch and NumPy."""

import copy

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import fe
from fe.distribute import TorchEstimator
from fe.trace import Trace

_draws = np.random.default_rng(0)
X = _draws.normal(size=(40, 3)).astype("f4")
CLASSES = _draws.integers(3, size=40)


def frame(y):
    return pd.DataFrame({"a": X[:, 0], "bc": list(X[:, 1:]), "y": y})


def make(outputs, loss, lr=0.1, **options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, outputs))
    optimizer = torch.optim.SGD(model.parameters(), lr)
    return TorchEstimator(1, model, optimizer, loss, label_column="y", batch_size=16, shuffle=False, **options)


@pytest.mark.parametrize("shapes", [None, [(), (2,)]])
def test_a_model_of_one_argument_gets_the_columns_side_by_side(shapes):
    y = X.sum(1, keepdims=True)
    estimator = make(1, nn.MSELoss(), feature_shapes=shapes, use_ccl=False)
    twin = copy.deepcopy(estimator.get_model()[0])
    optimizer = torch.optim.SGD(twin.parameters(), 0.1)
    for inputs, labels in zip(torch.tensor(X).split(16), torch.tensor(y).split(16), strict=True):
        optimizer.zero_grad()
        nn.functional.mse_loss(twin(inputs), labels).backward()
        optimizer.step()
    estimator.fit(frame(y[:, 0]))
    np.testing.assert_allclose(estimator.predict(frame(0)), twin(torch.tensor(X)).detach(), atol=1e-6)


def test_metrics_by_name_and_as_instances():
    torchmetrics = pytest.importorskip("torchmetrics")
    estimator = make(1, nn.MSELoss(), metrics_name=["MeanAbsoluteError", torchmetrics.MeanSquaredError()])
    (entry,) = estimator.fit(frame(X[:, 0]), frame(X[:, 0]))
    error = np.abs(estimator.predict(frame(0))[:, 0] - X[:, 0]).mean()
    assert entry["val_mean_absolute_error"] == pytest.approx(error, rel=1e-5)
    assert entry["train_mean_squared_error"] == pytest.approx(entry["train_loss"], rel=1e-5)

    config = {"Accuracy": {"task": "multiclass", "num_classes": 3}}
    estimator = make(3, nn.CrossEntropyLoss(), metrics_name="Accuracy", metrics_config=config)
    accuracy = (estimator.predict(frame(0)).argmax(1) == CLASSES).mean()
    assert estimator.evaluate(frame(CLASSES))["val_multiclass_accuracy"] == pytest.approx(accuracy)

    estimator = make(1, nn.BCEWithLogitsLoss(), metrics_name="AUROC", metrics_config={"AUROC": {"task": "binary"}})
    scores = estimator.predict(frame(0))[:, 0]
    ordered = (scores[CLASSES > 0, None] > scores[CLASSES == 0]).mean()
    assert estimator.evaluate(frame(CLASSES.clip(0, 1)))["val_binary_auroc"] == pytest.approx(ordered)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"use_ccl": True}, "use_ccl=False"),
        ({"metrics_name": "MeanAbsoluteErrors"}, "Did you mean 'MeanAbsoluteError'"),
        ({"metrics_name": "Accuracy"}, "go in metrics_config"),
        ({"metrics_name": [3]}, "names of torchmetrics"),
        ({"metrics_name": ["R2Score"] * 2}, "under one name"),
        ({"metrics_config": {"Accuracy": {}}}, "not in metrics_name"),
        ({"feature_types": [torch.float64, torch.float32]}, "one type in feature_types"),
    ],
)
def test_mistakes(options, message):
    pytest.importorskip("torchmetrics")
    with pytest.raises((TypeError, ValueError, fe.GraphError), match=message):
        make(1, nn.MSELoss(), **options).fit(frame(0.0))


class StopAtSecondBatch(Trace):
    def on_batch_end(self, data):
        self.system.stop_training = self.system.global_step == 2


@pytest.mark.parametrize("weight", [None, torch.tensor([1.0, 3.0, 0.2])])
def test_the_loss_of_an_epoch_is_that_of_its_labels_as_one_batch(weight):
    """The last batch has no label at all, for which torch alone gives NaN."""
    y = np.where((np.arange(40) % 16 < np.arange(40) / 2) & (np.arange(40) > 9), -100, CLASSES)
    loss = nn.CrossEntropyLoss(weight)
    estimator = make(3, loss, lr=0)
    logits, labels = torch.tensor(estimator.predict(frame(0))), torch.tensor(y)
    (entry,) = estimator.fit(frame(y), frame(y))
    assert (y[32:] == -100).all()
    assert [entry["train_loss"], entry["val_loss"]] == pytest.approx([loss(logits, labels).item()] * 2, rel=1e-5)
    (entry,) = estimator.fit(frame(y), traces=StopAtSecondBatch())
    assert entry["train_loss"] == pytest.approx(loss(logits[:32], labels[:32]).item(), rel=1e-5)
