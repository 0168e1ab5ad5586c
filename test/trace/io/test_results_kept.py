"""However a run ends, and whatever runs after it, its results are kept."""

import json
import shutil
import stat
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from steering import Scripted
from tiny import Hook, batches, estimator, mlp, regression, weights

from fe._core.errors import GraphError
from fe._core.files import as_path, files_under
from fe.backend import load_model
from fe.cli import main
from fe.schedule import EpochScheduler
from fe.trace.adapt import EarlyStopping
from fe.trace.io import (
    BatchDisplay,
    BestModelSaver,
    CSVLogger,
    ModelSaver,
    RestoreWizard,
    TensorBoard,
    TestCase,
    TestReport,
    Traceability,
)

pytestmark = pytest.mark.filterwarnings("ignore:Data leakage")


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def make(traces, epochs=2, seed=0, name="m", framework="torch", **options):
    """A run of three steps in each pass. `traces` makes them from the model."""
    model = mlp(framework, seed=seed, name=name)
    return estimator(regression(model), batches(3), epochs, True, traces=traces(model), log_steps=1, **options)


def fit(traces, *args, **options):
    run = make(traces, *args, **options)
    run.fit(verbose=0)
    return weights(*run.network.models)


def stored(path, framework="torch"):
    load_model(model := mlp(framework, seed=9), path)
    return weights(model)


def listed(folder="out"):
    return [name for name in files_under(as_path(folder)) if not name.startswith(".")]


def contents(folder="out"):
    return {name: (as_path(folder) / name).read_bytes() for name in files_under(as_path(folder))}


def stop(step, hook="on_batch_end", mode="train"):
    def check(system, data):
        system.stop_training |= system.global_step == step

    return Hook(mode=mode, **{hook: check})


@pytest.mark.parametrize(
    ("step", "hook", "mode", "files"),
    [
        (0, "on_begin", "train", []),
        (2, "on_batch_end", "train", ["m_step_2", "m_unevaluated_mse"]),
        (3, "on_batch_end", "train", ["m_step_3", "m_unevaluated_mse"]),
        (3, "on_epoch_end", "train", ["m_epoch_1", "m_unevaluated_mse"]),
        (3, "on_batch_end", "eval", ["m_epoch_1", "m_unevaluated_mse"]),
        (3, "on_epoch_begin", "train", ["m_best_mse", "m_epoch_1"]),
    ],
)
def test_a_stopped_run_keeps_the_weights_that_it_ended_with(step, hook, mode, files):
    last = fit(lambda model: [stop(step, hook, mode), ModelSaver(model, "out"), BestModelSaver(model, "out")])
    assert listed() == [f"{name}.pt" for name in files]
    for name in listed():
        np.testing.assert_array_equal(stored(f"out/{name}"), last)


@pytest.mark.parametrize(
    ("limits", "files"),
    [
        ({"steps": 5}, ["m_epoch_1", "m_step_5"]),
        ({"steps": 6}, ["m_epoch_1", "m_step_6"]),
        ({"steps": 5, "eval_every": 2}, ["m_epoch_1", "m_epoch_2", "m_step_5"]),
        ({"max_time": 1e-9}, ["m_step_1"]),
    ],
)
def test_part_of_an_epoch_never_passes_for_a_whole_one(limits, files):
    last = fit(lambda model: [ModelSaver(model, "out")], None, **limits)
    assert listed() == [f"{name}.pt" for name in files]
    np.testing.assert_array_equal(stored(f"out/{files[-1]}.pt"), last)


def test_the_last_weights_are_saved_before_the_best_are_loaded(framework):
    def traces(model):
        best = BestModelSaver(model, "best", "accuracy", load_best_final=True)
        return [best, ModelSaver(model, "out", 5), Scripted([0.9, 0.1]), EarlyStopping("accuracy")]

    np.testing.assert_array_equal(fit(traces, 9, framework=framework), fit(lambda _: [], 1, framework=framework))
    [name] = listed()
    assert name.startswith("m_step_6.")
    np.testing.assert_array_equal(stored(f"out/{name}", framework), fit(lambda _: [], 2, framework=framework))


@pytest.mark.parametrize("eval_every", [None, 2])
@pytest.mark.parametrize("first", [{"steps": 1}, {"steps": 5}, {"steps": 6}, {"max_time": 1e-9}, {"stop": 5}])
def test_an_extended_run_ends_with_the_files_of_an_unbroken_one(first, eval_every):
    def run(folder, stop_at=None, **limits):
        def traces(model):
            score = Hook(outputs="cost", mode="eval", on_epoch_end=cost)
            savers = [ModelSaver(model, folder, max_to_keep=2), BestModelSaver(model, folder, "cost", None, "b", True)]
            return [score, *savers, CSVLogger(f"{folder}/log.csv"), RestoreWizard(f"{folder}-run"), stop(stop_at)]

        return fit(traces, 3, name=None if folder == "out" else "m", eval_every=eval_every, **limits)

    def cost(system, data):
        """Best of all at the steps at which only a shorter run evaluates."""
        data["cost"] = -9 if system.global_step in (1, 5) else abs(system.global_step - 4)

    run("out", first.get("stop"), **{name: value for name, value in first.items() if name != "stop"})
    np.testing.assert_array_equal(run("out"), run("whole"))
    ours, theirs = (
        {name.partition("_")[2] or name: data for name, data in contents(f).items()} for f in ("out", "whole")
    )
    assert ours == theirs


