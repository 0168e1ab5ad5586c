"""Passes over a ShardedDataset: their order, what each rank reads, resumes, and remote shards."""

import json
import pickle
import shutil
from pathlib import Path

import fsspec
import numpy as np
import pytest
import torch
from bucket import s3  # noqa: F401
from hypothesis import given, settings
from hypothesis import strategies as st
from isolation import offline  # noqa: F401
from shard_files import batches_of, content_of, ids_of, loader_of, parquet_of, write_shards

import fe
from fe.dataset import Order, Shard, ShardedDataset
from fe.dataset._shards import blocks, files, parquet
from fe.dataset._shards.cache import DiskCache
from fe.op.numpyop import LambdaOp
from fe.op.tensorop.loss import MeanSquaredError
from fe.op.tensorop.model import ModelOp, UpdateOp
from fe.trace import Trace
from fe.trace.io import RestoreWizard, Traceability

pytestmark = pytest.mark.filterwarnings("ignore:.*(A pass stops there|has no bytes|Skipping a sample)")


def pipeline_of(data, batch_size, seed=1, **options):
    pipeline = fe.Pipeline(data, data, batch_size=batch_size, **{"num_process": 0, **options})
    pipeline.runtime.own_seed = seed
    return pipeline


def flat(batches):
    return [row for batch in batches for row in batch]


@pytest.fixture
def touched(monkeypatch):
    """The name of the shard of each read."""
    names = []
    for method in ("open", "read"):
        real = getattr(files.ShardFile, method)
        monkeypatch.setattr(files.ShardFile, method, lambda f, *a, real=real: names.append(f.name) or real(f, *a))
    return names


@settings(max_examples=40)
@given(
    suffix=st.sampled_from(["parquet", "jsonl", "csv", "tar", "jsonl.gz", "tar.zst"]),
    sizes=st.lists(st.integers(0, 25), min_size=1, max_size=4).filter(any),
    batch_size=st.integers(1, 20),
    ranks=st.integers(2, 4),
    buffer_bytes=st.sampled_from([1, 5000, 1 << 20]),
    order=st.sampled_from(["shuffled", "interleaved", "stored"]),
    stop=st.integers(0, 9),
)
def test_each_row_comes_once_in_batches_that_depend_on_neither_ranks_nor_a_resume(
    tmp_path_factory, suffix, sizes, batch_size, ranks, buffer_bytes, order, stop
):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(blocks, "BLOCK_BYTES", 5000 if "tar" in suffix else 300)
        patch.setattr(parquet, "CHUNK_BYTES", 100)
        pattern, total = write_shards(tmp_path_factory.mktemp("rows"), suffix, sizes), sum(sizes)
        data = ShardedDataset(pattern, buffer_bytes=buffer_bytes, in_order=order == "stored")
        pipeline, mode = pipeline_of(data, batch_size), "train" if order == "shuffled" else "eval"
        batches = batches_of(loader_of(pipeline, mode))
        assert (flat(batches) if order == "stored" else sorted(flat(batches))) == list(range(total))
        assert list(map(len, batches)) == [min(batch_size, total - at) for at in range(0, total, batch_size)]

        shares = [batches_of(loader_of(pipeline, mode, rank, ranks)) for rank in range(ranks)]
        assert [flat(step) for step in zip(*shares, strict=True)] == batches

        first = loader_of(pipeline, mode, 1, ranks)
        resumed = loader_of(pipeline_of(pickle.loads(pickle.dumps(data)), batch_size), mode)
        done = len(list(zip(range(stop), first, strict=False)))
        resumed.load_state_dict(first.state_dict())
        assert batches_of(resumed) == batches[done:]


@pytest.mark.parametrize("workers", [2, 4])
def test_loading_workers_change_no_batch_on_any_rank_across_a_resume_at_any_step(tmp_path, workers):
    data = ShardedDataset(write_shards(tmp_path, "jsonl", [11, 20, 6]), buffer_bytes=3000)
    ops = [LambdaOp(np.negative, "id", "id")]
    expected = batches_of(loader_of(pipeline_of(data, 8, ops=ops)))
    pipeline = pipeline_of(data, 8, ops=ops, num_process=workers)
    try:
        for step in range(len(expected)):
            with loader_of(pipeline) as first:
                assert batches_of(next(first) for _ in range(step)) == expected[:step]
                cursor = first.state_dict()
            for ranks in (1, 2):
                shares = []
                for rank in range(ranks):
                    with loader_of(pipeline, rank=rank, size=ranks) as resumed:
                        resumed.load_state_dict(cursor)
                        shares.append(batches_of(resumed))
                assert [flat(parts) for parts in zip(*shares, strict=True)] == expected[step:]
    finally:
        pipeline.runtime.release()


