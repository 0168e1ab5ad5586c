"""An iterator's items, kept so that they can be read again."""

import pickle
import tempfile
import weakref
from collections.abc import Iterator
from typing import Any

from fe.dataset._samples import to_sample

_IN_MEMORY = 64 << 20


class Recording:
    """Gives the items of an iterator from the first, each time. Past 64 MiB they go to a nameless temporary file."""

    def __init__(self, items: Iterator[Any], recorded: bytes = b"") -> None:
        self._items = items
        self._file = tempfile.SpooledTemporaryFile(_IN_MEMORY)  # noqa: SIM115
        self._size = self._file.write(recorded)
        weakref.finalize(self, self._file.close)

    def __reduce__(self) -> tuple[Any, ...]:
        self._file.seek(0)
        return Recording, (self._items, self._file.read())

    def __iter__(self) -> Iterator[dict[str, Any]]:
        import cloudpickle

        offset = 0
        while True:
            self._file.seek(offset)
            if offset < self._size:
                sample = pickle.load(self._file)
            else:
                try:
                    sample = to_sample(next(self._items))
                except StopIteration:
                    return
                self._size += self._file.write(cloudpickle.dumps(sample))
            offset = self._file.tell()
            yield sample
