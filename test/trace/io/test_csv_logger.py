import builtins
import csv
import os
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from steering import STEPS, Checkpoints, Scripted, fit, make
from tiny import Hook, batches, estimator, mlp, regression

import fe
from fe.trace.adapt import LRScheduler
from fe.trace.io import BestModelSaver, CSVLogger
from fe.util import Data

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "out" / "log.csv"


def rows_of(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def log_once(path, logs):
    trace, data = CSVLogger(path), Data()
    trace.system = SimpleNamespace(mode="eval", epoch_idx=1, global_step=5)
    data.update(logs)
    trace.on_begin(Data())
    trace.on_epoch_end(data)
    return rows_of(path)[0]


def test_the_table_holds_the_history(framework, path):
    history = fit(mlp(framework), [CSVLogger(path), Scripted([np.array([0.5, -1]), np.arange(3.0)], "f1")], epochs=2)
    table = pd.read_csv(path)
    assert list(table) == ["mode", "epoch", "step", "batch", "ds_id", "mse", "f1_0", "f1_1", "f1_2"]
    steps, evals = table[table.batch.notna()], table[table["mode"] == "eval"]
    assert dict(zip(steps.step, steps.mse, strict=True)) == pytest.approx(history["train"]["mse"])
    assert dict(zip(evals.step, evals.mse, strict=True)) == pytest.approx(history["eval"]["mse"])
    np.testing.assert_array_equal(evals[["f1_0", "f1_1", "f1_2"]], [[0.5, -1, np.nan], [0, 1, 2]])
    means = table[(table["mode"] == "train") & table.batch.isna()]
    np.testing.assert_allclose(means.mse, steps.groupby("epoch").mse.mean(), rtol=1e-6)


def test_chosen_keys_may_exist_in_some_modes_only(path):
    model = mlp("torch", name="m")
    others = [Scripted([1]), LRScheduler(model, lambda epoch: 0.25), BestModelSaver(model, path.parent)]
    fit(model, [CSVLogger(path, ["accuracy", "m_lr", "min_mse"]), *others], epochs=1)
    assert list(rows_of(path)[0])[5:] == ["m_lr", "accuracy", "min_mse"]
    with pytest.warns(UserWarning, match="no column for 'acuracy'.* Did you mean 'accuracy'"):
        fit(model, [CSVLogger(path, "acuracy"), Scripted([1])], epochs=1)


def test_each_sample_gets_a_row(framework, path):
    rows, ids = batches(2, size=2), ["a,b", "=1+1", "é\n", "-4"]
    for number, batch in enumerate(rows):
        batch["id"] = np.array(ids[2 * number : 2 * number + 2])
    writer = Hook("y", on_batch_end=lambda system, data: data.write_per_instance_log("target", data["y"]))
    traces = [CSVLogger(path, instance_id_key="id", mode="test"), writer]
    estimator(regression(mlp(framework)), rows, with_eval=True, traces=traces).test(verbose=0)
    *samples, whole = rows_of(path)
    assert [row["instance_id"] for row in samples] == ["a,b", "'=1+1", "é\n", "-4"]
    found = [[np.float32(row[f"target_{index}"]) for index in range(3)] for row in samples]
    np.testing.assert_array_equal(found, np.concatenate([batch["y"] for batch in rows]))
    assert whole["mse"] and not whole["instance_id"]


def test_a_per_instance_log_of_the_wrong_length_is_refused(path):
    writer = Hook(on_batch_end=lambda system, data: data.write_per_instance_log("flag", [1]))
    with pytest.raises(fe.DataError, match="'flag' has 1 values, but 'x' has 4 ids"):
        fit(mlp("torch"), [CSVLogger(path, instance_id_key="x"), writer])


def test_formulas_become_text_and_numbers_stay(path):
    logs = {"=a": "@b", "c": " +c", "d": "\td", "e": "-1+2", "f": -1.5e-7, "g": -np.inf, "step": -3, "h": np.eye(2)}
    row = log_once(path, logs)
    assert [row[name] for name in ("'=a", "c", "d", "e", "step")] == ["'@b", "' +c", "'\td", "'-1+2", "5"]
    table = pd.read_csv(path, **({} if pd.__version__ >= "3" else {"float_precision": "round_trip"}))
    assert table.loc[0, ["f", "g", "step_value", "h_1_1"]].tolist() == [-1.5e-7, -np.inf, -3, 1]


@given(st.text("=+-@\t\r\n ,;\"'1a.", min_size=1))
def test_any_text_comes_back_inert(tmp_path_factory, text):
    ((name, cell),) = list(log_once(tmp_path_factory.mktemp("csv") / "a.csv", {text: text}).items())[5:]
    assert name == cell and cell in (text, f"'{text}")
    if cell.lstrip().startswith(tuple("=+-@")):
        float(cell)


def test_reruns_replace_their_own_rows(path):
    def run():
        made = make(mlp("torch"), [CSVLogger(path)], epochs=2)
        made.fit(verbose=0)
        made.test(verbose=0)
        return made

    run()
    first = path.read_bytes()
    made = run()
    made.test(verbose=0)
    assert path.read_bytes() == first
    places = [list(row.values())[:4] for row in rows_of(path)]
    path.write_bytes(b"\xef\xbb\xbf" + first)  # As a spreadsheet saves it.
    made.fit(initial_epoch=1, verbose=0)
    made.test(verbose=0)
    assert [list(row.values())[:4] for row in rows_of(path)] == places
    assert path.read_bytes().splitlines()[: STEPS + 3] == first.splitlines()[: STEPS + 3]


@pytest.mark.parametrize(
    "content", [b"name,age\nx,1\n", b"mode,epoch\ntrain,1\n", b"\x00\xff\xfe", b"x" * 200_000], ids=len
)
def test_another_file_is_left_alone(tmp_path, content):
    path = tmp_path / "theirs.csv"
    path.write_bytes(content)
    with pytest.raises(FileExistsError, match="did not write"):
        fit(mlp("torch"), [CSVLogger(path)])
    assert path.read_bytes() == content


def test_a_resume_from_anywhere_gives_the_same_file(path):
    def run(resume=None):
        model = mlp("torch")
        kept = Checkpoints(resume)
        fit(model, [CSVLogger(path), Scripted([1, np.ones(2)]), kept], epochs=2)
        return kept.kept

    states = run()
    expected = path.read_bytes()
    for state in states[:-1]:  # The last is that of a finished run, which changes no file.
        path.write_bytes(expected + b'train,3,7,1,,"0.')  # Rows past the checkpoint, the last of them torn.
        run(state)
        assert path.read_bytes() == expected


def test_a_file_that_has_not_grown_is_not_written_again(tmp_path):
    import tiny

    logger = CSVLogger(tmp_path / "log.csv")
    tiny.estimator(tiny.regression(tiny.mlp("torch")), traces=logger).fit(verbose=0)
    before, copy = logger.filename.stat().st_ino, CSVLogger(logger.filename)
    copy.load_state_dict(logger.state_dict())
    assert (logger.filename.stat().st_ino, copy.state_dict()) == (before, logger.state_dict())


@pytest.fixture
def lock(path, monkeypatch):
    """Makes a trace that has the log locked in some epochs, as Excel does on Windows."""
    locked = [False]

    def refusing(function, at):
        def call(*args, **options):
            if locked[0] and args[at:] and args[at] == path and path.exists():
                raise PermissionError(13, "It is being used by another process")
            return function(*args, **options)

        return call

    def lock(*epochs):
        locked[0] = False
        return Hook(on_epoch_begin=lambda system, _: locked.__setitem__(0, system.epoch_idx in epochs))

    monkeypatch.setattr(builtins, "open", refusing(open, 0))
    monkeypatch.setattr(os, "replace", refusing(os.replace, 1))
    return lock


def places(*paths):
    return [(row["mode"], row["step"], row.get("mse")) for path in paths for row in rows_of(path)]


def test_rows_wait_while_another_program_has_the_file(path, lock):
    fit(mlp("torch"), [CSVLogger(plain := path.with_name("plain.csv"))])
    checkpoints = Checkpoints()
    with pytest.warns(UserWarning, match="held back"):
        fit(mlp("torch"), [lock(2), CSVLogger(path), checkpoints])
    assert places(path) == places(plain)
    fit(mlp("torch"), [lock(), CSVLogger(path), Checkpoints(checkpoints.after("eval", 2))])
    assert places(path) == places(plain)


def test_rows_that_still_wait_at_the_end_go_to_another_file(path, lock):
    fit(mlp("torch"), [CSVLogger(plain := path.with_name("plain.csv"))])
    with pytest.warns(UserWarning, match="held back"), pytest.warns(UserWarning, match="log-rest-1.csv"):
        fit(mlp("torch"), [lock(3), CSVLogger(path)])
    lock()
    assert places(path, path.with_name("log-rest-1.csv")) == places(plain)
