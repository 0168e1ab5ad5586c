import hashlib
import json
import os
import random
import subprocess
import sys

import cloudpickle
import numpy as np
import pytest
import tiny
from reported import gan, record, rows, run

import fe
from fe._report.models import hash_weights
from fe._report.record import check_files
from fe.backend import load_model, save_model
from fe.op.numpyop import NumpyOp
from fe.op.tensorop import LambdaOp
from fe.op.tensorop.meta import Repeat
from fe.schedule import EpochScheduler
from fe.trace.io import BestModelSaver, ModelCard, ModelSaver, RestoreWizard, Traceability


class Jitter(NumpyOp):
    def __init__(self, key, amount=0.5, password="", **more):
        super().__init__(key, key, mode="train")
        self.amount = amount

    def forward(self, data, state):
        return data + np.float32(self.amount * random.random())


def raising(error):
    def hook(system, data):
        if system.global_step == 3:
            raise error

    return tiny.Hook(on_batch_end=hook)


def test_a_run_is_recorded(framework, tmp_path, capsys):
    model = tiny.mlp(framework, name="net")
    savers = [BestModelSaver(model, tmp_path / "w"), ModelSaver(model, tmp_path / "w", max_to_keep=1)]
    trace = Traceability(tmp_path, {"note": [1, "a"]}, ModelCard(intended_use="Tests"))
    estimator = run([*savers, trace], None, rows(8, 1), rows(4, 2), ops=tiny.regression(model), epochs=2)
    start = hash_weights(model)
    history = estimator.fit("first").history
    assert capsys.readouterr().out.endswith(f"Report written to {tmp_path / 'report.html'}\n")
    estimator.test()
    found = record(tmp_path)
    assert (found["name"], found["fit"]["status"], found["fit"]["step"], found["problems"]) == (
        "first",
        "completed",
        8,
        [],
    )
    assert dict(found["history"]["eval"]["mse"]) == pytest.approx(history["eval"]["mse"])
    (described,), (tested,) = found["models"], found["evaluations"]
    assert tested["metrics"]["mse"] == pytest.approx(history["test"]["mse"][8])
    assert (tested["data"], tested["leakage"]) == (None, None)
    assert described["initial_weights"] == start != described["final_weights"] == tested["weights"]["net"]
    assert [(layer["output"], layer["parameters"]) for layer in described["layers"]] == [
        ("float32[4, 4]", 3 * 4 + 4),
        ("float32[4, 4]", 0),
        ("float32[4, 3]", 4 * 3 + 3),
    ]
    assert described["parameters"] == described["trainable"] == 31
    assert described["optimizers"][0].startswith("SGD(")
    assert found["saved"] == {
        str(path): hashlib.sha256(path.read_bytes()).hexdigest() for path in (tmp_path / "w").iterdir()
    }
    assert len(found["saved"]) == 2
    assert [(entry["label"], entry["size"]) for entry in found["data"]] == [("train", 16), ("eval", 8), ("test", 4)]
    assert [phase["label"] for phase in found["phases"]] == [
        "train mode, epochs 1-2",
        "eval mode, epochs 1-2",
        "test mode, epoch 2",
    ]
    assert found["phases"][0]["network"][0]["outputs"] == {"y_pred": {"shape": [4, 3], "dtype": "float32"}}
    assert (found["extra_objects"], found["card"]["intended_use"]) == ({"note": "[1, 'a']"}, "Tests")
    assert found["packages"]["numpy"] == np.__version__
    assert not check_files(tmp_path)


def test_the_report_changes_no_number(framework, tmp_path):
    class Noisy:
        def __len__(self):
            return 8

        def __getitem__(self, index):
            return {key: np.random.normal(size=3).astype("f4") for key in "xy"}

    def train(traces):
        fe.enable_deterministic(1)
        model = tiny.mlp(framework, norm=True, dropout=0.5)
        network = fe.Network(tiny.regression(model))
        pipeline = fe.Pipeline(Noisy(), batch_size=4, ops=[Jitter("x")], num_process=0)
        fe.Estimator(pipeline, network, 2, traces=traces).fit(verbose=0, eager=True)
        return model, [*tiny.weights(model), random.random(), np.random.random()]

    model, numbers = train([Traceability(tmp_path)])
    assert numbers == train([])[1]
    load_model(twin := tiny.mlp(framework, norm=True, dropout=0.5), save_model(model, tmp_path))
    assert hash_weights(twin) == record(tmp_path)["models"][0]["final_weights"]


