import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fe
from fe import util
from fe.backend._dispatch import get_framework


def python(code, **environment):
    env = {**os.environ, "PYTHONPATH": str(Path(fe.__file__).parents[1]), **environment}
    return subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True, check=True)


def test_it_loads_no_framework_and_saving_a_picture_needs_no_pyplot(tmp_path):
    code = f"""
import sys, fe.util as util
assert util.get_num_devices() >= 1 and util.get_device() in ("cpu", "cuda:0")
print(sorted({{"torch", "tensorflow", "keras", "matplotlib"}} & sys.modules.keys()))
util.ImageDisplay(text="a").show({str(tmp_path / "a.png")!r}, verbose=False)
print("matplotlib.pyplot" in sys.modules)
"""
    assert python(code).stdout.split() == ["[]", "False"]


def test_suppressor_silences_python_and_native_output():
    code = """
import logging, os, sys
from fe.util import Suppressor
print("before")
with Suppressor() as outer:
    print("no"); print("no", file=sys.stderr); os.write(1, b"no"); os.write(2, b"no"); sys.__stdout__.write("no")
    with outer:
        print("no")
    logging.basicConfig(format="%(message)s")
    logging.warning("no")
logging.warning("logged")
with Suppressor(allow_pyprint=True):
    print("allowed"); os.write(1, b"no")
with Suppressor(show_if_exception=True):
    print("no")
try:
    with Suppressor(show_if_exception=True):
        print("python"); os.write(1, b"native\\n")
        raise KeyError
except KeyError:
    print("raised")
with Suppressor() as early:
    early.teardown()
    print("after")
print("no", file=Suppressor(), flush=True)
"""
    result = python(code)
    assert result.stdout.split() == ["before", "allowed", "raised", "after"]
    assert result.stderr.split() == ["logged", "python", "native"]


def test_timer_reports_blocks_and_calls(capsys, monkeypatch):
    monkeypatch.setattr("fe._core.console.time", type("Clock", (), {"perf_counter": iter([1, 3.5, 4, 5]).__next__}))
    with util.Timer("Loading") as timer:
        pass
    assert timer.interval == 2.5
    assert util.Timer()(abs)(-3) == 3
    assert capsys.readouterr().out == "Loading took 2.5 seconds\nTask took 1 seconds\n"


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 8),
        ({"cpu.max": "max 100000"}, 8),
        ({"cpu.max": "250000 100000"}, 3),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8),
        ({"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}, 1),
    ],
)
def test_cpu_count_respects_affinity_and_quota(tmp_path, monkeypatch, files, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8), raising=False)
    monkeypatch.setattr("fe._core.cores._CGROUP", tmp_path)
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert (util.cpu_count(), util.cpu_count(limit=2)) == (expected, min(expected, 2))


@pytest.mark.skipif(os.name == "nt", reason="the stand-in for nvidia-smi is a shell script")
@pytest.mark.parametrize(("visible", "expected"), [(None, 2), ("", 0), ("1", 1), ("0,5,1", 1), ("-1", 0), ("GPU-b", 1)])
def test_without_a_framework_gpus_are_counted_by_the_driver(tmp_path, monkeypatch, visible, expected):
    tool = tmp_path / "nvidia-smi"
    tool.write_text("#!/bin/sh\necho 'GPU 0: A (UUID: GPU-aa)'\necho 'GPU 1: B (UUID: GPU-bb)'\n")
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr("fe.backend.devices.loaded_frameworks", list)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible or "")
    if visible is None:
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    assert (util.get_num_gpus(), util.get_num_devices()) == (expected, max(expected, 1))


def test_tensors_are_moved_and_detached_wherever_they_are_nested(framework):
    native = get_framework(framework)
    with native.recording(True) as tape:
        x = native.watch(native.to_tensor(np.ones(2, "f4")), tape)
        data = {"a": [(x * 2, "text")], "b": np.arange(2)}
        for device in ("cpu", "/CPU:0", util.get_device(framework)):
            moved = util.move_tensors_to_device(data, device)
            assert util.to_number(moved["a"][0][0]).tolist() == [2, 2]
        detached = util.detach_tensors(moved)
        assert (detached["a"][0][1], detached["b"] is data["b"]) == ("text", True)
        assert native.gradients(moved["a"][0][0], [x], tape, True)[0] is not None
        assert native.gradients(detached["a"][0][0], [x], tape, True) == [None]
    with pytest.raises(ValueError, match="device must be a name"):
        util.move_tensors_to_device(data, 0)


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar", "bztar", "xztar"])
def test_an_archive_that_was_cut_short_is_not_valid(tmp_path, kind):
    (tmp_path / "data").write_bytes(np.random.default_rng(0).bytes(50_000))
    path = Path(shutil.make_archive(tmp_path / "archive", kind, tmp_path, "data"))
    assert util.is_valid_file(path)
    path.write_bytes(path.read_bytes()[:25_000])
    assert not util.is_valid_file(path)


def test_empty_and_missing_files_are_not_valid(tmp_path):
    (tmp_path / "empty").touch()
    paths = __file__, tmp_path / "empty", tmp_path / "missing", tmp_path
    assert [util.is_valid_file(path) for path in paths] == [True, False, False, False]


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 4)), min_size=1))
def test_pad_batch_matches_numpy(shapes):
    batch = [{"x": np.ones(shape, np.int8), "name": "a"} for shape in shapes]
    util.pad_batch(batch, -1)
    for sample, shape in zip(batch, shapes, strict=True):
        missing = [(0, size) for size in np.max(shapes, 0) - shape]
        np.testing.assert_array_equal(
            sample["x"], np.pad(np.ones(shape, np.int8), missing, constant_values=-1), strict=True
        )


def test_padding_loses_nothing():
    assert util.pad_data(["a"], [2], "<pad>").tolist() == ["a", "<pad>"]
    with pytest.raises(fe.DataError, match="none shorter"):
        util.pad_data(np.ones(3), [2], 0)
    batch = [{"a": np.ones(size), "b": np.ones(size, np.uint8)} for size in (1, 2)]
    with pytest.raises(fe.DataError, match="does not fit into uint8"):
        util.pad_batch(batch, -1)
    assert batch[0]["a"].shape == (1,)
