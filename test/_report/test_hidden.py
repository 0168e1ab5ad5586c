import argparse
import hashlib
import io
import json
import os
import subprocess
import sys

import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st
from reported import record, rows, run

from fe._core.hiding import Visible, hide_command, hide_message, hide_source, showing
from fe._report.hidden import ask_for_hidden
from fe._state.describe import describe
from fe.cli import main
from fe.op.tensorop import LambdaOp
from fe.summary._history import read_runs
from fe.trace import Trace
from fe.trace.io import RestoreWizard, TestCase, TestReport, Traceability

WAYS = [
    'wandb.login(key="Q9z")',
    'login("Q9z")',
    'os.environ.setdefault("HF_TOKEN", "Q9z")',
    'os.environ["X"] = "Q9z"',
    'os.getenv("X", "Q9z")',
    'parser.add_argument("--api-key", default="Q9z")',
    'dsn = "host=db user=me password=Q9z"',
    'storage = "AccountName=me;AccountKey=Q9z=="',
    'DB_PASS = "Q9z"',
    'pem = """-----BEGIN PRIVATE KEY-----\nQ9z\n-----END PRIVATE KEY-----"""',
    "# the old one was Q9z",
    "x = 1  # Q9z",
    'def f():\n    """Log in with Q9z."""',
    'header = f"Bearer Q9z{x}"',
    "header = f\"{'Q9z'}\"",
    'raw = b"Q9z"',
    'raw = r"Q9z\\d"',
    'get(url, auth=("me", "Q9z"))',
    'headers = {"X-Key": "Q9z"}',
    'users = {"Q9z": 1}',
    'keys = ["Q9z"]',
    'hook = "https://hooks.example.invalid/services/Q9z"',
    'engine = "postgresql://me:Q9z@db/x"',
    'data = "s3://me:Q9z@bucket/x"',
    'parts = ("Q9"\n    "Q9z")',
    'os.system("curl -u me:Q9z")',
    'def f(word="Q9z"): pass',
]


class Notify(Trace):
    def __init__(self, address, options):
        super().__init__(mode="train")
        self.address = address


class Client:
    __slots__ = ()

    def __repr__(self):
        return "<Client Q9zrepr me:Q9zrepr, port=80, login=Q9zrepr>"


@pytest.mark.parametrize("code", WAYS)
def test_no_way_to_write_a_credential_shows_it_or_moves_a_line(code):
    hidden = hide_source(f"{code}\nrate = 0.25\n")
    assert "Q9" not in hidden
    assert hidden.splitlines()[code.count("\n") + 1] == "rate = 0.25"
    compile(hidden, "hidden", "exec")


def test_code_numbers_and_the_text_of_the_run_are_shown(tmp_path):
    code = f'Op("image", mode="!train", rate=1e-3, path="{tmp_path}", more={{"lr": cfg["top"]}}, url="s3://a/b")\n'
    with showing(Visible(frozenset({"image"}))):
        assert hide_source(code) == code
        assert hide_source('x = "Q9z') == "***"
        given = "-m pytest --rate=0.1 --key image --login Q9z -pQ9z user=Q9z Q9z= --sizes 1,2 --password 1234"
        shown = "-m pytest --rate=0.1 --key *** --login *** *** user=*** *** --sizes 1,2 --password ***"
        assert hide_command(given.split()) == shown.split()
        assert hide_message("No key 'image' in 'Q9z' (3 rows): Q9z.") == "No key 'image' in '***' (3 rows): ***."


@given(st.text(min_size=1, max_size=8).map("Q9z{}".format))
def test_no_text_gets_through(secret):
    with showing(Visible()):
        texts = [hide_source(f"x = {secret!r}  # {secret!a}"), hide_message(f"bad {secret} or {secret!r}")]
        assert "Q9z" not in " ".join([*texts, *hide_command(["--x", secret, f"--y={secret}"])])


def test_a_value_is_tagged_by_its_hidden_text_but_not_with_a_plain_hash():
    with showing(Visible()):
        one, again, other = (describe({"user": text, "n": 2}) for text in ("zq", "zq", "zr"))
    assert one == again != other
    assert one.startswith("{'user': ***, 'n': 2} #")
    assert hashlib.sha256(b"{'user': 'zq', 'n': 2}").hexdigest()[:8] not in one


