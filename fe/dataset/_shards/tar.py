"""WebDataset shards: a tar file in which the files of a sample are neighbours, and differ only in their extensions."""

import io
import json
import re
import tarfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa

from fe.dataset._shards import blocks
from fe.dataset._shards.blocks import BlockFormat, Scan
from fe.dataset._shards.files import ShardFile
from fe.dataset._shards.format import MAX_ROW_BYTES, Chunk, Damaged, Indexed, Types, too_large
from fe.dataset._shards.index import ShardIndex
from fe.op.numpyop._block import objects

KEY = "__key__"
"""The column of the name that a sample's files share."""

_NAME = re.compile(r"(?!(?:\./)?__\w+__/)((?:.*/)?[^./][^./]*)\.([^/]+)", re.DOTALL)
"""A file's name up to its first dot, and the rest. Hidden files and those in a folder such as `__MACOSX` have none."""

_DECODERS: dict[str, Callable[[bytes], Any]] = {
    **dict.fromkeys(("cls", "cls2", "index", "inx"), lambda content: np.int64(int(content))),
    **dict.fromkeys(("txt", "text", "transcript"), lambda content: content.decode("utf-8-sig")),
    "json": json.loads,
    "npy": lambda content: np.lib.format.read_array(io.BytesIO(content), allow_pickle=False),
}
"""By a file's last extension, what makes its value. Any other file stays bytes."""


@dataclass
class Tar(BlockFormat):
    same_columns: ClassVar[bool] = False

    def walk(self, scan: Scan, file: ShardFile) -> ShardIndex:
        names, rows, last = {KEY: None}, 0, None
        try:
            with tarfile.open(fileobj=scan, mode="r|", bufsize=1 << 16) as archive:  # type: ignore[call-overload]
                for key, name, member in _members(archive):
                    if member.size > MAX_ROW_BYTES:
                        raise too_large(f"{file.shown}, at {member.name},")
                    if key != last and member.offset - scan.start >= blocks.BLOCK_BYTES:
                        scan.cut(member.offset - scan.start, rows)
                        rows = 0
                    names[name], rows, last = None, rows + (key != last), key
                scan.cut(archive.offset - scan.start, rows)
        except tarfile.TarError as error:
            raise Damaged(f" is no tar file, or is damaged or cut short ({error})") from error
        nbytes = scan.start
        while scan.read(1 << 16) or scan.held:  # tarfile takes a damaged header, or none, for the end.
            if scan.held.count(0) < len(scan.held):
                raise Damaged(f" is damaged at byte {nbytes:,}, or goes on after its end")
            scan.cut(len(scan.held), 0)
        if scan.start - nbytes < tarfile.BLOCKSIZE:
            raise Damaged(" is cut short")
        return ShardIndex(schema=pa.schema([(name, pa.binary()) for name in names]), nbytes=nbytes)

    def parse(self, content: bytes, line: int, shard: Indexed, types: Types) -> Chunk:
        samples: list[dict[str, Any]] = []
        faults = {}
        with tarfile.open(fileobj=io.BytesIO(content), mode="r:") as archive:
            for key, name, member in _members(archive):
                if not samples or key != samples[-1][KEY]:
                    samples.append({KEY: key})
                if name not in types:
                    continue
                try:
                    if name in samples[-1]:
                        raise ValueError("it is there twice")
                    samples[-1][name] = self._decoded(
                        name, content[member.offset_data : member.offset_data + member.size]
                    )
                except (ValueError, OverflowError, EOFError, RecursionError) as error:
                    faults[len(samples) - 1] = f", file {member.name}, cannot be read ({error})"
        for place, sample in enumerate(samples):
            for name in sorted(types.keys() - sample.keys())[: place not in faults]:
                faults[place] = (
                    f" has no file {sample[KEY]}.{name} beside the others of that sample, as `tar --sort=name` would "
                    "put it. If only some samples have one, choose the extensions that all have with `columns`"
                )
        good = [sample for place, sample in enumerate(samples) if place not in faults]
        return Chunk(len(samples), {name: _column([sample[name] for sample in good]) for name in types}, faults)

    def _decoded(self, name: str, content: bytes) -> Any:
        if name in self.dtypes:
            kind, text = self.dtypes[name], content.decode("utf-8-sig")
            return text if kind == pa.string() else pa.array([text.strip()]).cast(kind).to_numpy(False)[0]
        decoder = _DECODERS.get(name.rpartition(".")[2])
        return decoder(content) if decoder else content


def _members(archive: tarfile.TarFile) -> Iterator[tuple[str, str, tarfile.TarInfo]]:
    """Each file of a sample, with the sample's key and its own extension."""
    while (member := archive.next()) is not None:
        archive.members.clear()  # type: ignore[attr-defined]
        if (found := _NAME.fullmatch(member.name)) and not member.isdir():
            if not member.isreg() or member.issparse():
                raise Damaged(f" holds {member.name} as a link or a sparse file. Pack it with `tar --dereference`")
            yield found[1], found[2].lower(), member


def _column(values: list[Any]) -> np.ndarray:
    return np.array(values) if values and isinstance(values[0], np.generic) else objects(values)
