import os
import random
import struct
import subprocess
import sys
import zlib

import cv2
import numpy as np
import pytest
from loading import Draw, assert_same, epoch_of, numbers

import fe
from fe.op.numpyop import Cache, Delete, LambdaOp, NumpyOp, RemoveIf
from fe.op.numpyop.meta import OneOf, Sometimes
from fe.op.numpyop.meta._stores import MemoryStore
from fe.op.numpyop.multivariate import LongestMaxSize, RandomCrop
from fe.op.numpyop.univariate import Blur, ChannelTranspose, GaussianNoise, Normalize, ReadImage, ToFloat

SETTINGS = {"factor": 2}


@pytest.fixture(params=["memory", "directory"])
def directory(request, tmp_path):
    return tmp_path / "cache" if request.param == "directory" else None


class Logged(NumpyOp):
    """Scales, and notes each call in an attribute and in a file."""

    def __init__(self, log, factor=2):
        super().__init__("x", "x")
        self.log, self.factor, self.calls = str(log), factor, 0

    def forward(self, data, state):
        self.calls += 1
        with open(self.log, "a") as file:
            file.write(".")
        return data * self.factor


def write_image(path, seed):
    cv2.imwrite(str(path), np.random.default_rng(seed).integers(0, 256, (12, 16, 3), np.uint8))


def images(folder, count=6):
    folder.mkdir()
    for number in range(count):
        write_image(folder / f"{number}.bmp", number)
    return {"x": [f"{number}.bmp" for number in range(count)], "y": np.arange(count)}


def pair(data, prefix, directory, later=(), **options):
    """A function that checks the next epoch of a cached Pipeline against that of a plain one, and returns it."""
    fe.enable_deterministic(0)
    lists = [Cache(prefix, directory), *later], [*prefix, *later]
    cached, plain = (fe.Pipeline(data, data, batch_size=4, ops=ops, num_process=0, **options) for ops in lists)

    def check(mode="eval", epoch=1):
        found = epoch_of(cached, mode, epoch=epoch)
        assert_same(found, epoch_of(plain, mode, epoch=epoch))
        return np.concatenate([batch["x"] for batch in found])

    return check


def spoil(x):
    x += 1
    return x


@pytest.mark.parametrize(
    ("prefix", "later"),
    [
        ([], [Draw(), LambdaOp(spoil, "x", "x"), GaussianNoise("x", "x")]),
        ([LongestMaxSize(8, image_in="x"), ToFloat("x", "x")], [Sometimes(Blur("x", "x")), Normalize("x", "x")]),
        ([LambdaOp(np.sqrt, "x", "root"), Delete("root"), ChannelTranspose("x", "x")], [Draw()]),
        ([RemoveIf(lambda y: y == 2, inputs="y"), LambdaOp(lambda y: f"n{y}", "y", "name")], [Draw()]),
    ],
)
def test_batches_and_later_draws_are_those_without_it(prefix, later, directory, tmp_path):
    read = ReadImage("x", "x", parent_path=tmp_path / "images")
    check = pair(images(tmp_path / "images"), [read, *prefix], directory, later)
    for epoch in (1, 2, 3):
        check("train", epoch)
    check()


@pytest.mark.parametrize("workers", [0, 2])
def test_later_epochs_compute_nothing(directory, workers, tmp_path):
    log = tmp_path / "log"
    pipeline = fe.Pipeline(numbers(24), batch_size=4, ops=Cache(Logged(log), directory), num_process=workers)
    epoch_of(pipeline)
    calls = log.stat().st_size
    for epoch in (2, 3):
        for batch in epoch_of(pipeline, epoch=epoch):
            np.testing.assert_array_equal(batch["x"][:, 0, 0], 2 * batch["y"])
    assert 24 <= calls == log.stat().st_size <= 30


def test_built_in_ops_are_not_run_again(directory, tmp_path, monkeypatch):
    ops = Cache([ReadImage("x", "x", parent_path=tmp_path / "images"), LongestMaxSize(8, image_in="x")], directory)
    pipeline = fe.Pipeline(None, images(tmp_path / "images"), batch_size=4, ops=ops, num_process=0)
    first = epoch_of(pipeline, "eval")
    monkeypatch.setattr("fe.op.numpyop.univariate.read_image.decode", None)
    assert_same(epoch_of(pipeline, "eval", epoch=2), first)


def test_memory_is_bounded(tmp_path):
    log, data = tmp_path / "log", {"x": np.arange(20.0).repeat(1000).reshape(20, -1)}
    pipeline = fe.Pipeline(data, batch_size=4, ops=Cache(Logged(log), max_bytes=45_000), num_process=0)
    epoch_of(pipeline)
    log.unlink()
    epoch_of(pipeline, epoch=2)
    assert log.stat().st_size == 15 + 3  # Five fit, and three are tried twice.