@pytest.mark.parametrize("shuffle", [True, False])
@pytest.mark.parametrize("buffer_bytes", [20_000, 1 << 20])
def test_several_batches_in_one_read_are_those_of_single_reads(tmp_path, shuffle, buffer_bytes):
    ids = np.arange(1000)
    (tmp_path / "a.parquet").write_bytes(parquet_of({"id": ids, "x": list(np.outer(ids, [1, 2]))}, row_group_size=90))
    data, found = ShardedDataset(tmp_path, buffer_bytes=buffer_bytes), []
    for count in (11, 33):
        reader = data.open(Order(1, 1, shuffle), Shard(batch_size=11))
        reads = [samples.columns for _ in range(100) if (samples := reader.read(count))]
        found.append(np.concatenate([columns["id"] for columns in reads]))
        np.testing.assert_array_equal(np.concatenate([columns["x"] for columns in reads]), np.outer(found[-1], [1, 2]))
    np.testing.assert_array_equal(*found)


def test_the_shuffle_is_a_function_of_seed_and_pass_and_mixes_across_and_within_shards(tmp_path):
    data = ShardedDataset(write_shards(tmp_path, "jsonl.gz", [250] * 16), buffer_bytes=50_000)
    runs = [batches_of(loader_of(pipeline_of(data, 32, s), epoch=e)) for s, e in [(1, 1), (1, 1), (1, 2), (2, 1)]]
    assert runs[0] == runs[1] and runs[2] != runs[0] != runs[3]
    assert min(len({row // 250 for row in batch}) for batch in runs[0]) >= 8
    assert np.mean(np.diff(flat(runs[0])) == 1) < 0.05


@pytest.mark.parametrize("mode", ["train", "eval"])
def test_a_rank_reads_only_its_own_shards(tmp_path, touched, mode):
    data = ShardedDataset(write_shards(tmp_path, "csv", [10] * 40), in_order=False)
    assert len(data) == 400
    for rank in range(4):
        touched.clear()
        rows = flat(batches_of(loader_of(pipeline_of(data, 16), mode, rank, 4)))
        assert len(rows) == 100 and set(touched) == {f"part-{row // 10:02}.csv" for row in rows}
        assert len(set(touched)) <= 11


def test_damage_follows_on_error(tmp_path):
    pattern = write_shards(tmp_path, "jsonl.gz", [10] * 4)
    (tmp_path / "part-01.jsonl.gz").write_bytes(content_of("jsonl.gz", range(10, 20))[:-9])
    (tmp_path / "part-04.jsonl").write_text('{"id": 40, "txt": "a"}\n{"id": 4')
    data = ShardedDataset(pattern.removesuffix(".gz") + "*")
    with pytest.raises(fe.DataError, match="part-01.jsonl.gz is damaged or cut short"):
        list(pipeline_of(data, 4)("eval"))
    with pytest.raises(fe.DataError, match="max_skipped=0.1"):
        list(pipeline_of(data, 4, on_error="skip")("train"))
    pipeline = pipeline_of(data, 4, on_error="skip", max_skipped=0.5)
    assert sorted(flat(batches_of(pipeline("train")))) == [*range(10), *range(20, 41)]
    assert {Path(record["file"]).name for record in pipeline.runtime.skipped} == {
        "part-01.jsonl.gz",
        "part-04.jsonl, row 2",
    }


class Stop(Trace):
    def __init__(self, step):
        super().__init__(mode="train")
        self._step = step

    def on_batch_begin(self, data):
        if self.system.global_step == self._step:
            raise KeyboardInterrupt


def estimator_of(pattern, traces=()):
    fe.enable_deterministic(3)
    model = fe.build(lambda: torch.nn.Linear(2, 1), lambda weights: torch.optim.SGD(weights, 0.01))
    ops = [ModelOp(model, "x", "y_pred"), MeanSquaredError(("y_pred", "y"), "mse"), UpdateOp(model, "mse")]
    data = ShardedDataset(pattern, dtypes={"x": "float32", "y": "float32"}, buffer_bytes=4000)
    pipeline = fe.Pipeline(data, batch_size=2, num_process=0)
    return fe.Estimator(pipeline, fe.Network(ops), epochs=1, traces=list(traces), log_steps=None), model


def write_numbers(folder, shards=30):
    folder.mkdir()
    for number in range(shards):
        rows = [{"id": n, "x": [n % 7, 1], "y": [n % 3]} for n in range(4 * number, 4 * number + 4)]
        (folder / f"{number:02}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return folder


def test_a_resume_on_a_new_machine_is_exact_and_rereads_only_what_was_open(tmp_path, touched, monkeypatch):
    folder, run = write_numbers(tmp_path / "data"), tmp_path / "run"
    whole, expected = estimator_of(folder)
    whole.fit()
    with pytest.raises(KeyboardInterrupt):
        estimator_of(folder, [RestoreWizard(run, every_steps=1), Stop(58)])[0].fit()
    shutil.copytree(run, tmp_path / "again")
    monkeypatch.setenv("FE_DATA_DIR", str(tmp_path / "empty"))
    touched.clear()
    resumed, model = estimator_of(folder, [RestoreWizard(run, every_steps=1)])
    resumed.fit()
    assert torch.equal(model.weight, expected.weight)
    assert len(set(touched)) <= 6  # Each of two lanes has a window of 8 rows, in three shards at most.

    moved = shutil.copytree(folder, tmp_path / "moved")
    (moved / "07.jsonl").write_text((folder / "07.jsonl").read_text().replace("[0]", "[1]"))
    with pytest.raises(fe.CheckpointError, match="content of train data"):
        estimator_of(moved, [RestoreWizard(tmp_path / "again", every_steps=1)])[0].fit()
    shutil.copy(folder / "07.jsonl", moved)
    resumed, model = estimator_of(moved, [RestoreWizard(tmp_path / "again", every_steps=1)])
    resumed.fit()
    assert torch.equal(model.weight, expected.weight)


def test_predict_keeps_the_stored_order_and_the_report_fingerprints_rows_and_shards(tmp_path):
    folder = write_numbers(tmp_path / "data", 3)
    estimator, model = estimator_of(folder, [Traceability(tmp_path / "report")])
    estimator.fit("run")
    found = estimator.predict(ShardedDataset(folder, dtypes={"x": "float32"}), keep="id", batch_size=5)
    assert found["id"].tolist() == list(range(12))
    expected = model(torch.tensor([[n % 7, 1.0] for n in range(12)])).detach()
    np.testing.assert_allclose(found["y_pred"], expected, atol=1e-6)
    record = (tmp_path / "report" / "record.json").read_text()
    [entry] = json.loads(record)["data"]
    assert (entry["size"], entry["read"], len(entry["fingerprint"])) == (12, 12, 64) and "02.jsonl" in record


@pytest.fixture
def remote(tmp_path):
    """Writes shards into a store that is not local, and returns their pattern."""

    def write(suffix, sizes):
        write_shards(tmp_path, suffix, sizes)
        for path in tmp_path.glob("part-*"):
            fsspec.filesystem("memory").pipe(f"/{tmp_path.name}/{path.name}", path.read_bytes())
        return f"memory://{tmp_path.name}/part-*"

    yield write
    fsspec.filesystem("memory").rm(f"/{tmp_path.name}", recursive=True)


@pytest.mark.parametrize("suffix", ["parquet", "csv", "tar.gz", "jsonl.zst"])
def test_remote_shards_give_the_same_batches_and_an_outage_is_never_skipped(tmp_path, remote, monkeypatch, suffix):
    data, local = (ShardedDataset(paths, buffer_bytes=9000) for paths in (remote(suffix, [30] * 4), tmp_path))
    assert batches_of(pipeline_of(data, 8)("train")) == batches_of(pipeline_of(local, 8)("train"))

    def refuse(*arguments, **options):
        raise OSError("no answer")

    monkeypatch.setattr(fsspec.filesystem("memory"), "cat_file", refuse)
    pipeline = pipeline_of(data, 8, on_error="skip", max_skipped=1)
    with pytest.raises(ConnectionError, match="could not be fetched: OSError\\('no answer"):
        list(pipeline("train"))
    assert not pipeline.runtime.skipped


def test_a_cache_spares_a_second_download(tmp_path, remote, monkeypatch):
    pipeline = pipeline_of(ShardedDataset(remote("parquet", [30] * 4), cache_dir=tmp_path / "cache"), 8)
    batches = batches_of(pipeline("train"))
    monkeypatch.setattr(fsspec.filesystem("memory"), "cat_file", None)
    assert batches_of(pipeline("train")) == batches


def test_the_cache_keeps_under_its_limit_and_serves_nothing_damaged(tmp_path):
    (tmp_path / "mine").touch()
    cache = DiskCache(tmp_path, 1000)
    for number in range(50):
        cache.put(str(number), bytes([number]) * (40 + 3 * number))
        assert sum(path.stat().st_size for path in tmp_path.iterdir()) <= 1000
    assert (cache.get("0"), cache.get("49")) == (None, b"1" * 187) and (tmp_path / "mine").exists()
    for path in tmp_path.iterdir():
        path.write_bytes(path.read_bytes()[:-1])
    assert cache.get("49") is None


def test_a_batch_shares_no_memory_with_rows_that_are_still_held(tmp_path):
    (tmp_path / "a.parquet").write_bytes(parquet_of({"id": range(3), "x": [[1], [2, 3], [4]]}))
    data = ShardedDataset(tmp_path)
    data[1]["x"][:] = 0
    assert data[1]["x"].tolist() == [2, 3] and ids_of(data.__fe_take__(np.array([2, 0, 2]))) == [2, 0, 2]


def test_a_server_that_drops_for_a_moment_loses_no_row(s3):  # noqa: F811
    s3("""
import bucket, fsspec, fe
from shard_files import content_of, ids_of

for number in range(24):
    content = content_of("parquet", range(14 * number, 14 * number + 14))
    fsspec.filesystem("s3").pipe(f"bucket/train-{number}.parquet", content)
data = fe.dataset.ShardedDataset("s3://bucket/train-*.parquet", buffer_bytes=2000)
pipeline, rows = fe.Pipeline(data, batch_size=2, num_process=0, on_error="skip", max_skipped=1), []
for batch in pipeline("train"):
    if not rows:
        bucket.drop(1)
    rows += ids_of(batch)
assert sorted(rows) == list(range(24 * 14)) and not pipeline.runtime.skipped
""")
