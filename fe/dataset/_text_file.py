"""Read the bytes or the text of a file, which may be compressed."""

import codecs
import json
import lzma
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

from fe._core.errors import DataError
from fe._core.files import Location, PathLike, as_path, size_of

_HELD = 2**26  # The bytes that are unpacked into memory before it is known that the file keeps to its limit.


def unpack_limit(packed_size: int) -> int:
    """The most bytes that a compressed file of this size may unpack to."""
    return max(2**28, 200 * packed_size)


def read_text(path: PathLike | Location, encoding: str | None = None, errors: str = "strict") -> str:
    """The file's text, without a byte-order mark or an end-of-file mark. Without an `encoding` it must be Unicode."""
    path = as_path(path)
    return _decoded(read_bytes(path), path, encoding, errors)


def read_utf8(path: PathLike | Location, encoding: str | None = None, errors: str = "strict") -> bytes:
    """What `read_text` gives, in UTF-8. A file that is so already is not decoded."""
    path = as_path(path)
    data = read_bytes(path)
    if encoding in (None, "utf-8") and _is_plain_utf8(data):
        return data
    return _decoded(data, path, encoding, errors).encode()


def _is_plain_utf8(data: bytes) -> bool:
    import pyarrow as pa

    offsets = pa.array([0, len(data)], pa.int64()).buffers()[1]
    try:
        pa.LargeStringArray.from_buffers(1, offsets, pa.py_buffer(data)).validate(full=True)
    except pa.ArrowInvalid:
        return False
    return not (0 in data or data.startswith(codecs.BOM_UTF8) or data.endswith(b"\x1a"))


def _decoded(data: bytes, path: Location, encoding: str | None, errors: str) -> str:
    encoding = encoding or json.detect_encoding(data)
    try:
        text = data.decode(encoding, errors)
    except UnicodeDecodeError as error:
        before, fault = error.object[: error.start].decode(encoding, "replace"), error.object[error.start : error.end]
    else:
        if "\0" not in text:
            return text.lstrip("\ufeff").removesuffix("\x1a")
        before, fault = text.partition("\0")[0], b"\0"
    line = before.count("\n") + 1
    raise DataError(
        f"{path}, line {line}: the bytes {fault!r} are not {encoding} text. Save the file as UTF-8, or name its "
        "encoding, such as encoding='cp1252' for Excel in Western languages. The name of a compressed file must end "
        "in .gz, .bz2, .xz or .zip. Save a workbook as CSV, and read Parquet with ParquetDataset."
    )


def read_bytes(path: PathLike | Location) -> bytes:
    """The file's content, unpacked if the ending of its name is that of a compression."""
    path = as_path(path)
    with path.open("rb") as packed, unpacked(packed, path) as file:
        if file is packed:
            return file.read()
        if len(data := file.read(_HELD)) < _HELD:
            return data
        size, limit = len(data), unpack_limit(size_of(path))
        while block := file.read(2**20):
            _check_size(size := size + len(block), limit, path)
        file.seek(0)
        return file.read()


@contextmanager
def unpacked(packed: IO[bytes], path: Location) -> Iterator[IO[bytes]]:
    """Yield the open file `path` as a stream that undoes its compression, and name any damage that the block meets."""
    from fsspec.compression import compr
    from fsspec.utils import infer_compression

    kind = infer_compression(path.name)
    try:
        with _only_member(packed, path) if kind == "zip" else compr[kind](packed, mode="rb") as file:
            yield file
    except (OSError, EOFError, RuntimeError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        if not kind or isinstance(error, ConnectionError | TimeoutError) or getattr(error, "errno", None):
            raise  # The disk or the server is at fault, not the file.
        raise DataError(
            f"{path} cannot be unpacked as {kind}: it is damaged, cut short, locked or wrongly named ({error}). "
            "Copy it again, or unpack it first."
        ) from error


def _only_member(packed: IO[bytes], path: Location) -> IO[bytes]:
    archive = zipfile.ZipFile(packed)
    members = [one for one in archive.infolist() if not one.is_dir() and "__MACOSX" not in one.filename]
    if len(members) != 1:
        raise DataError(f"{path} holds {len(members)} files, not one. Unpack it, and name the one to read.")
    _check_size(members[0].file_size, unpack_limit(size_of(path)), path)
    return archive.open(members[0])


def _check_size(size: int, limit: int, path: Location) -> None:
    if size > limit:
        raise DataError(f"{path} unpacks past its limit of {limit:,} bytes. If you trust it, unpack it first.")