@pytest.mark.parametrize(
    "reader",
    [
        lambda folder: ReadImage("x", "x", parent_path=folder),
        lambda folder: LambdaOp(lambda name: cv2.imread(os.path.join(folder, name)), "x", "x"),
        lambda folder: LambdaOp(lambda y: cv2.imread(f"{folder}/{y}.bmp"), "y", "x"),
        lambda folder: LambdaOp(lambda y: np.fromfile(folder / f"{y}.bmp", np.uint8), "y", "x"),
    ],
)
def test_a_file_of_the_same_size_and_time_is_read_again(reader, directory, tmp_path):
    check = pair(images(tmp_path / "images"), [reader(tmp_path / "images")], directory)
    before, path = check(), tmp_path / "images" / "3.bmp"
    status = path.stat()
    write_image(path, 99)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert not np.array_equal(check(), before)


def test_a_changed_object_in_a_store_is_read_again(tmp_path):
    import fsspec

    files, folder = fsspec.filesystem("memory"), f"memory://{tmp_path.name}"

    class ReadBytes(NumpyOp):
        parent_path = folder

        def forward(self, data, state):
            with fsspec.open(f"{self.parent_path}/{data}") as file:
                return np.frombuffer(file.read(), np.uint8)

    check = pair({"x": ["a.bmp"]}, [ReadBytes("x", "x")], f"{folder}/cache")
    found = []
    for seed in (0, 0, 1):
        write_image(tmp_path / "a.bmp", seed)
        files.pipe(f"{folder}/a.bmp", (tmp_path / "a.bmp").read_bytes())
        found.append(check())
    assert not np.array_equal(found[1], found[2])
    assert files.find(f"{folder}/cache")


@pytest.mark.parametrize("named_by", ["input", "closure", "both"])
def test_an_object_that_a_function_reads_by_its_uri_is_never_stale(directory, tmp_path, named_by):
    import fsspec

    uri, calls = f"memory://{tmp_path.name}/value.txt", tmp_path / "calls"
    cut = {"input": 0, "closure": len(uri), "both": uri.rindex("/") + 1}[named_by]
    start = uri[:cut]

    def read(rest):
        with open(calls, "a") as log, fsspec.open(start + rest) as file:
            return log.write(".") * int(file.read())

    cache = Cache([LambdaOp(read, "x", "x")], directory)
    pipeline = fe.Pipeline(test_data={"x": [uri[cut:]]}, batch_size=1, ops=cache, num_process=0)
    for value in (1, 2):
        fsspec.filesystem("memory").pipe(uri, b"%d" % value)
        assert epoch_of(pipeline, "test")[0]["x"] == [value]
        before = calls.read_text()
        assert epoch_of(pipeline, "test")[0]["x"] == [value] and calls.read_text() == before


def test_a_uri_that_no_library_serves_may_be_mere_text(directory):
    assert pair({"x": ["unknown://a/b"]}, [LambdaOp(lambda x: len(x), "x", "x")], directory)().tolist() == [13]


def test_a_changed_attribute_global_closure_or_input_counts(directory, tmp_path, monkeypatch):
    data, op, offsets = fe.dataset.NumpyDataset(numbers(8)), Logged(tmp_path / "log"), np.zeros(50_000, np.float32)
    check = pair(data, [op, LambdaOp(lambda x: x * SETTINGS["factor"] + offsets[777], "x", "x")], directory)
    seen = [check().sum()]
    for change in (
        lambda: setattr(op, "factor", 3),
        lambda: monkeypatch.setitem(SETTINGS, "factor", 5),
        lambda: offsets.put(777, 1),
        lambda: data[2].update(x=np.ones((2, 3), np.float32)),
        lambda: monkeypatch.setattr(Logged, "forward", lambda self, data, state: -data),
    ):
        change()
        seen.append(check().sum())
    assert len(set(seen)) == 6


def test_an_attribute_that_changes_within_an_epoch_counts(tmp_path):
    op = Logged(tmp_path / "log")
    pipeline = fe.Pipeline(None, {"x": np.ones(8)}, batch_size=4, ops=Cache(op), num_process=0)
    with pipeline("eval") as loader:
        first = next(loader)
        op.factor = 7
        assert (first["x"][0], next(loader)["x"][0]) == (2, 7)


@pytest.mark.parametrize(
    "read", [lambda s: s["epoch"], lambda s: len(s.get("mode")), lambda s: {**s}["epoch"] * len(s["mode"])]
)
def test_what_an_op_reads_of_the_state_is_part_of_the_key(read, directory):
    class Follows(NumpyOp):
        def forward(self, data, state):
            return data * read(state)

    check = pair(numbers(8), [Follows("x", "x"), LambdaOp(np.negative, "x", "x", mode="eval")], directory)
    for mode, epoch in [("train", 1), ("eval", 1), ("train", 2), ("eval", 2), ("train", 1)]:
        check(mode, epoch)


