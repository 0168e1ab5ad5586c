"""Formats that are a run of records in a file, which may be compressed. One scan cuts such a file into blocks."""

import bz2
import gzip
import hashlib
import io
import lzma
import zlib
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from fe.dataset._shards.files import ShardFile
from fe.dataset._shards.format import (
    MAX_ROW_BYTES,
    Chunk,
    Damaged,
    Format,
    Indexed,
    Types,
    check_unpacked,
    finding_damage,
    too_large,
)
from fe.dataset._shards.index import START, ShardIndex

BLOCK_BYTES = 1 << 20
_SUSPECT_RATIO = 100

CODECS: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys((".gz", ".gzip", ".tgz"), gzip.open),
    ".bz2": bz2.open,
    ".xz": lzma.open,
    **dict.fromkeys((".zst", ".zstd"), lambda file: pa.CompressedInputStream(file, "zstd")),
    ".lz4": lambda file: pa.CompressedInputStream(file, "lz4"),
}
"""By a file's last suffix, what unpacks it."""


class Scan:
    """A file's unpacked bytes, read from front to back. They are held until `cut` makes a block of them.

    Attributes:
        held: The bytes since the last block.
        start: Where those begin.
    """

    def __init__(self, file: ShardFile, packed: Any, stream: Any) -> None:
        self._file, self._packed, self._stream = file, packed, stream
        self._vetted = False
        self._blocks: list[list[int]] = []
        self._digest = hashlib.sha256()
        self.held, self.start = bytearray(), 0

    def read(self, size: int) -> bytes:
        """Up to `size` more bytes. None are left if it gives none."""
        if len(self.held) > MAX_ROW_BYTES + 2 * BLOCK_BYTES:
            raise too_large(self._file.shown)
        content = self._stream.read(size)
        self.held += content
        self._digest.update(content)
        if not self._vetted and self.start + len(self.held) > _SUSPECT_RATIO * self._packed.tell():
            self._vetted = True
            _check_unpacking(self._file)
        return content

    def lines(self) -> Iterator[tuple[bytes, bool]]:
        """Again and again, the whole lines that are held after reading on, and whether they are the last."""
        while more := self.read(BLOCK_BYTES):
            if end := more.rfind(b"\n") + 1 or more.rfind(b"\r", 0, -1) + 1:
                yield bytes(self.held[: len(self.held) - len(more) + end]), False
        if self.held:
            yield bytes(self.held), True

    def cut(self, size: int, rows: int, line: int = 0) -> None:
        """Let go of the first `size` bytes, which hold `rows` records from the line numbered `line` on."""
        if rows:
            self._blocks.append([rows, self.start, size, line, zlib.crc32(self.held[:size])])
        del self.held[:size]
        self.start += size

    def finish(self, index: ShardIndex) -> None:
        index.blocks, index.digest = np.array(self._blocks, np.int64).reshape(-1, 5), self._digest.hexdigest()[:32]


@dataclass
class BlockFormat(Format):
    def walk(self, scan: Scan, file: ShardFile) -> ShardIndex:
        """Cut all of `scan` into blocks, and return what else there is to know of it."""
        raise NotImplementedError

    def parse(self, content: bytes, line: int, shard: Indexed, types: Types) -> Chunk:
        """The rows of a block that starts at the line numbered `line`."""
        raise NotImplementedError

    def seeks(self, file: ShardFile) -> bool:
        return _codec(file) is None

    def scan(self, file: ShardFile) -> ShardIndex:
        if not (file.size or self.seeks(file)):
            raise Damaged(" is empty, as no compressed file is")
        with finding_damage(), _unpacked(file) as streams:
            index = self.walk(scan := Scan(file, *streams), file)
        scan.finish(index)
        return index

    def read(self, shard: Indexed, blocks: range, types: Types) -> Generator[Chunk, None, None]:
        file, listed = shard.file, shard.facts.blocks[blocks.start : blocks.stop]
        for (rows, _, _, line, checksum), content in zip(listed.tolist(), self._contents(file, listed), strict=True):
            if zlib.crc32(content) != checksum:
                raise file.changed()
            chunk = self.parse(content, line, shard, types)
            if chunk.size != rows:
                raise RuntimeError(f"A block of {file.shown} has {chunk.size} rows, but its index says {rows}.")
            yield chunk

    def _contents(self, file: ShardFile, blocks: np.ndarray) -> Iterator[bytes]:
        spans = blocks[:, START : START + 2].tolist()
        if self.seeks(file):
            yield from (file.read(start, start + size) for start, size in spans)
            return
        place = 0
        with _unpacked(file) as (_, stream):
            for start, size in spans:
                try:
                    with finding_damage():
                        while place < start and (passed := stream.read(min(start - place, 1 << 20))):
                            place += len(passed)
                        content, place = stream.read(size), start + size
                except Damaged as damage:  # It was whole when it was indexed.
                    raise file.changed() from damage
                yield content


def line_ends(content: bytes) -> int:
    """How many lines end in `content`, by the custom of any system."""
    return content.count(b"\n") + (b"\r" in content and content.count(b"\r") - content.count(b"\r\n"))


def _codec(file: ShardFile) -> Callable[[Any], Any] | None:
    return CODECS.get("." + file.name.lower().rpartition(".")[2])


@contextmanager
def _unpacked(file: ShardFile) -> Iterator[tuple[Any, Any]]:
    """The file, and the stream of what it holds."""
    codec, raw = _codec(file), file.open()
    with (
        io.BufferedReader(raw, 1 << 20) if file.is_remote else raw as packed,  # type: ignore[type-var]
        codec(packed) if codec else packed as stream,
    ):
        yield packed, stream


def _check_unpacking(file: ShardFile) -> None:
    """Refuse a file that unpacks past its limit. Without parsing it, that takes little time."""
    with _unpacked(file) as (packed, stream):
        size = 0
        while content := stream.read(1 << 20):
            check_unpacked(file, size := size + len(content), packed.tell())
