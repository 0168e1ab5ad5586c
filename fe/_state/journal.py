"""The history of a run, stored such that a checkpoint writes only what is new."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from fe._state.codec import from_bytes, is_plain, to_bytes

History = dict[tuple[Any, ...], Any]

_SEGMENT_BYTES = 1 << 16
"""New entries stay inside each checkpoint until they are this large. A short run's checkpoints so stand alone."""


@dataclass
class Journal:
    """A series of segments, each of which holds the entries that were added or dropped since the one before.

    Attributes:
        series: What the names of its files have in common. It is the number of the checkpoint that began it.
        count: The number of segments.
        sha256: A hash of all of them.
    """

    series: int = 0
    count: int = 0
    sha256: str = ""
    _stored: History = field(default_factory=dict)

    def file(self, number: int) -> str:
        return f"fe-history-{self.series:06}-{number:06}.safetensors"

    def news(self, history: History) -> tuple[bytes, bool]:
        """What `history` has that the segments lack, and whether that is to be the next segment.

        An entry that is not plain data is left out.
        """
        stored = self._stored
        added = {key: value for key, value in history.items() if key not in stored or stored[key] is not value}
        added = {key: value for key, value in added.items() if is_plain(value)}
        content = to_bytes({"added": added, "dropped": [key for key in stored if key not in history]})
        if is_segment := len(content) >= _SEGMENT_BYTES:
            self._stored = {key: value for key, value in history.items() if key in added or key in stored}
            self.count, self.sha256 = self.count + 1, chained(self.sha256, content)
        return content, is_segment

    def marks(self) -> dict[str, Any]:
        """What a checkpoint needs to find its segments again."""
        return {"series": self.series, "count": self.count, "sha256": self.sha256}


def chained(sha256: str, content: bytes) -> str:
    """The hash of a series of segments whose last is `content`, given that of the others."""
    return hashlib.sha256(sha256.encode() + content).hexdigest()


def replay(contents: Sequence[bytes]) -> History:
    """The history after all these segments."""
    history: History = {}
    for content in contents:
        news: Mapping[str, Any] = from_bytes(content)
        for key in news["dropped"]:
            del history[key]
        history.update(news["added"])
    return history