OWN = np.random.default_rng(0)


@pytest.mark.parametrize(
    "make",
    [
        lambda: RandomCrop(4, 4, image_in="x"),
        lambda: Sometimes(ToFloat("x", "x")),
        lambda: OneOf(ToFloat("x", "x"), Normalize("x", "x")),
        lambda: Blur("x", "x"),
        lambda: LambdaOp(lambda x: -x if np.random.rand() < 1e-9 else x, "x", "x"),
        lambda: LambdaOp(lambda x: -x if random.random() < 1e-9 else x, "x", "x"),
        lambda: LambdaOp(lambda x: -x if OWN.random() < 1e-9 else x, "x", "x"),
        lambda: LambdaOp(lambda x: x + np.random.default_rng().random(), "x", "x"),
        lambda: LambdaOp(lambda x, calls=[]: calls.append(1) or x + len(calls), "x", "x"),
    ],
)
def test_a_random_op_is_refused(make):
    data = {"x": np.random.default_rng(0).integers(0, 256, (4, 16, 16, 3), np.uint8)}
    fe.enable_deterministic(0)
    with pytest.raises(ValueError, match="Cache cannot hold"):
        fe.Pipeline(data, batch_size=2, ops=Cache(make()), on_error="skip").get_results()


def test_other_mistakes_are_refused(tmp_path):
    with pytest.raises(ValueError, match="max_bytes"):
        Cache(ToFloat("x", "x"), tmp_path, max_bytes=5)
    with pytest.raises(ValueError, match="cannot store"):
        fe.Pipeline(numbers(2), ops=Cache(LambdaOp(lambda y: slice(y), "y", "y"))).get_results()


@pytest.mark.filterwarnings("ignore:Skipping")
def test_a_sample_that_fails_is_skipped_until_it_is_mended(directory, tmp_path):
    read = ReadImage("x", "x", parent_path=tmp_path / "images")
    check = pair(images(tmp_path / "images"), [read], directory, on_error="skip")
    (tmp_path / "images" / "2.bmp").unlink()
    assert len(check()) == 5
    write_image(tmp_path / "images" / "2.bmp", 0)
    assert len(check()) == 6


def test_a_record_is_as_documented_and_a_damaged_one_is_computed_again(tmp_path):
    from safetensors.numpy import load

    check = pair(numbers(3), [LambdaOp(np.sqrt, "x", "x")], tmp_path)
    check()
    paths = sorted(tmp_path.glob("v1/*/*"))
    record = paths[0].read_bytes()
    content = record[56:]
    header = (b"fe-cache", 1, bytes.fromhex(paths[0].name), len(content), zlib.crc32(content))
    assert (struct.unpack("<8sI32sQI", record[:56]), load(content)["0"].shape) == (header, (2, 3))
    for path, damaged in zip(paths, [record[:-1] + b"?", record, b""], strict=True):
        path.write_bytes(damaged)
    check()
    assert paths[0].read_bytes() == record


def test_a_record_that_a_kill_cut_short_is_never_served():
    store, keys = MemoryStore(1000), [bytes([number]) * 32 for number in range(3)]
    store.put(keys[0], b"first")
    store.put(keys[1], b"second")
    store._open().truncate(2 * 56 + 8)
    store.put(keys[2], b"third")
    assert [store.get(key) for key in keys[:2]] == [b"first", None]


def test_another_process_reuses_a_directory_until_the_code_changes(tmp_path):
    script = """
import fe, helper
from fe.op.numpyop import Cache, LambdaOp
def convert(x):
    print("computed")
    return helper.scale(x) if x not in {"a", "b"} else 0
print(fe.Pipeline({"x": [5]}, batch_size=1, ops=Cache(LambdaOp(convert, "x", "x"), "cache")).get_results()["x"][0])
"""
    (tmp_path / "main.py").write_text(script)
    outputs = []
    for factor in (2, 2, 3):
        (tmp_path / "helper.py").write_text(f"def scale(x):\n    return x * {factor}\n")
        outputs.append(subprocess.check_output([sys.executable, "-B", "main.py"], cwd=tmp_path, text=True).split())
    assert [(words[-1], "computed" in words) for words in outputs] == [("10", True), ("10", False), ("15", True)]


def test_infer_mode_stores_nothing(tmp_path):
    pipeline = fe.Pipeline(ops=Cache(LambdaOp(np.sqrt, "x", "x"), tmp_path / "cache"))
    assert pipeline.transform({"x": 9.0}, "infer")["x"] == [3]
    assert not (tmp_path / "cache").exists()
