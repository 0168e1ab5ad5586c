"""Data sets, and the data of `predict`, at URIs."""

import gzip
import os
import uuid

import cv2
import fsspec
import numpy as np
import pandas as pd
import pytest
import torch
from bucket import s3  # noqa: F401
from isolation import offline  # noqa: F401

import fe
from fe.dataset import CSVDataset, DirDataset, LabeledDirDataset, ParquetDataset, PickleDataset
from fe.dataset._fingerprint import VARIES, fingerprint
from fe.dataset.data import mnist
from fe.op.numpyop import LambdaOp
from fe.op.numpyop.univariate import ReadImage
from fe.op.tensorop.model import ModelOp

TABLE = pd.DataFrame({"x": ["cat/1.png", "dog/2.png"], "y": [3, 4]})


def png(shade):
    return cv2.imencode(".png", np.full((2, 2), shade, np.uint8))[1].tobytes()


@pytest.fixture
def root(tmp_path, monkeypatch):
    """A folder of images in memory. Nothing may appear in the working directory."""
    monkeypatch.chdir(tmp_path)
    root, files = f"memory://{uuid.uuid4().hex}", fsspec.filesystem("memory")
    files.pipe({f"{root}/cat/1.png": png(10), f"{root}/dog/2.png": png(20)})
    yield root
    files.rm(root, recursive=True)
    assert not os.listdir(tmp_path)


def put(uri, content):
    fsspec.filesystem("memory").pipe(uri, content)
    return uri


@pytest.mark.parametrize(
    ("kind", "name", "write"),
    [
        (CSVDataset, "t[1].csv", lambda uri: put(uri, TABLE.to_csv(index=False).encode())),
        (CSVDataset, "t.csv.gz", lambda uri: put(uri, gzip.compress(TABLE.to_csv(index=False).encode()))),
        (ParquetDataset, "t.parquet", TABLE.to_parquet),
        (PickleDataset, "t.pkl.gz", TABLE.to_pickle),
    ],
)
def test_a_table_and_the_images_beside_it(root, kind, name, write):
    write(f"{root}/{name}")
    table = kind(f"{root}/{name}")
    assert (table.parent_path, list(table)) == (root, TABLE.to_dict("records"))
    pipeline = fe.Pipeline(
        test_data=table, batch_size=2, ops=ReadImage("x", "x", parent_path=table.parent_path), num_process=0
    )
    assert pipeline.get_results("test")["x"][:, 0, 0, 0].tolist() == [10, 20]


def test_a_partitioned_folder(root):
    for part in (0, 1):
        TABLE[part : part + 1].to_parquet(f"{root}/table/part={part}/a.parquet", index=False)
    table = ParquetDataset(f"{root}/table/", filters=[("part", "=", 1)])
    assert (table.parent_path, list(table)) == (f"{root}/table", [{"x": "dog/2.png", "y": 4, "part": 1}])


def test_folders_list_as_local_ones_do(root):
    for name in ("cat/.DS_Store", "__MACOSX/cat/1.png", "cat/a.txt", "dog/pup/3.PNG"):
        put(f"{root}/{name}", b"x")
    labeled = LabeledDirDataset(root, file_extension=".png")
    assert labeled.mapping == {"cat": 0, "dog": 1, "dog/pup": 2}
    assert labeled["x"] == [f"{root}/cat/1.png", f"{root}/dog/2.png", f"{root}/dog/pup/3.PNG"]
    assert DirDataset(f"{root}/dog/", recursive_search=False)["x"] == [f"{root}/dog/2.png"]


def test_mistakes_are_named(root):
    with pytest.raises(FileNotFoundError, match=f"{root}/cats does not exist.*Did you mean 'cat'"):
        DirDataset(f"{root}/cats")
    with pytest.raises(IsADirectoryError):
        CSVDataset(f"{root}/cat")
    with pytest.raises(fe.DataError, match=f"{root}/t.csv, line 3"):
        CSVDataset(put(f"{root}/t.csv", b"a,b\n1,x\n2\n"))
    with pytest.raises(ValueError, match="local folder.*is the URI"):
        mnist.load_data(root_dir=root)


