import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from served import X, by_hand, classifier, pictures, untrained

import fe
from fe.cli import main
from fe.op.tensorop import Reshape
from fe.op.tensorop.model import ModelOp

ROOT = Path(__file__).parents[2]
SCRIPT = """
import numpy as np
import torch

import fastestimator as fe
from fastestimator.op.numpyop.univariate import Minmax
from fastestimator.op.tensorop.loss import MeanSquaredError
from fastestimator.op.tensorop.model import ModelOp, UpdateOp


def get_estimator(epochs=1, key="y_pred", broken=False):
    assert not broken, "of the script's own"
    data = {"x": np.random.rand(8, 3), "y": np.ones((8, 2))}
    model = fe.build(lambda: torch.nn.Linear(3, 2), "sgd", model_name="line")
    ops = [ModelOp(model, "x", "y_pred"), MeanSquaredError((key, "y"), "mse"), UpdateOp(model, "mse")]
    return fe.Estimator(fe.Pipeline(data, None, data, 4, Minmax("x", "x")), fe.Network(ops), epochs, log_steps=1)


if __name__ == "__main__":
    raise SystemExit("not this")
"""


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a command line in a folder that holds `line.py`. Gives the exit code, the output and the errors."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("line.py").write_text(SCRIPT)
    return lambda words: (main(words.split()), *capsys.readouterr())


def losses(out):
    return [part for line in out.splitlines() for part in line.split("; ") if part.startswith("mse")]


def test_train_takes_values_and_a_seed(run):
    Path("h.json").write_text('{"epochs": 3}')
    first, again, other = (run(f"train line.py --hyperparameters h.json --seed {seed}") for seed in (1, 1, 2))
    assert (first[0], len(losses(first[1]))) == (0, 6)
    assert losses(first[1]) == losses(again[1]) != losses(other[1])
    assert len(losses(run("train line.py --hyperparameters h.json --epochs 2")[1])) == 4


def test_options_reach_fit_and_test(run, monkeypatch):
    calls = []
    for name in ("fit", "test"):
        monkeypatch.setattr(fe.Estimator, name, lambda _, name=name, **options: calls.append((name, options)))
    run("train line.py --summary first --warmup false --eager --epochs 2")
    run("test line.py --summary second")
    run("run line.py")
    assert calls == [
        ("fit", {"summary": "first", "warmup": False, "eager": True}),
        ("test", {"summary": "second"}),
        ("fit", {}),
    ]


def test_test_and_run(run):
    code, out, _ = run("test line.py")
    assert (code, "-Test" in out, "-Train" in out) == (0, True, False)
    Path("both.py").write_text("from line import get_estimator\ndef fastestimator_run(n=1, seed=0): print(n + seed)\n")
    assert run("run both.py --n -4 --seed 1") == (0, "-3\n", "")
    assert "--eager has no effect" in run("run both.py --eager")[2]


def test_train_prefers_get_estimator_and_else_calls_fastestimator_run(run):
    Path("only.py").write_text("def fastestimator_run(n=1): print(n * 2)\n")
    assert run("train only.py --n 4") == (0, "8\n", "")
    Path("both.py").write_text("from line import get_estimator\ndef fastestimator_run(): raise SystemExit(9)\n")
    code, out, _ = run("train both.py")
    assert (code, "-Train" in out) == (0, True)


def test_check_prints_the_graph_and_trains_nothing(run):
    code, out, _ = run("check line.py --epochs 3")
    lines = [" ".join(line.split()) for line in out.splitlines()]
    assert (code, losses(out)) == (0, [])
    assert {"train mode, epochs 1-3", "test mode, epoch 3", "pipeline Minmax x -> x float32[3]"} <= set(lines)
    assert "network ModelOp (line) x -> y_pred float32[4, 2]" in lines
    assert "line: 8 parameters, 8 trainable" in lines


