import gc
import importlib
import os
import signal
import subprocess
import sys
import textwrap
import threading
import time
import warnings
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from loading import Draw, Reads, assert_same, epoch_of, flat_labels, numbers

import fe
from fe._core.modes import Phase
from fe._core.seeds import set_seed
from fe._data import manager
from fe.dataset import BatchDataset, GeneratorDataset, InterleaveDataset, NumpyDataset
from fe.op.numpyop import Batch, LambdaOp, NumpyOp, RemoveIf
from fe.op.numpyop.meta import Sometimes
from fe.op.numpyop.multivariate import HorizontalFlip, RandomCrop

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def pid_op():
    return LambdaOp(os.getpid, outputs="pid")


def pids(batches):
    return {pid for batch in batches for pid in batch["pid"].tolist()}


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def wait_until_gone(found):
    deadline = time.monotonic() + 30
    while any(map(is_running, found)) and time.monotonic() < deadline:
        time.sleep(0.02)
    return not any(map(is_running, found))


def test_any_number_of_workers_gives_the_same_batches_and_resumes_anothers_cursor():
    images = np.random.default_rng(0).integers(0, 255, (40, 48, 48, 3), np.uint8)
    data = {
        "arrays": NumpyDataset({"x": images, "y": np.arange(40)}),
        "user": [{"x": image, "y": index} for index, image in enumerate(images)],
    }
    data["shares"] = BatchDataset(list(data.values()), 6, probability=[0.3, 0.7])
    data["turns"] = InterleaveDataset([data["arrays"], data["user"]], [0, 1, 1])
    pipelines = [fe.Pipeline(data, num_process=count) for count in (0, 2, 4)]

    @settings(max_examples=16)
    @given(st.integers(0, 99), st.sampled_from(list(data)), st.integers(1, 9), st.none() | st.booleans(), st.data())
    def check(seed, ds_id, size, replacement, more):
        set_seed(seed)
        removes = [] if replacement is None else [RemoveIf(lambda draw: draw[0] < 0.2, replacement, "draw")]
        ops = [RandomCrop(40, 40, image_in="x"), Draw(), Sometimes(HorizontalFlip(image_in="x")), *removes]
        for pipeline in pipelines:
            pipeline.ops, pipeline.batch_size = [*ops, Batch(), Draw("late")], size
        expected, *others = (epoch_of(pipeline, ds_id=ds_id) for pipeline in pipelines)
        for found in others:
            assert_same(found, expected)
        done = more.draw(st.integers(1, len(expected)))
        with pipelines[1]("train", ds_id=ds_id) as loader:
            for _ in range(done):
                next(loader)
            cursor = loader.state_dict()
        with pipelines[2]("train", ds_id=ds_id) as loader:
            loader.load_state_dict(cursor)
            assert_same(list(loader), expected[done:])

    check()


@linux_only
def test_workers_last_across_epochs_see_edits_and_end_with_the_pipeline():
    data, samples, shift = NumpyDataset(numbers(4)), [{"y": 1}], [0]
    ops = [pid_op(), LambdaOp(lambda y: y + shift[0], "y", "y")]
    pipeline = fe.Pipeline(data, samples, batch_size=1, ops=ops, num_process=2, shuffle=False)
    first = pids(epoch_of(pipeline))
    assert len(first) == 2 and os.getpid() not in first
    assert flat_labels(epoch_of(pipeline, "eval")) == [1]
    data[0]["y"], samples[0]["y"], shift[0] = 50, 2, 100
    batches = epoch_of(pipeline, epoch=2)
    assert flat_labels(batches) == [150, 101, 102, 103] and pids(batches) == first
    assert flat_labels(epoch_of(pipeline, "eval")) == [102]
    with pipeline("train") as outer:
        assert [(len(epoch_of(pipeline, "eval")), batch["y"][0]) for batch in outer][-1] == (1, 103)
    pipeline.runtime.release()
    assert not any(map(is_running, first))
    second = pids(epoch_of(pipeline))
    del pipeline, outer
    gc.collect()
    assert not any(map(is_running, second))