def everything(folder, report=None):
    def traces(model):
        case = TestCase("It is small", lambda mse: mse < 9)
        savers = [ModelSaver(model, folder), BestModelSaver(model, folder), CSVLogger(f"{folder}/log.csv")]
        pictures = BatchDisplay(text="y", title="loss", save_dir=folder, mode="test")
        return [*savers, pictures, TestReport(case, folder, resamples=0), Traceability(report or folder)]

    return traces


@pytest.mark.parametrize(("folder", "report"), [("out", "out"), ("out/weights", "memory://kept/report")])
def test_a_new_run_sets_the_earlier_one_aside_where_it_still_verifies(folder, report, capsys):
    (run := make(everything(folder, report))).fit(verbose=0)
    run.test(verbose=0)
    Path(folder, "m_best_mse.pt").chmod(0o640)
    before = contents(folder)
    fit(everything(folder, report), 1, seed=1)
    assert contents(f"{folder}/previous/1") == before
    assert stat.S_IMODE(Path(folder, "m_best_mse.pt").stat().st_mode) == 0o640
    assert main(["verify", report]) == main(["verify", f"{report}/previous/1"]) == 0
    assert "weights: 3 of 3" in capsys.readouterr().out


def test_an_earlier_copy_does_not_pass_for_weights_that_were_changed():
    for _ in range(2):
        fit(lambda model: [BestModelSaver(model, "out"), Traceability("report")], 1)
    assert Path("out/previous/1/m_best_mse.pt").read_bytes() == Path("out/m_best_mse.pt").read_bytes()
    Path("out/m_best_mse.pt").write_text("changed")
    assert (main(["verify", "report"]), main(["verify", "report/previous/1"])) == (1, 0)


def test_a_second_fit_keeps_the_first_and_initial_epoch_goes_on():
    run = make(lambda model: [ModelSaver(model, "out"), BestModelSaver(model, "out"), CSVLogger("out/log.csv")])
    run.fit(verbose=0)
    before = contents()
    run.fit(verbose=0)
    run.system.total_epochs = 3
    run.fit(verbose=0, initial_epoch=2)
    assert contents("out/previous") == {f"1/{name}": data for name, data in before.items()}
    assert {"m_epoch_1.pt", "m_epoch_3.pt"} < set(listed())


@pytest.mark.parametrize("folder", ["out", "memory://kept/restart"])
def test_restarting_a_stopped_run_changes_nothing_and_extending_it_keeps_its_tests(folder):
    def traces(model, patience=1):
        logs = [CSVLogger(f"{folder}/log.csv"), TensorBoard(f"{folder}/board", 1), Traceability(folder)]
        savers = [ModelSaver(model, folder, 4), BestModelSaver(model, folder, load_best_final=True)]
        stopper = EarlyStopping("accuracy", patience=patience)
        return [*logs, *savers, Scripted([0.9, 0.1, 0.1]), stopper, RestoreWizard("run")]

    (run := make(traces, 3)).fit(verbose=0)
    run.test(verbose=0)
    before = contents(folder)
    np.testing.assert_array_equal(fit(traces, 3), weights(*run.network.models))
    assert contents(folder) == before
    fit(lambda model: traces(model, patience=5), 3)
    after = contents(folder)
    [events] = [name for name in before if "/test/" in name]
    assert after[events] == before[events] and after["log.csv"].startswith(before["log.csv"])
    assert [one["outdated"] for one in json.loads(after["record.json"])["evaluations"]] == [True]
    assert after.keys() == before.keys() - {"m_step_6.pt"} and main(["verify", folder]) == 0


def test_a_test_with_other_results_keeps_the_earlier_ones():
    def traces(model):
        return [CSVLogger("out/log.csv"), TestReport(TestCase("It is small", lambda mse: mse < 9), "out", resamples=0)]

    for _ in range(2):
        make(traces).test(verbose=0)
    before = contents()
    assert len(before) == 4
    make(traces, seed=1).test(verbose=0)
    assert {name.rpartition("/")[2]: data for name, data in contents("out/previous").items()} == before


