import json
import math
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import optuna
import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st
from optuna.distributions import FloatDistribution, IntDistribution

import fe
from fe.search import GoldenSection, GridSearch, OptunaSearch, PruneTrial, Search
from fe.summary import ValWithError

STORED = Path(__file__).parents[1] / "stored/searches/search_format_1.json"


def params(search):
    return [trial["param"] for trial in search.get_search_summary()]


def test_a_grid_in_order_with_its_best():
    search = GridSearch(
        lambda search_idx, a, b: {"sum": a + b, "n": search_idx}, {"a": [1, 2, 1], "b": np.array([5, 3])}
    )
    search.fit()
    assert [tuple(each.values()) for each in params(search)] == [(1, 5, 1), (1, 3, 2), (2, 5, 3), (2, 3, 4)]
    best = {"param": {"a": 1, "b": 3, "search_idx": 2}, "result": {"sum": 4, "n": 2}}
    assert search.get_best_results("min", "sum") == best
    assert search.get_best_results("max", "sum")["result"]["sum"] == 7
    with pytest.raises(ValueError, match="no direction"):
        search.get_best_results()
    with pytest.raises(ValueError, match="Name the one to optimize"):
        search.get_best_results("min")


@pytest.mark.parametrize("best_mode", ["min", "max"])
def test_nan_is_never_best(best_mode):
    search = GridSearch(lambda x: x, {"x": [math.nan, 2.0]}, best_mode)
    search.fit()
    assert search.get_best_results()["result"] == {"value": 2.0}


def test_a_subclass_and_tensors_as_results(framework):
    class Twice(Search):
        def _fit(self):
            self.seen = [self.evaluate(a=1, b=2), self.evaluate(b=2, a=1)]

    search = Twice(lambda a, b: tiny.mean(tiny.as_tensors(framework, {"x": [1.0 * a, b], "y": 0})[0]))
    search.fit()
    assert (search.seen, search.search_idx) == ([{"value": 1.5}] * 2, 1)
    assert type(search.seen[0]["value"]) is float


@given(st.integers(-50, 50), st.integers(1, 200), st.floats(0, 1), st.sampled_from(["min", "max"]))
def test_golden_section_finds_the_best_whole_number(low, width, place, best_mode):
    best, sign = low + round(place * width), 1 if best_mode == "min" else -1
    search = GoldenSection(lambda x: sign * abs(x - best - 0.25), low, low + width, 99, best_mode)
    search.fit()
    assert search.get_best_results()["param"]["x"] == best
    assert all(type(each["x"]) is int and low <= each["x"] <= low + width for each in params(search))
    assert search.search_idx <= math.log(width + 2, 1.618) + 2


@given(st.floats(0, 1), st.integers(0, 25))
def test_golden_section_narrows_by_the_golden_ratio(best, max_iter):
    search = GoldenSection(lambda x: abs(x - best), 0, 1, max_iter, "min", integer=False)
    search.fit()
    assert search.search_idx == max_iter + 2
    assert search.get_best_results()["result"]["value"] <= 0.6181 ** (max_iter + 2)


SPACE = {"x": FloatDistribution(-4, 4), "shape": [(1, 2), (3,)]}


@pytest.mark.parametrize(
    "make",
    [
        lambda fn: GridSearch(fn, {"x": np.linspace(0, 1, 7), "shape": [(1, 2), (3,)]}, "min"),
        lambda fn: GoldenSection(fn, -4, 4, 12, "min", integer=False),
        lambda fn: OptunaSearch(fn, SPACE, 14, "min", seed=1),
    ],
    ids=["grid", "golden", "optuna"],
)
def test_a_resumed_search_repeats_nothing_and_ends_the_same(tmp_path, make):
    calls = []

    def eval_fn(search_idx, x, shape=()):
        calls.append(search_idx)
        if calls == list(range(1, 13)):
            raise KeyboardInterrupt
        return (x - 1) ** 2 + len(shape)

    with pytest.raises(KeyboardInterrupt):
        make(eval_fn).fit(tmp_path)
    resumed, straight = make(eval_fn), make(eval_fn)
    resumed.fit(tmp_path)
    assert calls[12:] == [12, 13, 14]
    straight.fit()
    assert resumed.get_search_summary() == straight.get_search_summary()


def test_objects_are_told_apart_in_another_process(tmp_path):
    (tmp_path / "run.py").write_text(
        "from fe.search import GridSearch\n"
        "def naming(text):\n    return lambda: text\n"
        "search = GridSearch(lambda fn: print('called') or fn(), {'fn': [naming('a'), naming('b'), lambda: 'c']})\n"
        "search.fit('out')\n"
        "print([trial['param']['fn']() + trial['result']['value'] for trial in search.get_search_summary()])\n"
    )
    environment = {**os.environ, "PYTHONPATH": str(Path(fe.__file__).parents[1])}
    for calls in (3, 0):
        output = subprocess.check_output([sys.executable, "run.py"], cwd=tmp_path, text=True, env=environment)
        assert (output.count("called"), output.splitlines()[-1]) == (calls, "['aa', 'bb', 'cc']")


def test_a_trial_cannot_change_the_grid(tmp_path):
    search = GridSearch(lambda sizes, k: sizes.pop(), {"sizes": [[1, 2]], "k": [0, 1]})
    search.fit(tmp_path)
    assert [(t["param"]["sizes"], t["result"]["value"]) for t in search.get_search_summary()] == [([1, 2], 2)] * 2


