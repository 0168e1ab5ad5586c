"""Each example for a few steps, and the quick start in full. test_images.py has those that make or augment pictures."""

import ast
import json
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import language
import numpy as np
import pandas as pd
import pytest
from isolation import offline  # noqa: F401
from PIL import Image
from sklearn.datasets import load_digits

import fe
from fe.util import to_number

APPHUB = Path(__file__).parents[2] / "apphub"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
needs_fashion = pytest.mark.skipif(
    not Path("/usr/share/datasets/fashion-mnist").is_dir(), reason="needs the Debian package dataset-fashion-mnist"
)


def script(name):
    return str(APPHUB / f"{name}.py")


def example(name):
    return SimpleNamespace(**runpy.run_path(script(name)))


def last(summary, key):
    return [*summary.history["eval"][key].values()][-1]


def last_printed(pattern, text):
    return float(re.findall(rf"{pattern} ([\d.]+)", text)[-1])


@pytest.fixture
def short(framework, tmp_path):
    def options(steps, eval_steps=4, epochs=1):
        limits = {"max_train_steps_per_epoch": steps, "max_eval_steps_per_epoch": eval_steps}
        return {"backend": framework, "epochs": epochs, "save_dir": str(tmp_path), **limits}

    return options


def test_every_script_has_a_test_and_a_row_in_the_index():
    scripts = {path.stem for path in APPHUB.glob("*.py")}
    tests = "".join(path.read_text() for path in Path(__file__).parent.glob("test_*.py"))
    assert scripts == set(re.findall(r'\b(?:example|script)\("(\w+)"\)', tests))
    index = (APPHUB / "README.md").read_text()
    assert scripts == set(re.findall(r"^\|.*`python apphub/(\w+)\.py", index, re.MULTILINE))
    assert all((APPHUB / target).exists() for target in re.findall(r"\]\(([^):#]+)[)#]", index))


def test_fe_train_and_fe_run_have_the_same_defaults():
    def defaults(function):
        pairs = zip(reversed(function.args.args), reversed(function.args.defaults), strict=False)
        return {argument.arg: ast.unparse(value) for argument, value in pairs}

    compared = []
    for path in APPHUB.glob("*.py"):
        found = {node.name: node for node in ast.parse(path.read_text()).body if isinstance(node, ast.FunctionDef)}
        if {"get_estimator", "fastestimator_run"} <= found.keys():
            train, run = defaults(found["get_estimator"]), defaults(found["fastestimator_run"])
            compared += [(path.stem, name, train[name], run[name]) for name in train.keys() & run.keys()]
    assert compared
    assert [row for row in compared if row[2] != row[3]] == []


def test_the_quick_start_reaches_95_percent_and_writes_its_report(framework, tmp_path):
    summary = example("quickstart").get_estimator(framework, save_dir=str(tmp_path)).fit()
    assert last(summary, "accuracy") >= 0.95
    assert list(tmp_path.glob("lenet_best_accuracy.*"))
    assert fe.cli.main(["verify", str(tmp_path / "report")]) == 0


@needs_fashion
def test_mnist_learns_and_logs_to_tensorboard(short, tmp_path):
    assert last(example("mnist").get_estimator(**short(40)).fit(), "accuracy") > 0.4
    assert list(tmp_path.glob("logs/*/eval/events.out.tfevents.*"))


def test_tabular_scales_its_features_and_learns(short, tmp_path):
    estimator = example("tabular").get_estimator(**short(None, epochs=3))
    summary = estimator.fit()
    assert last(summary, "auc") > 0.95
    assert last(summary, "confusion_matrix").sum() == 114
    x = np.concatenate([batch["x"] for batch in estimator.pipeline.get_results(num_steps=14)])
    np.testing.assert_allclose(x.mean(0), 0, atol=0.1)
    np.testing.assert_allclose(x.std(0), 1, atol=0.3)


