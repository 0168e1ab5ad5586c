"""What a trace on the first worker changes, and that cannot reach the others, is refused by name."""

import dataclasses
import types
from types import SimpleNamespace

import pytest
import torch
from spread_torch import classifier, table
from tiny import Hook
from torch import nn
from torch.nn.utils import prune

import fe
from fe._engine.workers.changes import Changes


class Configured(nn.Linear):
    def __init__(self):
        super().__init__(4, 3)
        self.config = SimpleNamespace(scale=1.0)


def fit_with(change, of_batch):
    """Train for two steps, with `change` made after each as a trace on the first worker would."""

    def watch(system, data):
        changes = Changes(system, of_batch)
        changes.note()
        change(model)
        changes.news([trace])

    model, trace = fe.build(Configured, "sgd"), Hook(on_batch_end=watch)
    pipeline = fe.Pipeline(table(8), batch_size=4, num_process=0)
    fe.Estimator(pipeline, fe.Network(classifier(model)), 1, traces=trace).fit(verbose=0)


@pytest.mark.parametrize("of_batch", [False, True])
@pytest.mark.parametrize(
    ("change", "what"),
    [
        (lambda model: setattr(model.config, "scale", 2.0), "Configured.config"),
        (lambda model: prune.l1_unstructured(model, "weight", 0.5), "which weights"),
        (lambda model: model.register_forward_hook(lambda layer, inputs, output: 2 * output), "by a hook"),
        (lambda model: model.weight.register_hook(torch.zeros_like), "by a hook"),
    ],
)
def test_it_is_refused(change, what, of_batch):
    with pytest.raises(fe.GraphError, match=f"Hook has changed .*{what}.*every_worker = True"):
        fit_with(change, of_batch)


SETTINGS = types.ModuleType("settings")


@dataclasses.dataclass(slots=True)
class Slotted:
    scale: float = 1.0


class Roundabout(nn.Linear):
    gain = 1.0

    def __init__(self):
        super().__init__(4, 3)
        self.slotted = Slotted()

    def forward(self, x):
        return (x @ self.weight.T + self.bias) * self.gain * self.slotted.scale * SETTINGS.scale


@pytest.mark.parametrize(
    ("change", "what"),
    [
        (lambda model: setattr(Roundabout, "gain", 2.0), "an attribute of the class Roundabout"),
        (lambda model: setattr(model.slotted, "scale", 2.0), "Roundabout.slotted"),
        (lambda model: setattr(SETTINGS, "scale", 2.0), "a global or enclosed variable of Roundabout.forward"),
    ],
)
def test_a_change_is_seen_wherever_a_layer_reads_it_even_late_in_an_epoch(change, what):
    def watch(system, data):
        changes = Changes(system, of_batch=True)
        for step in range(6):
            changes.note()
            if step == 5:
                change(model)
            assert not changes.news([trace])

    Roundabout.gain = SETTINGS.scale = 1.0
    model, trace = fe.build(Roundabout, "sgd"), Hook(on_batch_end=watch)
    pipeline = fe.Pipeline(table(4), batch_size=4, num_process=0)
    with pytest.raises(fe.GraphError, match=f"Hook has changed {what}"):
        fe.Estimator(pipeline, fe.Network(classifier(model)), 1, traces=trace).fit(verbose=0)


def test_hooks_that_only_look_are_called():
    seen = []

    def register(model):
        model.register_forward_hook(lambda *_: seen.append("output"))
        model.weight.register_hook(lambda gradient: seen.append("gradient") or gradient)

    fit_with(register, of_batch=True)
    assert seen == ["output", "gradient"]