def test_format_1_keeps_types(tmp_path):
    result = {"a": math.inf, "b": ValWithError(0.0, 1.0, 2.0), "c": {1: (2,)}, "d": np.eye(2, dtype="u1"), "$e": None}
    search = GridSearch(lambda x, where: result, {"x": [1, 1.0, True], "where": [Path("data")]}, "max", "a", "stored")
    search.fit(tmp_path / "new")
    assert json.loads((tmp_path / "new" / "stored.json").read_text()) == json.loads(STORED.read_text())
    shutil.copy(STORED, tmp_path / "stored.json")
    loaded = Search(print, "stored")
    loaded.load(tmp_path)
    assert repr(loaded.get_search_summary()) == repr(search.get_search_summary())
    assert loaded.get_best_results()["param"]["search_idx"] == 1


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"kind": "fe se', "not valid JSON"),
        ('{"my": "settings"}', "not the file of a search"),
        ('{"kind": "fe search", "format": 2}', "Upgrade fe"),
        ('{"kind": "fe search", "format": 1, "trials": [{}]}', "damaged"),
    ],
)
def test_another_file_is_left_alone(tmp_path, content, message):
    (tmp_path / "grid_search.json").write_text(content)
    search = GridSearch(lambda x: x, {"x": [1]})
    for action in (search.fit, search.save):
        with pytest.raises(fe.DataError, match=message):
            action(tmp_path)
    assert (tmp_path / "grid_search.json").read_text() == content


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: GridSearch(lambda x: x, {"y": [1]}), r"cannot be called with the parameters \['y'\]"),
        (lambda: GridSearch(lambda x: x, {"x": "adam"}), "Put one value in a list"),
        (lambda: GridSearch(lambda x: x, {"x": []}), "is empty"),
        (lambda: GridSearch(lambda x: x, {"x": [1]}, "best"), "best_mode"),
        (lambda: GridSearch(lambda x: x, {"x": [1]}, name="../up"), "without slashes"),
        (lambda: GridSearch(lambda x: None, {"x": [1]}).fit(), "returned None"),
        (lambda: GridSearch(lambda x: {"loss": x}, {"x": [1]}, "min", "los").fit(), "Did you mean 'loss'"),
        (lambda: GridSearch(lambda x: [x, x], {"x": [1]}, "min").fit(), "must be one number"),
        (lambda: GoldenSection(lambda x: x, 0.001, 0.1, 5, "min"), "integer=False"),
        (lambda: GoldenSection(lambda x: x, 3, 1, 5, "min"), "below x_max"),
        (lambda: OptunaSearch(lambda x: x, {"x": [1]}, 1, "min", pruner="median"), "optuna.pruners"),
        (lambda: PruneTrial("accuracy"), "a parameter called trial"),
    ],
)
def test_mistakes(action, message):
    with pytest.raises((ValueError, TypeError), match=message):
        action()


def test_optuna_learns_from_the_stored_trials():
    search = OptunaSearch(lambda x, shape: -abs(x - 3) - 5 * len(shape), SPACE, 30, "max", seed=0)
    search.fit()
    late = params(search)[-12:]
    assert sum(each["shape"] == (3,) and each["x"] > 2 for each in late) >= 6  # One in eight, at random.


def test_optuna_stops_when_all_is_tried_and_takes_a_changed_space(tmp_path):
    for high, count in ((3, 6), (2, 6), (4, 8)):
        search = OptunaSearch(lambda n, fn: fn(n), {"n": IntDistribution(1, high), "fn": [abs, math.sqrt]}, 50, "max")
        search.fit(tmp_path)
        assert len(params(search)) == count
    assert search.get_best_results()["result"] == {"value": 4}


def test_optuna_s_own_way_to_prune():
    def eval_fn(x):
        if x > 1:
            raise optuna.TrialPruned
        return x

    search = OptunaSearch(eval_fn, {"x": [1, 2]}, 2, "max")
    search.fit()
    assert search.get_best_results()["param"]["x"] == 1


@pytest.mark.parametrize(
    ("best_mode", "pruner"),
    [("min", optuna.pruners.MedianPruner(1)), ("max", optuna.pruners.SuccessiveHalvingPruner(1, 2))],
)
def test_bad_trials_are_pruned_after_a_resume(tmp_path, best_mode, pruner):
    epochs = []

    def eval_fn(search_idx, trial, x):
        model = tiny.mlp("torch", optimizer=tiny.sgd("torch", {1: 0.05, 2: 0.0, 3: 0.1}[search_idx]))
        estimator = tiny.estimator(tiny.regression(model), tiny.batches(3), 3, with_eval=True, traces=PruneTrial(trial))
        losses = list(estimator.fit(verbose=0).history["eval"]["mse"].values())
        epochs.append(len(losses))
        return losses[-1] if best_mode == "min" else -losses[-1]

    for n_trials in (1, 3):
        search = OptunaSearch(eval_fn, {"x": FloatDistribution(0, 1)}, n_trials, best_mode, pruner=pruner)
        search.fit(tmp_path)
    assert epochs == [3, 1, 3]
    assert [trial.get("pruned") for trial in search.get_search_summary()] == [None, True, None]
    assert search.get_best_results()["param"]["search_idx"] == 3
