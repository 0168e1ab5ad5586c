import json
import os
import shutil
import signal
import sqlite3
import subprocess
import sys
import warnings
from contextlib import closing
from pathlib import Path

import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st

from fe._core.secrets import mask_arguments, mask_text
from fe._engine.logs import recorder
from fe.cli import main
from fe.summary._history import history_path, read_runs, record_history

STORED = Path(__file__).parents[1] / "stored/history/history_format_1.db"
RECORD = """
import sys
from fe._engine.logs.recorder import RunRecorder
from fe._plan.duration import Duration
from fe.summary import System

for index in range(int(sys.argv[1])):
    recorder = RunRecorder()
    recorder.system = System(None, None, Duration(1), None)
    recorder.open()
    if "stay" in sys.argv:
        print(flush=True)
        input()
    recorder.on_close(None)
"""


@pytest.fixture
def database(tmp_path, monkeypatch):
    monkeypatch.setenv("FE_HISTORY", str(tmp_path / "runs" / "history.db"))
    monkeypatch.setattr(sys, "argv", ["train.py", "--lr", "0.1"])
    return tmp_path / "runs" / "history.db"


def fit(name=None, **hooks):
    ops = tiny.regression(tiny.mlp("torch"))
    estimator = tiny.estimator(ops, tiny.batches(3), epochs=2, with_eval=True, traces=[tiny.Hook(**hooks)])
    return estimator.fit(name, verbose=0)


def raising(error):
    def hook(system, data):
        raise error

    return hook


def start_recording(*arguments, **options):
    return subprocess.Popen([sys.executable, "-c", RECORD, *arguments], cwd=Path(__file__).parents[2], **options)


def test_a_fit_is_recorded_once_with_its_final_values(database):
    seen = []
    summary = fit("first", on_begin=lambda system, data: seen.extend(read_runs(database)))
    [run] = read_runs(database)
    assert [earlier["status"] for earlier in seen] == ["running"]
    assert (run["id"], run["name"], run["status"], run["epoch"], run["step"]) == (1, "first", "completed", 2, 6)
    assert (run["script"], run["arguments"]) == ("train.py", ["--lr", "0.1"])
    assert run["metrics"]["eval"] == {"mse": summary.history["eval"]["mse"][6]}


def test_progress_is_written_during_a_long_run(database, monkeypatch):
    monkeypatch.setattr(recorder, "_SECONDS_BETWEEN_WRITES", 0)
    steps = []
    fit(on_epoch_end=lambda system, data: steps.append(read_runs(database)[0]["step"]))
    assert steps == [3, 3, 6, 6]


@pytest.mark.parametrize(
    ("error", "status"),
    [
        (KeyboardInterrupt(), "interrupted"),
        (SystemExit(143), "interrupted"),
        (SystemExit(2), "failed"),
        (SystemExit(0), "stopped"),
        (ValueError("bad"), "failed"),
    ],
)
def test_how_a_run_ended(database, error, status):
    with pytest.raises(type(error)):
        fit(on_batch_end=raising(error))
    [run] = read_runs(database)
    assert (run["status"], bool(run["error"])) == (status, status == "failed")


def test_early_stop_and_failure_in_warm_up(database):
    fit(on_batch_end=lambda system, data: setattr(system, "stop_training", True))
    with pytest.raises(ValueError, match="missing"):
        fit(inputs="missing")
    failed, stopped = read_runs(database)
    assert (stopped["status"], failed["status"]) == ("stopped", "failed")
    assert "GraphError" in failed["error"]


@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")
def test_a_killed_run_is_not_shown_as_running(database):
    with start_recording("1", "stay", stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        child.stdout.readline()
        alive = read_runs(database)[0]["status"]
        child.send_signal(signal.SIGKILL)
    assert (alive, read_runs(database)[0]["status"]) == ("running", "killed")


def test_parallel_runs_lose_nothing(database):
    children = [start_recording("10") for _ in range(4)]
    assert [child.wait() for child in children] == [0] * 4
    assert [run["status"] for run in read_runs(database)] == ["completed"] * 40


def test_a_run_that_ends_while_the_database_is_locked_enters_it_later(database):
    fit("before")
    with closing(sqlite3.connect(database, isolation_level=None)) as other:
        other.execute("BEGIN EXCLUSIVE")
        fit("during")
    assert [(run["id"], run["status"]) for run in read_runs(database)] == [(None, "completed"), (1, "completed")]
    fit("after")
    assert [(run["id"], run["name"]) for run in read_runs(database)] == [(3, "after"), (2, "during"), (1, "before")]


def altered(path, statement):
    with closing(sqlite3.connect(path)) as other:
        other.executescript(statement)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: altered(shutil.copy(STORED, path), "PRAGMA user_version = 2"), "format 2"),
        (lambda path: altered(path, "CREATE TABLE runs (x)"), "another program"),
        (lambda path: path.write_text("my notes, which are not a database"), "not a database"),
        # A write version above 2 makes SQLite open the file read-only, which no file mode does for root.
        (lambda path: path.write_bytes(STORED.read_bytes()[:18] + b"\3" + STORED.read_bytes()[19:]), "readonly"),
    ],
)
def test_a_file_that_cannot_take_the_run_is_left_alone(database, spoil, message):
    database.parent.mkdir()
    spoil(database)
    before = database.read_bytes()
    with pytest.warns(UserWarning, match=message) as caught:
        assert fit().history["eval"]["mse"]
    assert len(caught) == 1
    assert database.read_bytes() == before


