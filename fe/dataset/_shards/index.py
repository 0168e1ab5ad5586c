"""What one reading of a shard has learnt of it, so that a pass can be laid out without reading it again."""

import base64
import functools
import json
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

ROWS, START, SIZE, LINE, CHECKSUM = range(5)
"""The columns of `ShardIndex.blocks`. A start and a size count unpacked bytes. Parquet has only the rows."""


@dataclass
class ShardIndex:
    """The index of one shard. It holds none of the shard's values.

    Attributes:
        blocks: A row for each part that can be read by itself. A damaged line counts among its rows.
        schema: The columns, with the types that this shard alone would give them.
        nullable: The columns that lack some value.
        huge: Those that hold whole numbers which a float would round.
        nbytes: About how much memory its rows take.
        digest: Changes with the content.
        damage: Why none of it can be read, as the rest of a sentence that begins with its name.
        fault: Likewise, what is wrong with the first of its rows that cannot be read.
        details: What its format keeps besides, as plain data.
    """

    blocks: np.ndarray = field(default_factory=lambda: np.zeros((0, 5), np.int64))
    schema: pa.Schema = field(default_factory=lambda: pa.schema([]))
    nullable: list[str] = field(default_factory=list)
    huge: list[str] = field(default_factory=list)
    nbytes: int = 0
    digest: str = ""
    damage: str = ""
    fault: str = ""
    details: dict[str, Any] = field(default_factory=dict)

    @property
    def rows(self) -> int:
        return sum(self.blocks[:, ROWS].tolist())

    def to_text(self) -> str:
        schema = base64.b64encode(self.schema.serialize()).decode()
        return json.dumps({**vars(self), "blocks": self.blocks.tolist(), "schema": schema})

    @classmethod
    def from_text(cls, text: str | bytes) -> "ShardIndex":
        fields = json.loads(text)
        fields["blocks"] = np.array(fields["blocks"], np.int64).reshape(-1, 5)
        fields["schema"] = _schema(fields["schema"])
        return cls(**fields)


@functools.lru_cache(64)
def _schema(text: str) -> pa.Schema:
    return pa.ipc.read_schema(pa.py_buffer(base64.b64decode(text)))
