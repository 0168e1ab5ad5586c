"""Reports, searches and a run history that release 0.1.0 wrote open and go on."""

import json
import re
import shutil
import sys
from pathlib import Path

import pytest
import tiny
import torch
from unfinished import DONE, SEARCHES, score

from fe.cli import main
from fe.summary._history import read_runs

STORED = Path(__file__).parent / "stored"


@pytest.fixture
def study(tmp_path, monkeypatch):
    monkeypatch.chdir(folder := shutil.copytree(STORED / "reports/study", tmp_path / "study"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "argv", list(sys.argv))
    return folder


@pytest.fixture
def fe_says(capsys):
    def run(*words):
        capsys.readouterr()
        return main(list(words)), "".join(capsys.readouterr())

    return run


def test_a_report_verifies_until_a_file_changes(study, fe_says):
    code, text = fe_says("verify", "out")
    assert code == 0, text
    assert all(line in text for line in ("report: 4 of 4", "code: 1 of 1", "weights: 2 of 2", "data: 2 of 2"))
    (study / "test.csv").write_text("x,y\n0,0\n")
    code, text = fe_says("verify", "out")
    assert (code, "test.csv: changed" in text) == (1, True)


def test_a_report_is_compared_with_a_new_one(study, fe_says):
    assert fe_says("train", "train.py", "--seed", "3", "--lr", "0.2", "--out", "new")[0] == 0
    code, text = fe_says("diff", "out", "new", "--exit-code")
    assert code == 1
    assert re.search(r"SGD\(lr=0.1,.* -> SGD\(lr=0.2,", text) and "final weights" in text
    old, new = (json.loads((study / name / "record.json").read_text()) for name in ("out", "new"))
    assert [entry["fingerprint"] for entry in new["data"]] == [entry["fingerprint"] for entry in old["data"]]
    assert new["models"][0]["initial_weights"] == old["models"][0]["initial_weights"]


def test_a_report_takes_a_further_test_of_its_weights(study, fe_says):
    before = json.loads((study / "out/record.json").read_text())
    code, text = fe_says("test", "train.py")
    assert code == 0, text
    after = json.loads((study / "out/record.json").read_text())
    (test,) = after["evaluations"]
    weight, bias = (value.item() for value in torch.load(study / "out/model_epoch_2.pt").values())
    expected = sum((weight * x + bias - y) ** 2 for x, y in [(0.75, 2.5), (1.5, 4.0)]) / 2
    assert test["metrics"]["mse"] == pytest.approx(expected, rel=1e-5)
    assert test["weights"] == {"model": before["models"][0]["final_weights"]}
    assert all(after[part] == before[part] for part in ("fit", "history", "models", "saved", "data"))
    code, text = fe_says("verify", "out")
    assert code == 0, text


@pytest.mark.parametrize("name", SEARCHES)
def test_a_half_done_search_goes_on(name, tmp_path):
    if name == "optuna":
        pytest.importorskip("optuna")
    stored = json.loads(Path(shutil.copy(STORED / f"searches/{name}.json", tmp_path)).read_text())["trials"]
    calls = []
    resumed = SEARCHES[name](lambda search_idx, **params: calls.append(search_idx) or score(**params))
    resumed.fit(tmp_path)
    trials = resumed.get_search_summary()
    assert len(stored) == DONE < len(trials)
    assert calls == list(range(DONE + 1, len(trials) + 1))
    assert json.loads((tmp_path / f"{name}.json").read_text())["trials"][:DONE] == stored
    if name != "optuna":  # Its draws depend on its version.
        (straight := SEARCHES[name](score)).fit()
        assert trials == straight.get_search_summary()


def test_a_history_takes_a_new_run(tmp_path, monkeypatch):
    database = Path(shutil.copy(STORED / "history/history_format_1.db", tmp_path))
    monkeypatch.setenv("FE_HISTORY", str(database))
    before = read_runs(database)
    tiny.estimator(tiny.regression(tiny.mlp("torch")), tiny.batches(3), epochs=2).fit("new", verbose=0)
    *old, new = sorted(read_runs(database), key=lambda run: run["id"])
    assert old == sorted(before, key=lambda run: run["id"])
    assert [new[name] for name in ("id", "name", "status", "epoch", "step")] == [4, "new", "completed", 2, 6]
