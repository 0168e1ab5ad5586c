"""An `optimizer_fn` that asks for the names of the weights."""

import numpy as np
import pytest
import tiny

from fe.backend import update_model
from fe.backend._dispatch import handle_of
from fe.trace.io import RestoreWizard


def test_weights_can_be_kept_from_decay_by_name(framework):
    def on_torch(named_parameters):
        import torch

        groups = [{"params": [p], "weight_decay": 0.0 if "bias" in name else 0.5} for name, p in named_parameters]
        return torch.optim.AdamW(groups, 1.0)

    def on_keras(named_parameters):
        import keras

        optimizer = keras.optimizers.AdamW(1.0, weight_decay=0.5)
        optimizer.exclude_from_weight_decay([weight for name, weight in named_parameters if "bias" in name])
        return optimizer

    model = tiny.mlp(framework, (3, 3), optimizer=on_torch if framework == "torch" else on_keras)
    before, handle = tiny.weights(model), handle_of(model)
    update_model(model, [0 * value for value in handle.read(handle.trainable())])
    np.testing.assert_allclose(tiny.weights(model), before * np.repeat([0.5, 1], [9, 3]))


def test_a_torch_optimizer_that_holds_the_names_resumes(tmp_path):
    torch = pytest.importorskip("torch")

    def run(epochs, folder):
        model = tiny.mlp("torch", optimizer=lambda named_parameters: torch.optim.Adam(named_parameters))
        tiny.estimator(tiny.regression(model), epochs=epochs, traces=RestoreWizard(tmp_path / folder)).fit(verbose=0)
        assert model.optimizer.param_groups[0]["param_names"] == ["0.weight", "0.bias", "2.weight", "2.bias"]
        return tiny.weights(model).tolist()

    assert run(1, "a") != run(2, "a") == run(2, "b")