@pytest.fixture
def project(tmp_path, monkeypatch):
    def git(*words):
        command = ["git", "-c", "user.name=t", "-c", "user.email=t@example.invalid", "-C", tmp_path, *words]
        subprocess.run(command, check=True, capture_output=True)

    for name in ("train.py", "helper.py", "config.yaml"):
        (tmp_path / name).write_text('note = """\n' + "Q9zold\n" * 9 + '"""\n')
    git("init"), git("add", "."), git("commit", "-m", "First")
    git("remote", "add", "origin", "https://Q9zremote@example.invalid/a.git")
    (tmp_path / "train.py").write_text("\n".join(WAYS))
    (tmp_path / "helper.py").write_text('note = """\n' + "Q9zold\n" * 4 + "Q9znew\n" * 5 + '"""\nrate = 2\n')
    (tmp_path / "config.yaml").write_text("login: Q9zconfig\n")
    (tmp_path / "untracked.json").write_text('"Q9zuntracked"')
    monkeypatch.setattr(sys, "argv", [str(tmp_path / "train.py"), "--login", "Q9zflag", "--rate", "0.5"])
    monkeypatch.setenv("FE_HISTORY", str(tmp_path / "out" / "history.db"))
    monkeypatch.setattr("fe._report.pages.to_pdf", lambda document: b"")
    return tmp_path


def fail(system, data):
    if system.epoch_idx == 2:
        raise OSError("The word Q9zerror was refused, after 3 tries")  # Q9zcomment


def test_no_file_of_a_run_holds_a_credential(project):
    out = project / "out"
    out.mkdir()
    (out / "history.db").touch(0o644)
    ops = [LambdaOp(lambda x: x * len("Q9zlambda"), "x", "x"), *tiny.regression(tiny.mlp("torch"))]
    traces = [
        Notify("Q9zargument", {"user": b"Q9zbytes", "client": Client()}),
        TestReport(TestCase("Small", lambda mse: mse < len("Q9zcase")), out, resamples=0),
        RestoreWizard(out / "state"),
        Traceability(out, argparse.Namespace(login="Q9zextra")),
    ]
    estimator = run([tiny.Hook(on_epoch_begin=fail), *traces], test=rows(4, 1), ops=ops, epochs=2)
    with pytest.raises(OSError):
        estimator.fit(verbose=0)
    run(traces, test=rows(4, 1), ops=ops).test(verbose=0)
    assert [path.name for path in out.rglob("*") if path.is_file() and b"Q9z" in path.read_bytes()] == []
    found, (recorded,) = record(out), read_runs(out / "history.db")
    assert found["fit"]["error"] == recorded["error"]
    assert recorded["error"].startswith("OSError: The word *** was refused, after 3 tries\nRaised by Hook")
    assert recorded["arguments"] == found["code"]["command"][1:] == ["--login", "***", "--rate", "0.5"]
    assert 'raise OSError("***")' in recorded["traceback"]
    assert "+rate = 2" in found["git"]["diff"] and "config.yaml: ***" in found["git"]["diff"]
    assert hashlib.sha256((project / "train.py").read_bytes()).hexdigest() not in json.dumps(found)
    assert os.name != "posix" or (out / "history.db").stat().st_mode & 0o777 == 0o600


def test_text_is_shown_when_asked_for_and_diff_notices_it_either_way(project, capsys, monkeypatch):
    def differences(name, text="Q9zone", **options):
        run([Notify(text, None), Traceability(project / "out" / name, **options)]).fit(verbose=0)
        main(["diff", str(project / "out" / "a"), str(project / "out" / name)])
        return capsys.readouterr().out

    assert "do not differ" in differences("a")
    assert "address" not in differences("shown", show_text=True)
    assert "the old one was Q9z" in record(project / "out" / "shown")["code"]["source"]
    (project / "train.py").write_text("\n".join(WAYS).replace("Q9z", "Q9y"))
    monkeypatch.setattr(sys, "argv", [word.replace("Q9z", "Q9y") for word in sys.argv])
    text = differences("b", "Q9ztwo")
    assert all(what in text for what in ("Notify: address: ", "command: ", "script: only hidden text differs"))
    assert "Q9" not in text


def test_a_rerun_asks_for_what_is_hidden(monkeypatch, capsys):
    code = {"command": ["train.py", "--login", "***", "--pin=***", "--rate", "1"], "command_tag": "#0"}
    monkeypatch.setattr(sys, "stdin", io.StringIO("a b\n12\n"))
    assert ask_for_hidden(code) == ["train.py", "--login", "a b", "--pin=12", "--rate", "1"]
    assert "not the text that the run was given" in capsys.readouterr().out
    with pytest.raises(ValueError, match=r"without the hidden text of --login"):
        ask_for_hidden(code)
