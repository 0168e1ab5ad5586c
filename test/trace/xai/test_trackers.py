import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tiny import batches, estimator, mlp, regression

from fe import DataError
from fe._plan.duration import Duration
from fe.op.tensorop.loss import MeanSquaredError
from fe.summary import System
from fe.trace.xai import InstanceTracker, LabelTracker
from fe.util import Data


def run(make, epochs, size=3, resume=False):
    """Feed `epochs`, each a dict from ds_id to (keys, values). With `resume`, a new trace takes over at each batch."""
    trace = make()
    system = trace.system = System(None, None, Duration(len(epochs)), None)
    progress = system.engine.progress
    progress.mode = "eval"
    for progress.epoch, epoch in enumerate(epochs, 1):
        progress.step = 10 * system.epoch_idx
        trace.on_epoch_begin(Data())
        for progress.ds_id, (keys, values) in epoch.items():
            for at in range(0, len(keys), size):
                trace.on_batch_end(Data({"k": np.array(keys[at : at + size]), "m": np.array(values[at : at + size])}))
                if resume:
                    state, trace = trace.state_dict(), make()
                    trace.system = system
                    trace.load_state_dict(through_json(state))
                    trace.on_begin(Data())
        trace.on_epoch_end(Data())
    trace.on_end(data := Data())
    assert system.custom_graphs["m_by_k"] == data["m_by_k"]
    return {summary.name: dict(summary.history["eval"]) for summary in data["m_by_k"]}


def through_json(state):
    text = json.dumps(state, default=lambda array: {"array": array.tolist()})
    return json.loads(text, object_hook=lambda found: np.array(found["array"]) if "array" in found else found)


@given(st.lists(st.tuples(st.integers(0, 2), st.floats(-9, 9)), min_size=1), st.integers(1, 5), st.booleans())
def test_label_statistics_match_numpy_at_any_batch_size(pairs, size, resume):
    labels, values = map(np.array, zip(*pairs, strict=True))
    found = run(lambda: LabelTracker("k", "m", bounds=["std", "range", None]), [{"": (labels, values)}], size, resume)
    assert list(found) == sorted(map(str, set(labels)))
    for name, history in found.items():
        own = values[labels == int(name)]
        assert history["m"][10] == pytest.approx(own.mean(), abs=1e-9)
        assert history["m (std)"][10] == pytest.approx(own.mean() + own.std() * np.array([-1, 0, 1]), abs=1e-9)
        assert history["m (range)"][10] == pytest.approx((own.min(), own.mean(), own.max()), abs=1e-9)


def test_labels_are_named_filtered_and_split_by_data_set():
    epoch = {"a": (np.eye(2)[[0, 1, 1]], [9, 1, 2]), "b": (np.eye(2)[[1]], [6])}
    found = run(lambda: LabelTracker("k", "m", {"dog": 1}, None), [epoch])
    assert found == {"dog": {"m": {10: 3}, "m|a": {10: 1.5}, "m|b": {10: 6}}}


@pytest.mark.parametrize("resume", [False, True])
@pytest.mark.parametrize("keys", [[0, 1, 2, 3], list("abcd"), [b"a", b"b", b"c", b"d"]])
def test_instances_are_chosen_by_their_last_value_and_keep_their_whole_history(keys, resume):
    epochs = [{"": (keys, [9, 0, 5, 4])}, {"": (keys[::-1], [3, 0, 8, 2])}]
    found = run(lambda: InstanceTracker("k", "m", 1, 1, [keys[3]]), epochs, resume=resume)
    names = list("0123" if keys[0] == 0 else "abcd")
    assert list(found.items()) == [
        (names[1], {"m": {10: 0, 20: 8}}),
        (names[3], {"m": {10: 4, 20: 3}}),
        (names[2], {"m": {10: 5, 20: 0}}),
    ]


def test_epoch_frequency_and_nan():
    found = run(lambda: InstanceTracker("k", "m", 1, 0, epoch_frequency=2), [{"": ([0, 1], [np.nan, 7])}] * 5)
    assert (list(found), list(found["0"]["m"])) == (["0"], [20, 40])


def test_memory_does_not_grow_with_the_data(monkeypatch):
    monkeypatch.setattr("fe.trace.xai.trackers._CANDIDATES", 4)
    values = np.random.default_rng(0).permutation(500)
    trace = InstanceTracker("k", "m", 2, 1, [values.tolist().index(250)])
    found = run(lambda: trace, [{"": (np.arange(500), values)}])
    assert [history["m"][10] for history in found.values()] == [499, 498, 250, 0]
    assert len(trace.state_dict()["records"][0]["values"]) == 9


def test_trackers_in_a_run(framework):
    rows = [{**batch, "id": np.arange(4) + 4 * number} for number, batch in enumerate(batches(2))]
    ops = [*regression(mlp(framework)), MeanSquaredError(("y_pred", "y"), "each", average_loss=False)]
    run = estimator(
        ops,
        rows,
        2,
        with_eval=True,
        traces=[InstanceTracker("id", "each"), LabelTracker("id", "each", outputs="means")],
    )
    run.fit(verbose=0)
    mse = run.fit(verbose=0).history["eval"]["mse"]
    by_sample, by_label = (
        [s.history["eval"]["each"] for s in run.system.custom_graphs[key]] for key in ("each_by_id", "means")
    )
    assert {step: np.mean([curve[step] for curve in by_sample]) for step in by_sample[0]} == pytest.approx(mse)
    assert {step: np.mean([curve[step].y for curve in by_label]) for step in by_label[0]} == pytest.approx(mse)
    with pytest.raises(DataError, match="average_loss=False"):
        estimator(ops, rows, with_eval=True, traces=LabelTracker("id", "mse")).evaluate(verbose=0)
