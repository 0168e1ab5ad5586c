import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from reported import record, rows, run

import fe
from fe._report.record import encode, write_files
from fe.cli import main
from fe.trace.io import Traceability

STORED = Path(__file__).parents[1] / "stored/reports/record_format_1.json"
SCRIPT = """
import os

import numpy as np
import torch
from scaling import SCALE

import fe
from fe.dataset import CSVDataset
from fe.op.numpyop import LambdaOp
from fe.op.tensorop.loss import MeanSquaredError
from fe.op.tensorop.model import ModelOp, UpdateOp
from fe.trace.io import CSVLogger, ModelSaver, RestoreWizard, Traceability


def get_estimator(epochs=1):
    open("started", "w").close()
    shift = float(os.environ.get("SHIFT", 0))
    load = LambdaOp(lambda path: np.load(path) * SCALE + shift, "path", "x")
    pipeline = fe.Pipeline(CSVDataset("train.csv"), batch_size=2, ops=[load], num_process=0)
    model = fe.build(lambda: torch.nn.Linear(3, 1), "sgd")
    network = fe.Network([ModelOp(model, "x", "p"), MeanSquaredError(("p", "y"), "mse"), UpdateOp(model, "mse")])
    traces = [ModelSaver(model, "out"), CSVLogger("out/log.csv"), RestoreWizard("out/state"), Traceability("out")]
    return fe.Estimator(pipeline, network, epochs, traces=traces)
"""
PACKAGE = str(Path(fe.__file__).parents[1])


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    import numpy as np

    folder = tmp_path_factory.mktemp("project")
    for number, values in enumerate(rows(4)["x"]):
        np.save(folder / f"{number}.npy", values)
    (folder / "train.csv").write_text("path,y\n" + "".join(f"{n}.npy,{n}.5\n" for n in range(4)))
    (folder / "train.py").write_text(SCRIPT)
    (folder / "scaling.py").write_text("SCALE = 2\n")
    command = [sys.executable, "-m", "fe", "train", "train.py", "--seed", "3", "--epochs", "2"]
    subprocess.run(command, cwd=folder, env={**os.environ, "PYTHONPATH": PACKAGE}, check=True, timeout=200)
    (folder / "started").unlink()
    return folder


@pytest.fixture
def moved(trained, tmp_path):
    return Path(shutil.copytree(trained, tmp_path / "moved"))


def fe_says(capsys, *words):
    code = main(list(map(str, words)))
    return code, "".join(capsys.readouterr())


def test_an_untouched_run_is_verified_wherever_it_lies(trained, moved, capsys):
    for folder in (trained / "out", moved / "out" / "report.html"):
        code, text = fe_says(capsys, "verify", folder)
        assert code == 0
        assert all(line in text for line in ("code: 2 of 2", "weights: 2 of 2", "data: 5 of 5", "report: 5 of 5"))


@pytest.mark.parametrize(
    "name",
    [
        *("2.npy", "train.csv", "train.py", "scaling.py", "out/model_epoch_2.pt"),
        *("out/report.html", "out/report.pdf", "out/record.json"),
    ],
)
def test_one_changed_byte_is_named(moved, capsys, name):
    content = bytearray((moved / name).read_bytes())
    content[-2] ^= 1
    (moved / name).write_bytes(content)
    code, text = fe_says(capsys, "verify", moved / "out", "--rerun")
    assert (code, text.count(str(moved))) == (1, 1)
    assert f"{moved / name}: " in text
    assert "Training again" not in text


def test_any_changed_byte_of_the_checksums_is_noticed(moved, capsys):
    content = (path := moved / "out" / "SHA256SUMS").read_bytes()
    for place in range(len(content)):
        path.write_bytes(content[:place] + bytes([content[place] ^ 1]) + content[place + 1 :])
        code, text = fe_says(capsys, "verify", moved / "out")
        assert (code, "SHA256SUMS" in text) == (1, True)


@pytest.mark.parametrize("name", ["model_epoch_1.pt", "report.pdf", "record.json", "SHA256SUMS"])
def test_a_missing_file_is_named(moved, capsys, name):
    (moved / "out" / name).unlink()
    code, text = fe_says(capsys, "verify", moved / "out")
    assert (code, f"{name}: missing" in text) == (1, True)