def test_predict_reads_folders_tables_and_arrays(root):
    def estimator(*ops):
        model = fe.build(torch.nn.Identity, None)
        shade = LambdaOp(lambda x: np.float32(x).mean().reshape(1), "x", "x")
        return fe.Estimator(fe.Pipeline(ops=[*ops, shade]), fe.Network(ModelOp(model, "x", "shade")), epochs=1)

    TABLE.to_csv(f"{root}/t.csv", index=False)
    TABLE.to_parquet(f"{root}/t.parquet")
    images = estimator(ReadImage("x", "x"))
    for name in ("t.csv", "t.parquet"):
        found = images.predict(f"{root}/{name}", keep="y")
        assert (found["shade"].tolist(), found["y"].tolist()) == ([[10], [20]], [3, 4])
    with pytest.warns(UserWarning, match="not images were left out: 2"):
        found = images.predict(root)
    assert (found["shade"].tolist(), found["file"].tolist()) == ([[10], [20]], ["cat/1.png", "dog/2.png"])
    with fsspec.open(f"{root}/x.npy", "wb") as file:
        np.save(file, np.array([[1, 3], [5, 7]]))
    assert estimator().predict(f"{root}/x.npy")["shade"].tolist() == [[2], [6]]


IN_A_BUCKET = """
import cv2, fsspec, numpy as np, pandas as pd
import fe
from fe.dataset import CSVDataset, LabeledDirDataset, ParquetDataset, PickleDataset
from fe.op.numpyop.univariate import ReadImage

if __name__ == "__main__":
    table = pd.DataFrame({"x": [f"images/{shade // 4}/{shade}.png" for shade in range(8)]})
    for shade, name in enumerate(table.x):
        image = cv2.imencode(".png", np.full((2, 2), shade, np.uint8))[1]
        fsspec.filesystem("s3").pipe(f"bucket/{name}", image.tobytes())
    table.to_csv("s3://bucket/t.csv.gz", index=False)
    table.to_pickle("s3://bucket/t.pkl")
    fsspec.filesystem("s3").pipe("bucket/t.parquet", table.to_parquet())
    kinds = {"csv.gz": CSVDataset, "parquet": ParquetDataset, "pkl": PickleDataset}
    tables = [kind(f"s3://bucket/t.{ending}") for ending, kind in kinds.items()]
    assert all((one["x"], one.parent_path) == (list(table.x), "s3://bucket") for one in tables)
    for data in (tables[0], LabeledDirDataset("s3://bucket/images")):
        read = ReadImage("x", "x", parent_path=getattr(data, "parent_path", ""))
        pipeline = fe.Pipeline(test_data=data, batch_size=2, ops=read, num_process=2)
        print([int(image[0, 0, 0]) for batch in pipeline.get_results("test", num_steps=4) for image in batch["x"]])
"""


def test_loading_workers_read_from_a_bucket(s3):  # noqa: F811
    assert s3(IN_A_BUCKET).stdout.splitlines() == [str(list(range(8)))] * 2


@pytest.mark.parametrize("count", [2, 40])
@pytest.mark.parametrize("kind", ["folders", "table"])
def test_images_in_a_store_are_known_by_their_sizes_as_local_ones_are(root, kind, count, tmp_path_factory, monkeypatch):
    files, local = fsspec.filesystem("memory"), tmp_path_factory.mktemp("local") / "data"
    names = [f"cat/{number}.png" for number in range(count)]
    files.pipe({f"{root}/{name}": png(1) for name in names} | {f"{root}/.t.csv": "\n".join(["x", *names]).encode()})
    files.get(root, str(local), recursive=True)

    def make(folder):
        return LabeledDirDataset(folder) if kind == "folders" else CSVDataset(f"{folder}/.t.csv")

    data, asked, info = make(root), [], type(files).info
    monkeypatch.setattr(type(files), "info", lambda self, path: asked.append(path) or info(self, path))
    before = fingerprint(data)
    monkeypatch.undo()
    assert before == fingerprint(make(local)) and VARIES not in before.values() and len(asked) < 10
    put(f"{root}/cat/1.png", png(1) + b"more")
    assert [name for name, fact in fingerprint(data).items() if fact != before[name]] == ["file sizes of column 'x'"]


@pytest.mark.parametrize("scheme", ["https", "unknown"])
def test_addresses_that_are_no_files_in_a_store_count_as_text(scheme, monkeypatch):
    asked = []
    monkeypatch.setattr(fsspec, "url_to_fs", lambda uri, **_: asked.append(uri) or fsspec.filesystem("unknown"))
    one, other = (fingerprint([f"{scheme}://host.invalid/{n}.png" for n in (1, last)]) for last in (2, 3))
    assert one["samples"] != other["samples"] and one["file sizes of samples"] == VARIES
    assert bool(asked) == (scheme == "unknown")