def test_kept_batches_in_shared_memory_are_never_overwritten():
    data = {"x": np.arange(40.0).repeat(4096).reshape(40, -1), "y": np.arange(40)}
    pipeline = fe.Pipeline(data, batch_size=2, ops=LambdaOp(np.negative, "x", "x"), num_process=1)
    kept = []
    for epoch in (1, 2):
        with pipeline("train", epoch) as loader:
            for step, batch in enumerate(loader):
                assert batch["x"].flags.carray
                if step % 3 == 2:
                    kept.append((batch["x"][1:, 5:], batch["y"][1]))
                else:
                    batch["x"][...] = np.nan
    pipeline.runtime.release()
    assert len(kept) == 12 and all((view == -label).all() for view, label in kept)


def test_workers_reading_ahead_lose_nothing_of_a_generator():
    data = GeneratorDataset(({"y": index} for index in range(100)), 5)
    pipeline = fe.Pipeline(data, batch_size=2, ops=RemoveIf(lambda y: y % 2, inputs="y"), num_process=2)
    assert flat_labels(epoch_of(pipeline) + epoch_of(pipeline, epoch=2)) == list(range(0, 20, 2))


@pytest.mark.parametrize(
    ("fault", "message"),
    [(lambda: os.kill(os.getpid(), signal.SIGKILL), "was ended by SIGKILL"), (lambda: time.sleep(99), "no progress")],
)
def test_a_dead_or_stalled_worker_names_the_op_and_the_sample(fault, message):
    ops = [pid_op(), LambdaOp(lambda y: fault() if y == 6 else None, "y")]
    pipeline = fe.Pipeline(numbers(8), numbers(4), batch_size=2, ops=ops, num_process=1, worker_timeout=1)
    with pytest.raises(RuntimeError, match=rf"{message}.* LambdaOp \(pipeline op 2\), on sample 6, in train mode"):
        epoch_of(pipeline)
    assert flat_labels(epoch_of(pipeline, "eval")) == [0, 1, 2, 3]


def test_what_happens_only_in_a_worker_reaches_the_user():
    home = os.getpid()

    def away(y):
        print("printed in a worker")
        warnings.warn("warned in a worker", stacklevel=1)
        return 1 // int(y == 0 or os.getpid() == home)

    pipeline = fe.Pipeline(numbers(2), batch_size=1, ops=LambdaOp(away, "y", "y"), num_process=1, shuffle=False)
    with pipeline("train") as loader, pytest.warns(UserWarning, match="warned in a worker"):
        next(loader)
        with pytest.raises(RuntimeError, match=r"(?s)succeeds with num_process=0.*ZeroDivisionError"):
            next(loader)
    lock = threading.Lock()
    pipeline.ops = [LambdaOp(lambda: lock.locked(), outputs="locked")]
    with pytest.raises(RuntimeError, match=r"(?s)num_process=0.*cannot pickle '_thread.lock'"):
        pipeline.get_results()


def test_measuring_picks_workers_only_for_costly_ops_without_state(monkeypatch):
    class Counts(NumpyOp):
        calls = 0

        def forward(self, data, state):
            self.calls += 1

    monkeypatch.setattr(manager, "_PATIENCE", 0.05)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0, 1}, raising=False)
    slow = LambdaOp(lambda: time.sleep(0.02))

    def run(data, *ops):
        pipeline = fe.Pipeline(data, batch_size=1, ops=ops)
        for epoch in range(1, 200):  # It loads in this process for as long as the workers take to start.
            assert sorted(flat_labels(epoch_of(pipeline, epoch=epoch))) == list(range(12))
            if (pool := pipeline.runtime.manager._pool) is None or pool.started:
                return pool is not None
        pytest.fail("The workers were started but never used.")

    assert run(numbers(12), slow)
    assert not run(numbers(12), slow, Counts())
    assert not run(Reads(12), slow)
    meter = manager._Meter()
    for _ in range(50):
        meter.add(2e-5, 1e-4, manager.Result({"x": np.ones(9)}, {}))
    assert meter.workers() == 0