def test_python_and_fe_train_do_the_same(tmp_path):
    logs = []
    for name, launcher in [("python", []), ("fe", ["-m", "fe", "train"])]:
        command = [sys.executable, *launcher, script("tabular"), "--epochs", "2", "--save-dir", name]
        subprocess.run(command, cwd=tmp_path, check=True, timeout=600)
        logs.append(pd.read_csv(tmp_path / name / "log.csv")[["mode", "ce", "accuracy"]])
    assert list(logs[0]["mode"]).count("eval") == 2
    assert logs[0].equals(logs[1])


@needs_fashion
def test_refinement_fills_the_hole_and_stops_when_it_has_settled(short):
    estimator = example("refinement").get_estimator(passes=3, **short(20, eval_steps=1))
    summary = estimator.fit()
    batch = estimator.pipeline.get_results("eval")
    assert last(summary, "mse") < 0.6 * ((batch["cut"] - batch["x"]) ** 2).mean()
    assert summary.history["train"]["passes"][1] == 3
    filled = estimator.network.transform(batch, "eval", eager=True)
    assert 1 < to_number(filled["passes"]) <= 7
    outside = batch["hole"] == 0
    np.testing.assert_array_equal(to_number(filled["guess"])[outside], batch["x"][outside])
    whole = estimator.network.transform({**batch, "hole": 0 * batch["hole"]}, "eval", eager=True)
    assert to_number(whole["passes"]) == 1


@needs_fashion
def test_multi_task_learns_both_tasks(short, tmp_path):
    summary = example("multi_task").get_estimator(**short(30, epochs=2)).fit()
    assert last(summary, "accuracy|digits") > 0.4
    assert last(summary, "accuracy|fashion") > 0.4
    assert {path.name.split("_epoch")[0] for path in tmp_path.iterdir()} == {"encoder", "digits_head", "fashion_head"}


@pytest.fixture
def users_files(tmp_path):
    """Two kinds of digit as JPEGs of several sizes in subfolders, and elsewhere a CSV file as Excel saves it."""
    digits, lines = load_digits(n_class=2), ["file;label;patient"]
    for row, (image, label) in enumerate(zip(digits.images[:120], digits.target, strict=False)):
        path = tmp_path / "scans" / f"box {row % 2}" / f"{row}.JPG"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray((image * 15).astype("uint8")).resize((40 + row % 3, 32)).save(path)
        lines.append(f"box {row % 2}\\{row}.JPG;{['zéro', 'un'][label]};{row // 4:03}")
    (tmp_path / "table.csv").write_text("\r\n".join(lines), encoding="utf-8-sig")
    return {"folder": str(tmp_path / "scans"), "csv": str(tmp_path / "table.csv")}


def test_own_data_goes_from_a_users_files_to_a_bundle_and_reports(users_files, short, tmp_path):
    example("own_data").fastestimator_run(**users_files, **short(None, epochs=3))
    predicted = fe.load(tmp_path / "model.fe").predict(users_files["folder"]).to_pandas()
    truth = np.take(["zéro", "un"], load_digits(n_class=2).target[[int(Path(name).stem) for name in predicted["file"]]])
    assert len(truth) == 120
    assert (predicted["y_pred"] == truth).mean() > 0.9
    record = json.loads((tmp_path / "report" / "record.json").read_text())
    assert [part["groups"] for part in record["data"]] == [["patient"]] * 3
    assert record["leakage"]["findings"] == []
    report = json.loads((tmp_path / "test" / "test_report.json").read_text())
    assert (report["outcome"], report["bootstrap"]["cluster"]) == ("passed", "patient")


@needs_fashion
def test_own_data_says_what_is_made_up_and_exports_no_model_that_fails(tmp_path, capsys):
    with pytest.raises(fe.CriteriaError, match="Accuracy is at least 70%"):
        example("own_data").fastestimator_run(epochs=1, max_train_steps_per_epoch=2, save_dir=str(tmp_path))
    assert "made up" in capsys.readouterr().out
    assert "made up" in (tmp_path / "report" / "report.html").read_text()
    report = json.loads((tmp_path / "test" / "test_report.json").read_text())
    assert [group["name"] for group in report["cases"][0]["subgroups"]] == ["north", "south"]
    assert not (tmp_path / "model.fe").exists()