def test_arguments_of_users_classes_schedulers_and_lambdas(tmp_path):
    ops = [Repeat(LambdaOp(lambda x: x * 2, "x", "x"), 2), *tiny.regression(tiny.mlp("torch", name="net"))]
    estimator = run([Traceability(tmp_path)], ops=ops, epochs=3)
    estimator.pipeline.ops = [EpochScheduler({2: Jitter("x", password="hunter2", level=3)})]
    estimator.fit(verbose=0)
    found = record(tmp_path)
    parts = {part["place"]: part["arguments"] for part in found["parts"]}
    assert parts["pipeline op 1"] == {"epoch_dict": "{2: Jitter(…)}"}
    assert parts["pipeline op 1a"].pop("password").startswith("*** #")
    assert parts["pipeline op 1a"] == {"key": "'x'", "amount": "0.5", "level": "3"}
    assert parts["network op 1.1"]["fn"] == "lambda x: x * 2"
    assert parts["network op 2"]["model"] == "<model 'net'>"
    assert [phase["epochs"] for phase in found["phases"]] == [[1], [2, 3]]


def test_a_layer_that_is_never_called_costs_only_its_own_shape(tmp_path):
    import torch

    class Spare(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.spare, self.block = torch.nn.Linear(9, 9), torch.nn.Sequential(torch.nn.Linear(3, 3))

        def forward(self, x):
            return self.block(x)

    run([Traceability(tmp_path)], ops=tiny.regression(fe.build(Spare, "sgd"))).fit(verbose=0)
    layers = [(one["name"], one["output"], one["parameters"]) for one in record(tmp_path)["models"][0]["layers"]]
    assert layers == [("spare", None, 90), ("block.0", "float32[4, 3]", 12)]


def test_what_cannot_be_described_does_not_stop_training(tmp_path, monkeypatch):
    class Shy:
        def __repr__(self):
            raise RuntimeError

    monkeypatch.setattr("fe._report.provenance.describe_packages", lambda: 1 / 0)
    gan("torch", [Traceability(tmp_path, Shy())]).fit(verbose=0)
    found = record(tmp_path)
    assert found["fit"]["status"] == "completed"
    assert found["extra_objects"] == {"1. Shy": "<Shy that cannot be described: RuntimeError>"}
    assert found["problems"] == ["Could not describe the packages: ZeroDivisionError: division by zero"]
    assert [model["name"] for model in found["models"]] == ["generator", "critic"]


@pytest.mark.parametrize(
    ("error", "status"),
    [(ValueError("no good"), "failed"), (KeyboardInterrupt(), "interrupted"), (SystemExit(143), "interrupted")],
)
def test_a_run_that_ends_badly_says_so(tmp_path, error, status):
    with pytest.raises(type(error)):
        run([raising(error), Traceability(tmp_path)]).fit(verbose=0)
    fit = record(tmp_path)["fit"]
    assert (fit["status"], fit["step"]) == (status, 3)
    assert fit["error"].startswith(type(error).__name__)
    assert f">{status.capitalize()}<" in (tmp_path / "report.html").read_text()
    assert (tmp_path / "report.pdf").exists()


def test_a_mistake_found_in_warm_up_gets_a_report(tmp_path):
    ops = [LambdaOp(lambda x: x, "missing", "z"), *tiny.regression(tiny.mlp("torch"))]
    with pytest.raises(fe.GraphError):
        run([Traceability(tmp_path)], ops=ops).fit(verbose=0)
    assert "'missing'" in record(tmp_path)["fit"]["error"]
    assert len(record(tmp_path)["phases"][0]["network"]) == 4


def test_a_killed_run_would_leave_an_unfinished_report_and_the_earlier_one(tmp_path):
    run([Traceability(tmp_path)]).fit("old", verbose=0)
    seen = []
    look = tiny.Hook(on_epoch_end=lambda *_: seen.append((record(tmp_path)["fit"]["status"], check_files(tmp_path))))
    run([look, Traceability(tmp_path)]).fit("new", verbose=0)
    assert seen == [("running", {})]
    assert [record(folder)["name"] for folder in (tmp_path, tmp_path / "previous" / "1")] == ["new", "old"]
    assert not check_files(tmp_path / "previous" / "1")


def test_testing_in_another_process_adds_to_an_unchanged_report_only(tmp_path):
    run([Traceability(tmp_path)], test=rows(4, 1)).fit(verbose=0)
    run([cloudpickle.loads(cloudpickle.dumps(Traceability(tmp_path)))], test=rows(4, 2)).test(verbose=0)
    page = (tmp_path / "report.html").read_text()
    assert record(tmp_path)["fit"]["status"] == "completed"
    assert "are not those with which the training ended" in page
    assert "The data was not the same" in page
    (tmp_path / "record.json").write_text(json.dumps({**record(tmp_path), "seed": 7}))
    with pytest.warns(UserWarning, match="was changed"):
        run([Traceability(tmp_path)], test=rows(4, 2)).test(verbose=0)
    assert (record(tmp_path)["fit"], record(tmp_path / "previous" / "1")["seed"]) == (None, 7)


@pytest.mark.parametrize("edited", [False, True])
def test_a_resumed_report_covers_the_whole_run(tmp_path, monkeypatch, edited):
    def fit(seed, *more):
        ops = tiny.regression(tiny.mlp("torch", seed=seed, name="net"))
        traces = [*more, Traceability(tmp_path), RestoreWizard(tmp_path / "state", every_steps=2)]
        run(traces, ops=ops, validation_split=0.25, epochs=2).fit(verbose=0)

    (script := tmp_path / "train.py").write_text("lr = 1")
    monkeypatch.setattr(sys, "argv", [str(script)])
    with pytest.raises(KeyboardInterrupt):
        fit(0, raising(KeyboardInterrupt()))
    script.write_text(f"lr = {1 + edited}")
    before = record(tmp_path)
    fit(9)
    after = record(tmp_path)
    assert after["earlier_ends"] == [before["fit"]] and not (tmp_path / "previous").exists()
    assert (before["fit"]["status"], after["fit"]["status"]) == ("interrupted", "completed")
    assert after["models"][0]["initial_weights"] == before["models"][0]["initial_weights"]
    assert (after["data"], after["fit"]["started"]) == (before["data"], before["fit"]["started"])
    assert [step for step, _ in after["history"]["train"]["mse"]] == [1, 2, 4, 6]
    assert after["problems"] == ["The code changed between the first start of this run and its last resume."] * edited
    assert "after step 2, in epoch 1" in (tmp_path / "report.html").read_text()


def test_the_script_and_git_are_recorded_without_credentials(tmp_path, monkeypatch):
    def git(*words):
        command = ["git", "-c", "user.name=t", "-c", "user.email=t@example.invalid", "-C", tmp_path, *words]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()

    script, settings = tmp_path / "train.py", tmp_path / ".env"
    script.write_text("lr = 1\n")
    settings.write_text("")
    git("init"), git("add", "."), git("commit", "-m", "First")
    git("remote", "add", "origin", "https://me:Q9zremote@example.invalid/a.git")
    script.write_text("lr = 2\napi_key = 'Q9zsource'\n")
    settings.write_text("ANYTHING=Q9zfile\n")
    monkeypatch.setattr(sys, "argv", [str(script), "--token", "Q9zflag"])
    monkeypatch.setenv("SOMETHING", "Q9zenvironment")
    with pytest.raises(OSError):
        traces = [
            raising(OSError("Q9zflag was refused")),
            Traceability(tmp_path / "out", [os.environ, dict(os.environ)]),
        ]
        run(traces).fit(verbose=0)
    found = record(tmp_path / "out")
    plain = hashlib.sha256(script.read_bytes()).hexdigest().encode()
    slow = hashlib.scrypt(plain, salt=b"fe hidden text", n=2**14, r=8, p=1, dklen=32)
    assert found["code"]["files"] == {str(script): f"scrypt:{slow.hex()}"}
    assert found["code"]["command"] == [str(script), "--token", "***"]
    assert found["git"]["commit"] == git("rev-parse", "HEAD")
    assert "-lr = 1\n+lr = 2" in found["git"]["diff"]
    assert "Q9z" not in json.dumps(found)


@pytest.mark.parametrize(("verbose", "count"), [(0, 0), (2, 1)])
def test_the_path_is_printed_unless_the_run_is_silent(tmp_path, capsys, verbose, count):
    run([Traceability(tmp_path)]).fit(verbose=verbose)
    assert capsys.readouterr().out.count("report.html") == count


def test_mistakes(tmp_path):
    for make in (lambda: Traceability(None), lambda: Traceability("a", card={}), lambda: ModelCard(["a"])):
        with pytest.raises(TypeError, match="but got"):
            make()
    (tmp_path / "file").touch()
    estimator = run([Traceability(tmp_path / "file")])
    with pytest.raises(OSError, match="needs a folder that can be written to"):
        estimator.fit(verbose=0)
    assert estimator.system.global_step == 0
    with pytest.raises(ValueError, match="Did you mean 'patient'"):
        run([Traceability(tmp_path, group="patent")], rows(patient=list(range(16)))).fit(verbose=0)
