"""Have Spark or Ray write a table as Parquet. Their own tasks do it, so no row passes through the driver."""

import os
import secrets
import socket
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import pyarrow.fs

from fe._core.errors import DataError, check_choice
from fe._core.files import PathLike
from fe.distribute._tables.columns import Layout
from fe.distribute._tables.values import not_numbers

_CODECS = ("none", "uncompressed", "snappy", "gzip", "zstd", "lz4", "lz4_raw")
"""Those that Spark writes without further jars, and that Arrow reads."""

_ROW_GROUP_BYTES = 16 << 20


def is_from(data: Any, package: str, name: str) -> bool:
    """Whether `data` is of the class `name` in `package`, which is not imported for this."""
    return any(kind.__name__ == name and kind.__module__.startswith(f"{package}.") for kind in type(data).__mro__)


def check_compression(compression: str | None) -> str:
    """The codec that `compression` stands for."""
    name = compression.lower() if isinstance(compression, str) else compression
    return check_choice("compression", name, (None, *_CODECS)) or "snappy"


@contextmanager
def scratch_folder(parent: PathLike | None) -> Iterator[str]:
    """A new folder in `parent`, a path or URI, that is removed with all in it. By default, a temporary one."""
    where = os.fspath(tempfile.gettempdir() if parent is None else parent).removeprefix("file://")
    if "://" in where:
        filesystem, base = pyarrow.fs.FileSystem.from_uri(where)
    else:
        filesystem, base = pyarrow.fs.LocalFileSystem(), (where := os.path.abspath(os.path.expanduser(where)))
    name = f"fe-table-{secrets.token_hex(8)}"
    path, (address, mark, options) = f"{base.rstrip('/')}/{name}", where.partition("?" if "://" in where else "\0")
    try:
        if parent is None:
            os.mkdir(path, 0o700)  # Other users share the system's temporary folder.
        else:
            filesystem.create_dir(path)
        yield f"{address.rstrip('/')}/{name}/rows{mark}{options}"
    finally:
        with suppress(FileNotFoundError):
            filesystem.delete_dir(path)


def spark_frame(data: Any) -> Any:
    """`data` as a Spark SQL DataFrame if it is one, or a pandas-on-Spark frame. Otherwise None."""
    if is_from(data, "pyspark.pandas", "DataFrame"):
        return data.to_spark()
    return data if is_from(data, "pyspark.sql", "DataFrame") else None


def spark_is_local(frame: Any) -> bool:
    """Whether the executors see this machine's disk."""
    return not is_from(frame, "pyspark.sql.connect", "DataFrame") and str(
        frame.sparkSession.conf.get("spark.master", "")
    ).startswith("local")


def write_spark(frame: Any, layout: Layout, source: str, folder: str, compression: str) -> None:
    """Write the columns of `layout`."""
    kinds = dict(frame.dtypes)
    for column in layout.columns:
        if column.dtype and kinds[column.name].startswith(("string", "varchar", "char")):
            raise DataError(f"The column {column.name!r} of {source} {not_numbers('text')}")
    # Spark reads a bare name with a dot in it as a field of a struct.
    chosen = frame.select(*(f"`{name.replace('`', '``')}`" for name in layout.names))
    writer = chosen.write.option("parquet.block.size", _ROW_GROUP_BYTES)
    writer.parquet(folder if "://" in folder else f"file://{folder}", compression=compression)


def ray_is_local() -> bool:
    """Whether the Ray that is running has no machine but this one."""
    import ray

    return all(node["NodeManagerHostname"] == socket.gethostname() for node in ray.nodes() if node["Alive"])


def write_ray(dataset: Any, layout: Layout, folder: str) -> None:
    """Write the columns of `layout`, in files whose names are in the order of the rows."""
    chosen = dataset.select_columns(layout.names)
    options = chosen.context.execution_options  # They are those of the user's Dataset too.
    before, options.preserve_order = options.preserve_order, True
    try:
        chosen.write_parquet(folder)
    finally:
        options.preserve_order = before