def test_the_search_resumes_and_tests_its_winner(short, tmp_path, capsys):
    pytest.importorskip("optuna")
    run, saved = example("hyperparameter_search").fastestimator_run, []
    for trials in (1, 2):
        run(trials=trials, **short(10))
        (file,) = tmp_path.glob("*.json")
        search = fe.search.Search(lambda: 0, name=file.stem)
        search.load(tmp_path)
        saved.append(search.get_search_summary())
    assert len(saved[1]) == 2
    assert saved[1][:1] == saved[0]
    best = min(saved[1], key=lambda trial: trial["result"]["ce"])
    assert f"Best, {{'lr': {best['param']['lr']}" in capsys.readouterr().out
    assert file.with_suffix(".png").exists()


@pytest.fixture
def minilm():
    """The folder of the pretrained model, so that nothing is asked of the hub."""
    pytest.importorskip("transformers")
    from huggingface_hub import try_to_load_from_cache

    names = ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]
    paths = [try_to_load_from_cache(MINILM, name) for name in names]
    if not all(isinstance(path, str) for path in paths):
        pytest.skip(f"The model is not in the Hugging Face cache. Run: hf download {MINILM} {' '.join(names)}")
    return str(Path(paths[0]).parent)


@pytest.mark.skipif(not Path("/usr/share/games/fortunes/law").exists(), reason="needs the Debian package fortunes")
def test_text_classification_learns_from_a_users_csv(minilm, tmp_path):
    text = example("text_classification")
    fortunes = text.load_fortunes()
    table = pd.DataFrame({key: fortunes[key] for key in ("text", "label")})
    assert table["text"].is_unique
    assert table["label"].value_counts()[text.TOPICS].between(140, 150).all()
    table[table["label"].isin(["computers", "love"])].to_csv(tmp_path / "texts.csv", index=False)
    settings = {"epochs": 1, "max_tokens": 20, "save_dir": str(tmp_path)}
    assert last(text.get_estimator(minilm, str(tmp_path / "texts.csv"), **settings).fit(), "accuracy") > 0.75


@pytest.mark.skipif(not Path("/usr/share/games/fortunes/law").exists(), reason="needs the Debian package fortunes")
def test_language_model_has_the_losses_of_hugging_faces_trainer_and_resumes(tmp_path, capsys):
    pytest.importorskip("peft")
    language.gpt2(dropout=0.1).save_pretrained(tmp_path)
    language.tokenizer().save_pretrained(tmp_path)
    lines = example("language_model").write_fortunes(tmp_path / "fortunes.jsonl").read_text().splitlines()
    assert len(set(lines)) == len(lines) > 1000
    compare = runpy.run_path(str(APPHUB.parent / "benchmark" / "language.py"))["main"]
    assert compare(["--pretrained", str(tmp_path), "--steps", "6", "--max-length", "160"]) == 0, capsys.readouterr().out


def test_ray_training_gives_the_result_of_one_process(offline, tmp_path):  # noqa: F811
    pytest.importorskip("ray")
    alone = example("ray_training").get_estimator(workers=0, epochs=1, save_dir=str(tmp_path / "alone")).fit()
    printed = offline(script("ray_training"), "--epochs", 1, "--save-dir", tmp_path / "ray").stdout
    assert last_printed("; ce:", printed) == pytest.approx(last(alone, "ce"), rel=1e-4)
    assert last_printed("; accuracy:", printed) > 0.5
    assert (tmp_path / "ray" / "mlp_best_accuracy.pt").exists()


@pytest.mark.skipif(not shutil.which("java"), reason="Spark needs Java")
def test_spark_regression_comes_near_its_baseline(offline, tmp_path):  # noqa: F811
    pytest.importorskip("pyspark")
    printed = offline(script("spark_regression"), "--epochs", 10, "--save-dir", tmp_path).stdout
    assert last_printed("TorchEstimator: RMSE", printed) < 1.1 * last_printed("linear regression: RMSE", printed)
    assert (tmp_path / "estimator.safetensors").exists()
