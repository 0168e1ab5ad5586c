"""Read a text file whose compression and encoding are not known."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zipfile
import zlib
from contextlib import suppress
from itertools import islice

from fe._core.errors import DataError

_BOMS = {  # UTF-32's comes first, as it starts with UTF-16's.
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_NOT_TEXT = {
    b"PK\x03\x04": "a spreadsheet or an archive of several files. Save the table as CSV",
    b"\xd0\xcf\x11\xe0": "an Excel workbook. Save the table as CSV",
    b"PAR1\x15": "a Parquet file. Read it with ParquetDataset",
    b"ARROW1\0": "an Arrow file. Read it with pyarrow, and pass the table to NumpyDataset",
    b"SQLite format 3\0": "a SQLite database. Export the table as CSV",
    b"\x89HDF": "an HDF5 file. Export the table as CSV",
    b"\x28\xb5\x2f\xfd": "compressed with Zstandard. Unpack it first",
    b"\x04\x22\x4d\x18": "compressed with LZ4. Unpack it first",
    b"7z\xbc\xaf": "a 7-Zip archive. Unpack it first",
    b"Rar!\x1a": "a RAR archive. Unpack it first",
}


def read_text(path: str, encoding: str | None, errors: str) -> str:
    """The file's text, without a byte-order mark or an end-of-file mark. A given `encoding` wins over detection."""
    return _decode(_read_bytes(path), path, encoding, errors).lstrip("\ufeff").removesuffix("\x1a")


def _read_bytes(path: str) -> bytes:
    with open(path, "rb") as file:
        data = file.read()
    try:
        if data.startswith(b"\x1f\x8b"):
            data = gzip.decompress(data)
        elif re.match(rb"BZh\d1AY&SY", data):
            data = bz2.decompress(data)
        elif data.startswith(b"\xfd7zXZ\0"):
            data = lzma.decompress(data)
        elif data.startswith(b"PK\x03\x04"):
            with zipfile.ZipFile(io.BytesIO(data)) as archive:
                names = [name for name in archive.namelist() if not name.endswith("/") and "__MACOSX" not in name]
                data = archive.read(names[0]) if len(names) == 1 else data
    except RuntimeError as error:  # It has a password, or a method that Python lacks.
        raise DataError(f"{path} is a zip file that Python cannot unpack ({error}). Unpack it first.") from error
    except (OSError, EOFError, ValueError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        raise DataError(f"{path} is compressed, but is damaged or cut short ({error}). Copy it again.") from error
    for magic, what in _NOT_TEXT.items():
        if data.startswith(magic):
            raise DataError(f"{path} is not text but {what}.")
    return data


def _decode(data: bytes, path: str, encoding: str | None, errors: str) -> str:
    encoding = encoding or _guess_encoding(data, errors)
    try:
        text = data.decode(encoding, errors)
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding, "replace").count("\n") + 1
        raise DataError(
            f"{path}, line {line}: the bytes {data[error.start : error.end]!r} are not {encoding} text. Save the file "
            "as UTF-8, or name its encoding, such as encoding='cp1251' or encoding='shift_jis'."
        ) from None
    if (place := text.find("\0")) >= 0:
        line = text.count("\n", 0, place) + 1
        raise DataError(f"{path}, line {line}: a zero byte. The file is not {encoding} text, or it is damaged.")
    return text


def _guess_encoding(data: bytes, errors: str) -> str:
    for bom, encoding in _BOMS.items():
        if data.startswith(bom):
            return encoding
    even, odd = data[0:1000:2].count(0), data[1:1000:2].count(0)
    if abs(even - odd) > len(data[:1000]) / 8:
        return "utf-16-le" if odd > even else "utf-16-be"
    with suppress(UnicodeDecodeError):
        data.decode("utf-8", errors)
        return "utf-8"
    # Western text has lone accents. Runs of them mean another script, or UTF-8 with a damaged byte.
    runs = [run[0] for run in islice(re.finditer(rb"[\x80-\xff]+", data), 10_000)]
    foreign = sum(len(run) for run in runs if len(run) > 2) > sum(map(len, runs)) / 2
    utf8 = sum(run.decode("utf-8", "ignore").encode() == run for run in runs) > len(runs) / 10
    return "utf-8" if foreign or utf8 else "cp1252"