@pytest.mark.parametrize("change", ["direction", "folder", "gone", "taken over", "moved"])
def test_a_best_is_inherited_only_with_its_file(change):
    def run(epochs, results, folder="out", mode="max", state="run", seed=0):
        def traces(model):
            return [Scripted(results), BestModelSaver(model, folder, "accuracy", mode), RestoreWizard(state)]

        return fit(traces, epochs, seed)

    first = run(1, [0.9])
    if change in ("folder", "taken over"):
        run(1, [0.5], "other" if change == "folder" else "out", state="other-run", seed=1)
    elif change != "direction":
        shutil.move("out", "other")
    folder = "other" if change in ("folder", "moved") else "out"
    last = run(2, [0.9, 0.95 if change == "direction" else 0.1], folder, "min" if change == "direction" else "max")
    np.testing.assert_array_equal(stored(f"{folder}/m_best_accuracy.pt"), first if change == "moved" else last)


@pytest.mark.parametrize(
    "pair",
    [
        lambda model: [ModelSaver(model, "out"), ModelSaver(model, "./out/../out", 2)],
        lambda model: [BestModelSaver(model, "out", "mse", None, "w"), BestModelSaver(model, "out", None, None, "w")],
        lambda model: [CSVLogger("log.csv", mode="train"), CSVLogger("log.csv", mode="test")],
        lambda model: [Traceability("out"), Traceability("out")],
    ],
)
def test_two_traces_never_share_a_file(pair):
    with pytest.raises(GraphError, match="the same file"):
        fit(lambda model: [*pair(model), Hook(on_batch_begin=lambda *_: pytest.fail("It has begun."))])


def test_savers_may_take_turns():
    fit(lambda model: [EpochScheduler({1: ModelSaver(model, "out", 2), 3: ModelSaver(model, "out")})], 3)
    assert listed() == ["m_epoch_2.pt", "m_epoch_3.pt"]


def test_no_name_leads_outside_save_dir():
    fit(lambda model: [ModelSaver(model, "out"), BestModelSaver(model, "out", weights_name="in/w")], 1, name="../m")
    assert listed(".") == ["out/.._m_epoch_1.pt", "out/in/w.pt"]
    with pytest.raises(ValueError, match="within save_dir"):
        ModelSaver(mlp("torch"), "out", weights_name="../w")


def test_pictures_follow_eval_every():
    fit(lambda model: [BatchDisplay(text="y", save_dir="out", mode="train")], None, steps=6, eval_every=2)
    assert listed() == [f"y_train_epoch_{epoch}_batch_1.png" for epoch in (1, 2, 3)]


def test_the_report_shows_the_steps_and_each_accepted_change():
    from pypdf import PdfReader

    def run(steps, **options):
        fit(lambda _: [Traceability("out"), RestoreWizard("run", accept_changes=True)], None, steps=steps, **options)

    run(2, eval_every=2)
    run(4, eval_every=2, max_eval_steps_per_epoch=1)
    pdf = " ".join(" ".join(page.extract_text() for page in PdfReader("out/report.pdf").pages).split())
    for text in (pdf, Path("out/report.html").read_text()):
        assert "Completed at step 4 of 4, in pass 1 over the data" in text  # The change began the pass again.
        assert "accepted these changes" in text and "From then on" in text


@pytest.mark.parametrize("other_resumes", [False, True])
@pytest.mark.parametrize(("folder", "end"), [("out", "crash"), ("out", "stop"), ("memory://kept/{}", "crash")])
def test_a_run_resumed_from_before_its_first_save_sets_aside_what_another_wrote(folder, end, other_resumes):
    folder = folder.format(other_resumes)

    def writers(model, folder=folder):
        return [ModelSaver(model, folder), BestModelSaver(model, folder), CSVLogger(f"{folder}/log.csv", mode="eval")]

    def crash(system, data):
        if system.global_step == 2:
            raise InterruptedError

    wizard = partial(RestoreWizard, "run", every_steps=1)
    with suppress(InterruptedError):
        ender = stop(2) if end == "stop" else Hook(mode="train", on_batch_end=crash)
        fit(lambda model: [*writers(model), wizard(), ender])
    fit(lambda model: [*writers(model), *[RestoreWizard("other")] * other_resumes], None, seed=1, steps=7)
    theirs = {name: contents(folder)[name] for name in listed(folder) if "/" not in name}
    fit(lambda model: [*writers(model), wizard()])
    fit(lambda model: writers(model, "whole"))
    assert contents(f"{folder}/previous/{2 if end == 'stop' else 1}") == theirs and len(theirs) == 5
    assert {name: data for name, data in contents(folder).items() if "/" not in name} == contents("whole")


def test_a_finished_run_that_is_extended_sets_aside_the_pictures_of_a_later_one():
    def pictures(title):
        return BatchDisplay(text=title, title="shown", save_dir="out", mode="eval")

    fit(lambda model: [pictures("y"), RestoreWizard("run")], epochs=1)
    fit(lambda model: [pictures("x")], epochs=2)
    theirs = {name: contents("out")[name] for name in listed() if "/" not in name}
    fit(lambda model: [pictures("y"), RestoreWizard("run")], epochs=2)
    assert contents("out/previous/2") == theirs and len(theirs) == 2
    assert contents("out")["shown_eval_epoch_2_batch_1.png"] != theirs["shown_eval_epoch_2_batch_1.png"]
