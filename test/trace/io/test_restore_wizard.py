import csv
import functools
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import warnings
from pathlib import Path

import numpy as np
import pytest
import tiny
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st
from resumable import StopAt, build, outcome, run, seed_or_scramble

import fe
from fe.op.tensorop import LambdaOp
from fe.schedule import EpochScheduler
from fe.trace import Trace
from fe.trace.adapt import EarlyStopping, Freeze, ReduceLROnPlateau
from fe.trace.io import BestModelSaver, CSVLogger, RestoreWizard, TensorBoard

ROOT = Path(__file__).parents[3]
STORED = ROOT / "test" / "stored" / "checkpoints"


@pytest.fixture(autouse=True)
def ctrl_c_works():
    """A shell starts a background job with Ctrl-C ignored, which RestoreWizard respects."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@functools.cache
def unbroken(framework, **options):
    return run(framework, **options)


def checkpoints(folder):
    return sorted(path for path in Path(folder).iterdir() if path.is_dir())


def crash():
    raise ZeroDivisionError


def kill(number):
    return lambda: os.kill(os.getpid(), number)


def resumes_exactly(framework, stops, spe):
    with tempfile.TemporaryDirectory() as folder:
        for index, stop in enumerate(stops):
            run(framework, [RestoreWizard(folder), StopAt(stop)], seed=None if index else 7, steps_per_execution=spe)
        resumed = run(framework, [RestoreWizard(folder)], seed=None, steps_per_execution=spe)
    assert resumed == unbroken(framework, steps_per_execution=spe)


# An epoch is 6 training batches and 2 of evaluation.
@settings(suppress_health_check=list(HealthCheck))
@given(stops=st.lists(st.integers(1, 24), min_size=1, max_size=3), spe=st.sampled_from([1, 1, 4]))
@example(stops=[1] * 24, spe=1)
def test_a_torch_run_stopped_anywhere_ends_bit_for_bit_the_same(stops, spe):
    resumes_exactly("torch", stops, spe)


@settings(max_examples=2, suppress_health_check=list(HealthCheck))
@given(stops=st.lists(st.integers(2, 24), min_size=1, max_size=1), spe=st.just(1))
@example(stops=[7, 6], spe=1)
@example(stops=[11], spe=4)
def test_a_tensorflow_run_stopped_anywhere_ends_bit_for_bit_the_same(stops, spe):
    resumes_exactly("tf", stops, spe)


def test_another_seed_does_give_another_run():
    assert run("torch", seed=8)[0] != unbroken("torch")[0]


def test_a_crash_goes_back_to_the_last_checkpoint_and_repeats_no_log(tmp_path):
    from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

    def traces(name, *more):
        folder = tmp_path / name
        return [RestoreWizard(folder, every_steps=5), CSVLogger(folder / "a.csv"), TensorBoard(folder / "tb", 1), *more]

    def logs(name):
        files = sorted((tmp_path / name).glob("tb/*/*/events*"))
        events = [event for file in files for event in LegacyEventFileLoader(str(file)).Load()]
        scalars = [(event.step, value.tag, value.simple_value) for event in events for value in event.summary.value]
        return list(csv.reader((tmp_path / name / "a.csv").open())), scalars

    expected = run("torch", traces("whole"))
    with pytest.raises(ZeroDivisionError):
        run("torch", traces("broken", StopAt(11, crash)))
    assert run("torch", traces("broken"), seed=None) == expected
    assert logs("broken") == logs("whole")
    assert len(logs("whole")[1]) > 18


def test_it_resumes_with_other_workers_and_more_epochs(tmp_path):
    run("torch", [RestoreWizard(tmp_path, frequency=5)], epochs=1)
    run("torch", [RestoreWizard(tmp_path), StopAt(3)], epochs=2, seed=None)
    assert run("torch", [RestoreWizard(tmp_path)], num_process=2, seed=None) == unbroken("torch")


def test_a_finished_run_trains_nothing_and_says_so(tmp_path, capsys):
    assert not RestoreWizard(tmp_path).should_restore()
    run("torch", [RestoreWizard(tmp_path)])
    assert RestoreWizard(tmp_path).should_restore()
    assert run("torch", [RestoreWizard(tmp_path), StopAt(1, crash)], seed=None, verbose=1) == unbroken("torch")
    assert "finished at step 18, in epoch 3 of 3, so nothing is left to train" in capsys.readouterr().out


def test_it_reads_no_sample_that_was_consumed(tmp_path):
    class Rows:
        def __len__(self):
            return 40

        def __getitem__(self, index):
            read.append(index)
            return {"x": np.full(3, index / 40, "f4"), "y": np.zeros(3, "f4")}

    def fit(*traces):
        pipeline = fe.Pipeline(Rows(), batch_size=4, num_process=0, shuffle=False)
        network = fe.Network(tiny.regression(tiny.mlp("torch")))
        read.clear()
        fe.Estimator(pipeline, network, 1, traces=[RestoreWizard(tmp_path), *traces]).fit(verbose=0)

    read = []
    fit(StopAt(7))
    fit()
    assert set(read) == set(range(28, 40))


def scripted(tmp_path, scores, traces, stop_after=None):
    """A run whose eval result is given for each epoch. Returns its Estimator and its weights by epoch."""
    seen = {}

    def score(system, data):
        seen[system.epoch_idx] = tiny.weights(model)
        data.write_with_log("error", scores[system.epoch_idx - 1])

    def stop(system, data):
        if stop_after and system.epoch_idx > stop_after:
            crash()

    model = tiny.mlp("torch", name="net")
    hooks = [tiny.Hook(outputs="error", mode="eval", on_epoch_end=score), tiny.Hook(on_batch_end=stop)]
    every = [*hooks, *traces(model), RestoreWizard(tmp_path / "run")]
    estimator = tiny.estimator(tiny.regression(model), tiny.batches(2), len(scores), with_eval=True, traces=every)
    try:
        estimator.fit(verbose=0)
    except ZeroDivisionError:
        assert stop_after
    return estimator, model, seen


def test_the_best_model_and_the_patience_survive(tmp_path, capsys):
    def traces(model):
        return [
            BestModelSaver(model, tmp_path, "error", "min", load_best_final=True),
            EarlyStopping("error", patience=4, compare="min"),
            ReduceLROnPlateau(model, "error", patience=3, best_mode="min"),
        ]

    scores = [3, 1, 2, 2, 2, 2, 0, 0]
    _, _, first = scripted(tmp_path, scores, traces, stop_after=4)
    estimator, model, second = scripted(tmp_path, scores, traces)
    assert list(second) == [5, 6]
    assert np.array_equal(tiny.weights(model), first[2])
    assert estimator.system.summary.history["eval"]["net_lr"] == {10: pytest.approx(0.01)}
    assert scripted(tmp_path, scores, traces)[2] == {}


def test_frozen_layers_and_scheduled_optimizers_survive(framework, tmp_path):
    def fit(*traces):
        fe.enable_deterministic(1)
        model = tiny.mlp(framework, optimizer=EpochScheduler({1: "adam", 3: "rmsprop"}), norm=True)

        def freeze_the_last_bias(system, data):
            if system.epoch_idx == 2:
                if framework == "torch":
                    model[-1].bias.requires_grad_(False)
                else:
                    model.layers[-1].bias.trainable = False

        own = [Freeze(model, 0, until_epoch=2), tiny.Hook(on_epoch_begin=freeze_the_last_bias)]
        tiny.estimator(tiny.regression(model), tiny.batches(3), 3, traces=[*own, *traces]).fit(verbose=0, eager=True)
        return tiny.weights(model)

    fit(RestoreWizard(tmp_path), StopAt(4))
    assert np.array_equal(fit(RestoreWizard(tmp_path)), fit())


@pytest.mark.parametrize("warmup", [True, False])
def test_a_model_that_makes_its_weights_late_and_a_loss_scaler_survive(framework, warmup, tmp_path):
    def lazy():
        if framework == "torch":
            import torch

            return torch.nn.Sequential(torch.nn.LazyLinear(3))
        import keras

        return keras.Sequential([keras.layers.Dense(3)])

    def fit(*traces, seed=1):
        seed_or_scramble(seed)
        model = fe.build(lazy, "adam", mixed_precision="float16")
        rows = [{**batch, "y": batch["y"] * 30} for batch in tiny.batches(12)]  # Large enough to overflow at first.
        tiny.estimator(tiny.regression(model), rows, traces=traces).fit(warmup=warmup, verbose=0, eager=True)
        return tiny.weights(model)

    fit(RestoreWizard(tmp_path), StopAt(8))
    assert np.array_equal(fit(RestoreWizard(tmp_path), seed=None), fit())


def test_several_data_sets_and_a_validation_split_survive(tmp_path):
    def fit(*traces):
        model = tiny.mlp("torch")
        data = {name: tiny.dataset(tiny.batches(4, seed=seed)) for seed, name in enumerate("ab")}
        pipeline = fe.Pipeline(data, batch_size=4, num_process=0, validation_split=0.25)
        history = fe.Estimator(pipeline, fe.Network(tiny.regression(model)), 2, traces=traces).fit(verbose=0).history
        return tiny.weights(model).tolist(), history

    fe.enable_deterministic(3)
    expected = fit()
    for stop in (4, 3):
        fit(RestoreWizard(tmp_path), StopAt(stop))
        seed_or_scramble(None)
    assert fit(RestoreWizard(tmp_path)) == expected


@pytest.mark.parametrize(
    ("change", "row"),
    [
        ({"width": 6}, r"model 1: weight 0/weight +float32 \(5, 3\) +float32 \(6, 3\)"),
        ({"rows": 23}, r"length of train data +22 +23"),
        ({"batch_size": 2}, r"batch size of train data +4 +2"),
        ({"train_steps_per_epoch": 2}, r"train_steps_per_epoch +None +2"),
    ],
)
def test_a_changed_setup_is_refused(change, row, tmp_path):
    run("torch", [RestoreWizard(tmp_path), StopAt(3)])
    with pytest.raises(fe.CheckpointError, match=rf"(?s)saved +current.*{row}"):
        run("torch", [RestoreWizard(tmp_path)], **change)
    assert run("torch", [RestoreWizard(tmp_path)]) == unbroken("torch")


@pytest.mark.parametrize("file", ["manifest.json", "state.json", "arrays.safetensors"])
@pytest.mark.parametrize("harm", [Path.unlink, lambda path: path.write_bytes(path.read_bytes()[:-9] + b"1" * 9)])
def test_a_damaged_checkpoint_falls_back_to_the_one_before(file, harm, tmp_path):
    run("torch", [RestoreWizard(tmp_path, every_steps=2), StopAt(5)])
    harm(checkpoints(tmp_path)[-1] / file)
    with pytest.warns(UserWarning, match=f"damaged: {file}.*goes on from fe-checkpoint-000002"):
        assert run("torch", [RestoreWizard(tmp_path)], seed=None) == unbroken("torch")


def test_it_does_not_start_over_when_all_are_damaged_or_newer(tmp_path):
    run("torch", [RestoreWizard(tmp_path), StopAt(2)])
    manifest = checkpoints(tmp_path)[0] / "manifest.json"
    manifest.write_text(json.dumps({"format_version": 3, "fe_version": "9.0"}))
    with pytest.raises(fe.CheckpointError, match=r"checkpoint format 3, from fe 9\.0.*Upgrade fe"):
        run("torch", [RestoreWizard(tmp_path)])
    manifest.write_text("")
    with pytest.raises(fe.CheckpointError, match="Every checkpoint .* is damaged"):
        run("torch", [RestoreWizard(tmp_path)])


def test_it_keeps_the_newest_and_deletes_nothing_else(tmp_path):
    theirs = [tmp_path / "notes.txt", tmp_path / "checkpoint-1" / "state.json", tmp_path / "fe-checkpoint-000001" / "x"]

    def drop_files():
        for path in theirs:
            path.parent.mkdir(exist_ok=True)
            path.write_text("mine")

    run("torch", [RestoreWizard(tmp_path), StopAt(1)])
    drop_files()
    run("torch", [RestoreWizard(tmp_path, every_minutes=1e-9, keep=3)])
    assert [path.read_text() for path in tmp_path.rglob("*") if path.name in ("notes.txt", "x")] == ["mine"] * 2
    assert theirs[1].read_text() == "mine"
    assert [path.parent.name[-2:] for path in sorted(tmp_path.glob("*/manifest.json"))] == ["28", "29", "30"]


def test_a_second_run_on_the_directory_is_refused(tmp_path):
    code = "import sys, resumable, fe.trace.io as io; resumable.run('torch', [io.RestoreWizard(sys.argv[1])])"
    env, errors = {**os.environ, "PYTHONPATH": f"{ROOT}{os.pathsep}{ROOT / 'test/support'}"}, []

    def intrude():
        errors.append(subprocess.run([sys.executable, "-c", code, tmp_path], env=env, capture_output=True).stderr)

    assert run("torch", [RestoreWizard(tmp_path), StopAt(9, intrude)]) == unbroken("torch")
    assert b"CheckpointError: Another run is using" in errors[0]


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_a_full_disk_is_explained_and_keeps_the_last_checkpoint(tmp_path, monkeypatch):
    run("torch", [RestoreWizard(tmp_path, keep=1), StopAt(2)])
    write = Path.write_bytes

    with monkeypatch.context() as patch:
        patch.setattr(
            Path, "write_bytes", lambda path, data: write(Path("/dev/full") if "state" in path.name else path, data)
        )
        with pytest.raises(fe.CheckpointError, match="the disk is full. The last one, fe-checkpoint-000001, is intact"):
            run("torch", [RestoreWizard(tmp_path, keep=1)])
    assert len(checkpoints(tmp_path)) == 1
    assert run("torch", [RestoreWizard(tmp_path)], seed=None) == unbroken("torch")


@pytest.mark.parametrize(("number", "raised"), [(signal.SIGTERM, SystemExit), (signal.SIGINT, KeyboardInterrupt)])
@pytest.mark.parametrize("batch", [3, 7])
def test_a_signal_finishes_the_step_and_saves(number, raised, batch, tmp_path):
    before = signal.getsignal(number)
    with pytest.raises(raised) as caught:
        run("torch", [StopAt(batch, kill(number)), RestoreWizard(tmp_path)])
    assert raised is KeyboardInterrupt or caught.value.code == 143
    assert signal.getsignal(number) is before
    counter = StopAt(0)
    assert run("torch", [RestoreWizard(tmp_path), counter], seed=None) == unbroken("torch")
    assert counter.seen == 24 - batch


def test_a_second_ctrl_c_stops_at_once(tmp_path):
    def twice():
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        run("torch", [StopAt(3, twice), RestoreWizard(tmp_path)])
    assert checkpoints(tmp_path) == []


def test_it_works_off_the_main_thread(tmp_path):
    thread = threading.Thread(target=run, args=("torch", [RestoreWizard(tmp_path), StopAt(4)]))
    thread.start()
    thread.join()
    assert run("torch", [RestoreWizard(tmp_path)], seed=None) == unbroken("torch")


def test_one_warning_names_what_cannot_be_saved(tmp_path):
    class Keeper(Trace):
        def __init__(self):
            super().__init__()
            self.lock, self.rows, self.fn = threading.Lock(), iter([1]), len

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run("torch", [RestoreWizard(tmp_path, every_steps=1), Keeper()])
    assert [str(item.message).partition(":")[0] for item in caught] == [
        "RestoreWizard cannot save Keeper.lock, Keeper.rows"
    ]


def test_a_state_dict_that_is_not_plain_is_explained(tmp_path):
    class Keeper(Trace):
        def state_dict(self):
            return {"lock": threading.Lock()}

    with pytest.raises(fe.CheckpointError, match="state_dict of Keeper cannot be saved: a lock is not plain data"):
        run("torch", [RestoreWizard(tmp_path), Keeper()])


def test_a_stream_is_warned_of_and_resumes_if_it_repeats_itself(tmp_path):
    def fit(*traces):
        model = tiny.mlp("torch")
        samples = ({key: batch[key][0] for key in "xy"} for batch in tiny.batches(24))
        pipeline = fe.Pipeline(samples, batch_size=2, num_process=0)
        fe.Estimator(pipeline, fe.Network(tiny.regression(model)), 2, 6, traces=traces).fit(verbose=0)
        return tiny.weights(model)

    with pytest.warns(UserWarning, match="may differ from an unbroken one: the train data is a generator"):
        fit(RestoreWizard(tmp_path), StopAt(8))
    with pytest.warns(UserWarning):
        resumed = fit(RestoreWizard(tmp_path))
    assert np.array_equal(resumed, fit())


def test_stateful_tensorflow_draws_are_warned_of(tmp_path):
    import tensorflow as tf

    noise = LambdaOp(lambda x: tf.vectorized_map(lambda row: row + tf.random.normal([3]), x), "x", "x")
    estimator = tiny.estimator([noise, *tiny.regression(tiny.mlp("tf"))], traces=RestoreWizard(tmp_path))
    with pytest.warns(UserWarning, match=r"draws from tf\.random \(RandomStandardNormal\)"):
        estimator.fit(verbose=0)


def test_another_thread_count_is_warned_of(tmp_path):
    import torch

    threads = torch.get_num_threads()
    run("torch", [RestoreWizard(tmp_path), StopAt(2)])
    torch.set_num_threads(threads + 1)
    try:
        with pytest.warns(UserWarning, match=f"number of threads was {threads} and is {threads + 1}"):
            run("torch", [RestoreWizard(tmp_path)])
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize(
    ("traces", "message"),
    [
        (lambda folder: [RestoreWizard(folder), RestoreWizard(folder / "b")], "only one RestoreWizard"),
        (lambda folder: [EpochScheduler({2: RestoreWizard(folder)})], "out of its scheduler"),
        (lambda folder: [RestoreWizard(folder, every_minutes=0)], "every_minutes must be a number above 0"),
        (lambda folder: [RestoreWizard(folder, keep=0)], "keep must be at least 1"),
    ],
)
def test_mistakes_are_explained(traces, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        run("torch", traces(tmp_path))


def test_evaluating_leaves_the_checkpoints_alone(tmp_path):
    estimator, _ = build("torch", [RestoreWizard(tmp_path / "run")])
    estimator.evaluate(verbose=0)
    assert not (tmp_path / "run").exists()


def test_a_stored_checkpoint_of_format_1_resumes(framework, tmp_path):
    shutil.copytree(STORED / framework, tmp_path / "run")
    expected = json.loads((STORED / f"{framework}.json").read_text())
    counter = StopAt(0)
    estimator, model = build(framework, [RestoreWizard(tmp_path / "run"), counter], seed=None)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The last digits may differ")
        history = estimator.fit(verbose=0).history
    assert counter.seen == 24 - 13
    assert outcome(estimator, model)[2] == unbroken("torch")[2]
    np.testing.assert_allclose(tiny.weights(model), expected["weights"], atol=1e-3)
    np.testing.assert_allclose(list(history["eval"]["mse"].values()), expected["mse"], atol=1e-3)


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork and SIGKILL")
def test_sigkill_at_random_moments_leaves_no_mark():
    command = [sys.executable, ROOT / "benchmark" / "kill_and_resume.py", "--kills", "4", "--backend", "torch"]
    done = subprocess.run(command, env={**os.environ, "PYTHONPATH": str(ROOT)}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "4 kills" in done.stdout