@pytest.mark.parametrize(
    ("shift", "expected"),
    [("0", (0, "the same final weights")), ("1", (1, "final weights of 'model' came out differently"))],
)
def test_a_rerun_compares_weights_and_touches_nothing(moved, capsys, monkeypatch, shift, expected):
    def state():
        return {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in (moved / "out").rglob("*")}

    before = state()
    monkeypatch.setenv("PYTHONPATH", PACKAGE)
    monkeypatch.setenv("SHIFT", shift)
    code, text = fe_says(capsys, "verify", moved / "out", "--rerun")
    assert (code, expected[1] in text) == (expected[0], True), text
    assert state() == before
    assert (moved / "started").exists()


def test_a_rerun_leaves_an_exported_model_alone(moved, capsys, monkeypatch):
    found = {**record(moved / "out"), "folder": str(moved / "out"), "saved": {}}
    script = "import fe, served; fe.load(served.untrained().export('model.fe')); open('exported', 'w').close()"
    found["code"] |= {"command": ["-c", script], "directory": str(moved)}
    write_files(moved / "out", {"record.json": encode(found), "report.html": b"", "report.pdf": b""})
    (moved / "model.fe").write_text("in use")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([PACKAGE, str(Path(__file__).parents[1] / "support")]))
    fe_says(capsys, "verify", moved / "out", "--rerun")
    assert ((moved / "exported").exists(), (moved / "model.fe").read_bytes()) == (True, b"in use")


def test_a_rerun_puts_back_what_a_script_deletes(moved, capsys):
    found = {**record(moved / "out"), "folder": str(moved / "out"), "saved": {}}
    found["code"] |= {"command": ["-c", "import shutil; shutil.rmtree('out')"], "directory": str(moved)}
    write_files(moved / "out", {"record.json": encode(found), "report.html": b"", "report.pdf": b""})
    assert "finished no training" in fe_says(capsys, "verify", moved / "out", "--rerun")[1]
    assert record(moved / "out") == found


def test_a_run_without_a_seed_is_not_run_again(tmp_path, capsys):
    run([Traceability(tmp_path)]).fit(verbose=0)
    code, text = fe_says(capsys, "verify", tmp_path, "--rerun")
    assert (code, "had no seed" in text, "only --rerun checks it: train" in text) == (1, True, True)


def test_what_is_no_report_is_refused_by_name(tmp_path, capsys):
    assert "holds no record.json" in fe_says(capsys, "verify", tmp_path)[1]
    newer = json.dumps({**json.loads(STORED.read_bytes()), "format_version": 3}).encode()
    for content, message in [(newer, "Upgrade fe"), (b"{", "not JSON"), (b"[]", "not written by Traceability")]:
        write_files(tmp_path, {"record.json": content})
        for words in (["verify", tmp_path], ["diff", tmp_path, tmp_path]):
            code, text = fe_says(capsys, *words)
            assert (code, message in text, "Traceback" in text) == (1, True, False)


def test_diff_shows_what_differs_and_only_that(moved, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(moved)
    monkeypatch.syspath_prepend(moved)
    assert fe_says(capsys, "diff", "out", "out", "--exit-code") == (0, "The runs do not differ.\n")
    shutil.move("out", tmp_path / "a")
    Path("train.py").write_text(SCRIPT.replace("* SCALE", "/ SCALE"))
    Path("train.csv").write_text("path,y\n0.npy,1.5\n1.npy,2.5\n")
    monkeypatch.setattr("fe.__version__", "99.0")
    assert fe_says(capsys, "train", "train.py", "--seed", "3")[0] == 0
    code, text = fe_says(capsys, "diff", tmp_path / "a", "out", "--exit-code")
    assert code == 1
    for line in ("epochs: 2 -> 1", "train size: 4 -> 2", "-> 99.0", "train mse: ", "+    load = ", "only in A: "):
        assert line in text
    assert "pipeline op LambdaOp: fn: lambda path: np.load(path) * SCALE" in text
    assert not [word for word in ("batch_size:", "numpy:", "0.npy", "_time") if word in text]