@pytest.mark.parametrize(
    ("words", "code", "message"),
    [
        ("", 2, "commands:"),
        ("trian line.py", 2, "Did you mean 'train'"),
        ("train", 2, "required: SCRIPT"),
        ("train lien.py", 2, "Did you mean 'line.py'"),
        ("train lien.py --epochs 2", 2, "Did you mean 'line.py'"),
        ("train --epochs 2 line.py", 2, "SCRIPT comes first"),
        ("train line.py --epoch 2", 2, "--epochs (1)\n  --key ('y_pred')"),
        ("train line.py --warmup maybe", 2, "true or false"),
        ("train line.py --hyperparameters none.json", 2, "none.json"),
        ("train empty.py", 2, "has no function get_estimator"),
        ("train line.py --key y_perd", 1, "fe train: error: MeanSquaredError"),
        ("check line.py --key y_perd", 1, "Did you mean 'y_pred'"),
        ("train line.py --broken", 1, 'line.py", line 12, in get_estimator'),
        ("train exits.py", 143, ""),
        ("train interrupted.py", 130, "interrupted"),
        ("predict none.fe . --out out.csv", 1, "none.fe does not exist"),
        ("predict line.py . --out out.csv", 1, "line.py is not a bundle"),
        ("predict none.fe . --out out.txt", 2, ".csv, .parquet, .npz"),
        ("predict none.fe in.csv --out ./in.csv", 2, "would overwrite"),
    ],
)
def test_exit_codes_are_honest(run, words, code, message):
    files = {
        "empty.py": "",
        "exits.py": "def get_estimator(): raise SystemExit(143)",
        "interrupted.py": "def get_estimator(): raise KeyboardInterrupt",
        "in.csv": "x",
    }
    for name, text in files.items():
        Path(name).write_text(text)
    found, _, errors = run(words)
    assert (found, message in errors, "Traceback" in errors) == (code, True, "--broken" in words), errors


def test_predict_writes_tables_and_arrays(run):
    untrained(network=lambda m: [ModelOp(m, "x", "y_pred"), Reshape("y_pred", "column", (-1, 3, 1))]).export("m.fe")
    pd.DataFrame(X, columns=list("abc")).assign(file=[f"00{n}" for n in range(10)]).to_csv("in.csv", index=False)
    for out in ("out.csv", "deep/out.parquet", "out.npz"):
        assert run(f"predict m.fe in.csv --keep file --keys y_pred --out {out}") == (
            0,
            f"Wrote 10 rows to {out}.\n",
            "",
        )
    for table in (pd.read_csv("out.csv", dtype={"file": str}), pd.read_parquet("deep/out.parquet")):
        assert table.pop("file")[3] == "003"
        np.testing.assert_allclose(table, by_hand(X), atol=1e-5)
    with np.load("out.npz") as arrays:
        assert (arrays.files, arrays["file"][3]) == (["file", "y_pred"], "003")
        np.testing.assert_allclose(arrays["y_pred"], by_hand(X), atol=1e-5)


@pytest.mark.parametrize("words", ["--version", "--help", "train --help", "check --help", "predict --help"])
def test_help_imports_nothing_heavy(words):
    command = [sys.executable, "-X", "importtime", "-m", "fe", *words.split()]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0
    assert result.stdout.startswith(f"fe {fe.__version__}" if words == "--version" else "usage: fe")
    assert "numpy" not in result.stderr


def test_workers_run_an_old_scripts_ops_without_running_the_script(run):
    Path("package").mkdir()
    Path("package/__init__.py").write_text("from fastestimator.op.numpyop import NumpyOp\nclass Other(NumpyOp): ...\n")
    Path("old.py").write_text(
        "import fastestimator as fe, package\n"
        "open('runs', 'a').write('once')\n"
        "class Size(fe.op.numpyop.NumpyOp):\n"
        "    def forward(self, data, state): return fe.backend._abs.abs(data)\n"
        "def fastestimator_run():\n"
        "    ops = [Size('x', 'x'), package.Other('x', 'x')]\n"
        "    pipeline = fe.Pipeline({'x': [-1, -2]}, batch_size=2, ops=ops, num_process=1)\n"
        "    print(pipeline.get_results()['x'])\n"
    )
    assert run("run old.py") == (0, "[1 2]\n", "")
    assert Path("runs").read_text() == "once"


@pytest.mark.parametrize("command", ["check", "train", "test", "run"])
def test_a_script_that_trains_on_import_is_refused_without_running_it(run, command):
    Path("flat.py").write_text("def get_estimater(): ...\nopen('trained', 'w').close()\n")
    code, _, errors = run(f"{command} flat.py")
    assert (code, "Did you mean 'get_estimater'" in errors, Path("trained").exists()) == (2, True, False)


def test_an_entry_may_come_from_a_star_import(run):
    Path("star.py").write_text("from line import *\n")
    assert run("check star.py")[0] == 0


@pytest.mark.filterwarnings("always")
def test_predict_does_not_point_at_its_own_launcher(run):
    classifier("torch", Path("train")).export("m.fe")
    pictures(Path("new"), 2, seed=1)
    Path("new/notes.txt").write_text("no image")
    Path("new/broken.png").write_text("no image")
    code, _, errors = run("predict m.fe new --out out.csv")
    assert errors.startswith("fe predict: warning: Files that are not images were left out")
    assert (code, "broken.png" in errors, Path(__file__).name in errors) == (1, True, False)


def test_verify_points_to_a_report_one_folder_down(run):
    Path("out/report").mkdir(parents=True)
    Path("out/report/record.json").touch()
    assert f"Did you mean {Path('out/report').absolute()}?" in run("verify out")[2]