def test_training_goes_on_when_warnings_are_errors(database, capsys):
    database.parent.write_text("a file where the folder should be")
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        assert fit().history["eval"]["mse"]
    assert "not recorded" in capsys.readouterr().err


def test_the_setting(database, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    record_history(False)
    fit()
    assert not list(tmp_path.iterdir())
    monkeypatch.chdir(tmp_path)
    for setting, expected in [(True, "fe/history.db"), ("a.db", "a.db"), (tmp_path, "history.db")]:
        record_history(setting)
        assert history_path() == tmp_path / expected
    monkeypatch.setenv("FE_HISTORY", "OFF")
    assert history_path() is None
    with pytest.raises(TypeError, match="True, False or the path"):
        record_history(None)


@pytest.mark.parametrize(
    ("given", "stored"),
    [
        ("--token abc --lr 1", "--token *** --lr 1"),
        ("--hf-token=abc --apiKey -abc", "--hf-token=*** --apiKey ***"),
        ("db.password=a;b AWS_SECRET_ACCESS_KEY=abc", "db.password=*** AWS_SECRET_ACCESS_KEY=***"),
        ("--data https://me:p@ss/w@host/x", "--data https://***@host/x"),
        ("--data=https://abc@host/x?a=1&sig=abc&b=2", "--data=https://***@host/x?a=1&sig=***&b=2"),
        ('--config {"lr":1,"api_key":"abc"}', '--config {"lr":1,"api_key":***}'),
        ("--login hf_" + "a" * 30, "--login ***"),
        ("--max_tokens 5 --tokenizer bert --label_key y --use_auth --lr 1 http://host:80/a@b", None),
    ],
)
def test_secrets_are_masked(given, stored):
    assert mask_arguments(given.split()) == (stored or given).split()


@given(st.text("abcXYZ019+/=-_.@:&; ", min_size=1).map("Q9z{}".format))
def test_no_secret_reaches_a_message(secret):
    for arguments in (["--password", secret], [f"--password={secret}"]):
        assert "Q9z" not in " ".join([*mask_arguments(arguments), mask_text(f"refused {secret}!", arguments)])


def test_no_secret_reaches_the_file(database, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py", "--token", "hunter22"])
    with pytest.raises(OSError):
        fit(on_begin=raising(OSError("hunter22 refused by ftp://me:swordfish@host")))
    assert read_runs(database)[0]["error"].startswith("OSError: *** refused by ***")
    assert b"hunter22" not in database.read_bytes()
    assert b"swordfish" not in database.read_bytes()


def test_the_command_reads_format_1(database, capsys):
    database.parent.mkdir()
    shutil.copy(STORED, database)

    def output(*words):
        assert main(["history", *words]) == 0
        return capsys.readouterr().out

    _, silent, failed, completed = output().splitlines()
    assert "unknown" in silent
    assert "ValueError: no good" in failed
    assert " ".join(completed.split()[3:]) == "0:01:05 completed 3/3 baseline train.py --lr 0.01 ce 0.5, accuracy 0.875"
    assert "Traceback" in output("2")
    assert json.loads(output("1", "--json"))["metrics"]["eval"] == {"ce": 0.5, "accuracy": 0.875}
    for words, ids in [(("--status", "failed"), [2]), (("--find", "BASE"), [1]), (("-n", "2"), [3, 2])]:
        assert [run["id"] for run in json.loads(output("--json", *words))] == ids
    assert main(["history", "9"]) == 1
    assert "no run 9" in capsys.readouterr().err
    fit()
    assert [run["id"] for run in read_runs(database)] == [4, 3, 2, 1]


def test_text_stays_text(database, capsys, monkeypatch):
    name = "\x1b[2J[red]猫\n'); DROP TABLE runs;--"
    monkeypatch.setattr(sys, "argv", ["train.py", "\udcff\x9b"])
    with pytest.raises(ValueError):
        fit(name, on_begin=raising(ValueError("\x1b]0;title\x07\udcff")))
    assert read_runs(database)[0]["name"] == name
    assert main(["history"]) == main(["history", "1"]) == 0
    shown = capsys.readouterr().out
    assert r"\x1b[2J[red]猫\n'); DROP TABLE runs;--" in shown
    assert not set(shown) & set("\x1b\x07\x9b")
