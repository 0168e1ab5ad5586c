import math
from types import SimpleNamespace

import numpy as np
import pytest
from steering import Checkpoints, Scripted, fit, make
from tiny import Hook, is_torch, mlp, native_mlp, weights

from fe.trace.io import BestModelSaver, ModelSaver
from fe.util import Data

SUFFIX = {"torch": ".pt", "tf": ".weights.h5"}


def stored(path):
    """The weights in a file, as the framework itself reads them."""
    model = native_mlp("torch" if path.suffix == ".pt" else "tf", seed=9)
    if is_torch(model):
        import torch

        model.load_state_dict(torch.load(path, weights_only=True))
    else:
        model.load_weights(path)
    return weights(model)


def noting(model, seen):
    return Hook(mode="eval", on_epoch_end=lambda *_: seen.append(weights(model)))


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def test_the_newest_saves_are_kept_and_other_files_too(framework, tmp_path):
    model, seen, suffix = mlp(framework, name="m"), [], SUFFIX[framework]
    (tmp_path / f"m_epoch_1{suffix}").write_text("someone's")
    fit(model, [ModelSaver(model, tmp_path, frequency=2, max_to_keep=2), noting(model, seen)], epochs=7)
    assert names(tmp_path) == [f"m_epoch_{epoch}{suffix}" for epoch in (1, 4, 6)]
    np.testing.assert_array_equal(stored(tmp_path / f"m_epoch_4{suffix}"), seen[3])


def test_a_second_fit_and_a_resume_keep_the_same_files(tmp_path):
    model = mlp("torch")
    kept = Checkpoints()
    run = make(model, [ModelSaver(model, tmp_path, max_to_keep=2, weights_name="w.1"), kept], epochs=2)
    run.fit(verbose=0)
    run.fit(verbose=0)
    assert names(tmp_path) == ["w.1_epoch_1.pt", "w.1_epoch_2.pt"]
    fit(model, [ModelSaver(model, tmp_path, max_to_keep=2, weights_name="w.1"), Checkpoints(kept.kept[-1])])
    assert names(tmp_path) == ["w.1_epoch_2.pt", "w.1_epoch_3.pt"]


def test_a_keras_architecture_is_saved_and_removed_with_its_weights(tmp_path):
    import keras

    model = mlp("tf", name="m")
    fit(model, [ModelSaver(model, tmp_path, max_to_keep=1, save_architecture=True)], epochs=2, with_eval=False)
    assert names(tmp_path) == ["m_epoch_2.keras", "m_epoch_2.weights.h5"]
    np.testing.assert_array_equal(weights(keras.saving.load_model(tmp_path / "m_epoch_2.keras")), weights(model))


@pytest.mark.parametrize("saver", [ModelSaver, BestModelSaver])
def test_what_would_stop_a_save_shows_before_step_1(saver, tmp_path):
    model = mlp("torch")
    before = weights(model)
    with pytest.raises(ValueError, match="save_architecture is for Keras"):
        fit(model, [saver(model, tmp_path, save_architecture=True)])
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match="needs a folder that can be written to"):
        fit(model, [saver(model, tmp_path / "file")])
    np.testing.assert_array_equal(weights(model), before)


def test_the_highest_accuracy_is_kept_and_loaded(framework, tmp_path):
    model, seen = mlp(framework, name="m"), []
    saver = BestModelSaver(model, tmp_path, "accuracy", load_best_final=True)
    history = fit(model, [saver, Scripted([math.nan, 0.5, 0.75, 0.75, math.nan]), noting(model, seen)], epochs=5)
    assert names(tmp_path) == [f"m_best_accuracy{SUFFIX[framework]}"]
    np.testing.assert_array_equal(stored(next(tmp_path.iterdir())), seen[2])
    np.testing.assert_array_equal(weights(model), seen[2])
    assert list(history["eval"]["since_best_accuracy"].values()) == [1, 0, 0, 1, 2]
    assert list(history["eval"]["max_accuracy"].values())[1:] == [0.5, 0.75, 0.75, 0.75]


def test_the_default_is_the_lowest_loss_and_evaluate_saves_nothing(tmp_path):
    model = mlp("torch", name="m")
    run = make(model, [saver := BestModelSaver(model, tmp_path)])
    run.evaluate(verbose=0)
    assert names(tmp_path) == []
    history = run.fit(verbose=0).history["eval"]
    assert names(tmp_path) == ["m_best_mse.pt"]
    assert saver.best == min(history["mse"].values()) == history["min_mse"][run.system.global_step]


def test_a_subclass_reads_the_comparison_with_hooks_called_directly(tmp_path):
    model = mlp("torch", name="m")
    saver = BestModelSaver(model, tmp_path, "val/score", save_best_mode="max")
    saver.system = SimpleNamespace()
    for score in (1, 3, 2):
        saver.on_epoch_end(Data({"val/score": np.float32(score)}))
    assert (saver.best, saver.since_best, saver.monitor_op(4, saver.best)) == (3, 1, True)
    assert names(tmp_path) == ["m_best_val_score.pt"]


def test_only_nan_is_pointed_out(tmp_path):
    model = mlp("torch")
    with pytest.warns(UserWarning, match="saved nothing"):
        fit(model, [BestModelSaver(model, tmp_path, "accuracy", load_best_final=True), Scripted([math.nan])], 1)


@pytest.mark.parametrize(("later", "replaced"), [(0.5, False), (0.95, True)])
def test_a_resume_never_replaces_weights_saved_after_its_checkpoint_with_worse(tmp_path, later, replaced):
    def crash(system, data):
        if system.epoch_idx == 3:
            raise KeyboardInterrupt

    def traces(results, hook, resume=None):
        return [BestModelSaver(model, tmp_path, "accuracy"), Scripted(results), hook, Checkpoints(resume)]

    model, path = mlp("torch", name="m"), tmp_path / "m_best_accuracy.pt"
    first = traces([0.1, 0.9], Hook(on_epoch_begin=crash))
    with pytest.raises(KeyboardInterrupt):
        fit(model, first)
    best = stored(path)
    fit(model, traces([0.1, 0.3, later], Hook(), first[-1].after("eval", 1)))
    np.testing.assert_array_equal(stored(path), weights(model) if replaced else best)
    fit(model, traces([0.2], Hook()), epochs=1)  # A new run owes nothing to the old one.
    np.testing.assert_array_equal(stored(path), weights(model))
    assert names(tmp_path) == [path.name, "previous"]