def test_workers_see_what_the_script_set_in_its_own_package(tmp_path, monkeypatch):
    (tmp_path / "clinic").mkdir()
    (tmp_path / "clinic" / "__init__.py").write_text("")
    (tmp_path / "clinic" / "units.py").write_text(
        "SCALE, TABLE = 1, {'shift': 0}\n"
        "class Limits:\n    top = 1000\n"
        "def convert(y, table=TABLE):\n    return min(y * SCALE + table['shift'], Limits.top)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    units = importlib.import_module("clinic.units")
    try:
        units.SCALE, units.TABLE["shift"], units.Limits.top = 10, 1, 25
        ops = LambdaOp(units.convert, "y", "y")
        pipeline = fe.Pipeline(numbers(4), batch_size=2, ops=ops, num_process=1, shuffle=False)
        assert flat_labels(epoch_of(pipeline)) == [1, 11, 21, 25]
    finally:
        del sys.modules["clinic"], sys.modules["clinic.units"]


@pytest.mark.parametrize("missed", ["changes a value", "raises later"])
def test_by_default_loading_stays_here_if_a_worker_gives_another_result(monkeypatch, missed):
    def scaled(y):
        import json

        if missed == "raises later":
            return y * json.scale if y else y
        return y * 3 + 3 - getattr(json, "scale", 0)

    monkeypatch.setattr("json.scale", 3, raising=False)
    pipeline = fe.Pipeline(numbers(6), batch_size=1, ops=LambdaOp(scaled, "y", "y"), num_process=1, shuffle=False)
    pipeline.get_results()
    pipeline.num_process = None
    pipeline.runtime.manager._chosen[pipeline.runtime.plan(Phase("train"))] = 1  # As if it had been measured.
    with pytest.warns(UserWarning, match="without workers"):
        assert flat_labels(epoch_of(pipeline)) == [0, 3, 6, 9, 12, 15]


def test_an_op_that_declares_state_is_warned_of_and_a_release_loses_no_batch():
    class Keeps(NumpyOp):
        def state_dict(self):
            return {"calls": 0}

    pipeline = fe.Pipeline(numbers(6), batch_size=1, ops=Keeps(), num_process=1, shuffle=False)
    with pipeline("train") as loader:
        with pytest.warns(UserWarning, match=r"Keeps \(pipeline op 1\) keeps state"):
            next(loader)
        pipeline.runtime.release()
        assert flat_labels(loader) == [1, 2, 3, 4, 5]


def test_workers_start_after_tensorflow_has_run_and_map_a_memmap(tmp_path):
    import tensorflow as tf

    assert tf.reduce_sum(tf.ones(3)) == 3
    np.save(tmp_path / "x.npy", np.arange(5000))

    class Mapped(Reads):
        def __getitem__(self, index):
            return {"y": self.array[index], "file": os.path.basename(self.array.filename)}

    data = Mapped(3)
    data.array = np.load(tmp_path / "x.npy", mmap_mode="r")
    ops = LambdaOp(lambda: "tensorflow" in sys.modules, outputs="loaded")
    (batch,) = fe.Pipeline(data, batch_size=3, ops=ops, num_process=1, shuffle=False).runtime.loader(Phase("train"))
    assert batch["y"].tolist() == [0, 1, 2] and set(batch["file"]) == {"x.npy"} and not batch["loaded"].any()


@linux_only
@pytest.mark.parametrize("how", [["script.py"], ["-c", "import script"]])
def test_an_unguarded_script_runs_once_and_its_workers_outlast_signals_but_not_it(tmp_path, how):
    script = """
        import os, signal, sys
        import fe
        from fe.op.numpyop import LambdaOp

        with open("runs", "a") as file:
            file.write("x")

        def where():
            return os.getpid()

        pipeline = fe.Pipeline({"y": list(range(20))}, batch_size=1, ops=LambdaOp(where, None, "pid"), num_process=2)
        for _ in range(2):
            with pipeline("train") as loader:
                print(*sorted({batch["pid"][0] for batch in loader}), flush=True)
            sys.stdin.readline()
    """
    (tmp_path / "script.py").write_text(textwrap.dedent(script))
    environment = {**os.environ, "PYTHONPATH": str(Path(fe.__file__).parents[1])}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, *how], cwd=tmp_path, env=environment, text=True, **pipes) as process:
        try:
            line = process.stdout.readline()
            workers = list(map(int, line.split()))
            assert len(workers) == 2
            os.kill(workers[0], signal.SIGINT)
            os.kill(workers[1], signal.SIGTERM)
            print(file=process.stdin, flush=True)
            assert process.stdout.readline() == line
        finally:
            process.kill()
    assert wait_until_gone(workers)
    assert (tmp_path / "runs").read_text() == "x"
