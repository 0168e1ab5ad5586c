"""Small shards in every format, whose rows are numbered by the column `id`."""

import bz2
import gzip
import io
import json
import lzma
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from fe._collective import Group, samples_in
from fe._core.modes import Phase

PACKERS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": lambda content: pa.compress(content, "zstd", asbytes=True),
    "lz4": lambda content: pa.compress(content, "lz4", asbytes=True),
}


def tar_of(members):
    """A tar file of (name, content) pairs."""
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        for name, content in members:
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def parquet_of(table, **options):
    pq.write_table(pa.table(table), buffer := io.BytesIO(), **options)
    return buffer.getvalue()


def content_of(suffix, ids):
    """A shard with the columns `id` and `txt`. In a tar file, the first is called `cls`."""
    kind, _, packed = suffix.partition(".")
    if kind == "parquet":
        table = {"id": np.array(ids, np.int64), "txt": pa.array([f'"{n}",\né' for n in ids], pa.string())}
        content = parquet_of(table, row_group_size=7)
    elif kind == "jsonl":
        content = "".join(json.dumps({"id": n, "txt": f'"{n}",\né'}) + "\n" for n in ids).encode()
    elif kind == "csv":
        content = ("id,txt\n" + "".join(f'{n},"""{n}"",\né"\n' for n in ids)).encode()
    else:
        content = tar_of(
            (f"a.b/{n}.{name}", text.encode()) for n in ids for name, text in (("cls", str(n)), ("txt", f'"{n}",\né'))
        )
    return PACKERS[packed](content) if packed else content


def write_shards(folder, suffix, sizes):
    """Shards of these sizes, and the pattern that matches them."""
    edges = np.cumsum([0, *sizes]).tolist()
    for number in range(len(sizes)):
        (folder / f"part-{number:02}.{suffix}").write_bytes(content_of(suffix, range(edges[number], edges[number + 1])))
    return str(folder / f"part-*.{suffix}")


def ids_of(columns):
    return np.ravel(columns.get("id", columns.get("cls", ()))).tolist()


def loader_of(pipeline, mode="train", rank=0, size=1, epoch=1):
    """The loader of one rank. Nothing that it is used for has ranks talk to one another."""
    group = Group()
    group.rank, group.size = rank, size
    return pipeline.runtime.loader(Phase(mode, epoch), group=group)


def batches_of(loader):
    """The ids in each batch that count."""
    return [ids_of(batch)[: samples_in(batch)] for batch in loader]
