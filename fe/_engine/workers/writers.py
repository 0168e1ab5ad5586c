"""Each worker's part in a checkpoint of torch models: it writes some of their tensors, and reads its own shards."""

import secrets
import threading
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from fe._core.errors import CheckpointError
from fe._core.files import Location
from fe._state.spread import Spread, filled
from fe._state.storage import Storage
from fe._state.store import name_of
from fe.summary import System


class Writers:
    """All workers make the same calls. If they do not share the directory, the first writes everything."""

    def __init__(self, system: System, directory: Location) -> None:
        self._group, self._network, self._files = system.engine.group, system.network.runtime, Storage(directory)
        self._channel: Any = None
        self._thread: threading.Thread | None = None

    def open(self) -> None:
        """Find out whether they do. The first has taken the directory."""
        group, files = self._group, self._files
        if (channel := group.side_channel()) is None:
            return
        name, seen = f".tmp-{group.broadcast(secrets.token_hex(4))}-shared", False
        group.from_first(lambda: files.write(name, b""))
        with suppress(OSError):
            seen = files.read(name) == b""
        blind = int(group.most([group.rank * (not seen)])[0])
        if not group.rank:
            files.remove(name)
        if blind and self._network.sharded_placements():
            raise CheckpointError(
                f"Each worker writes its own shards into {files.root}, but worker {blind} does not see that folder as "
                "the first does. Use a URI, or a folder that all nodes share."
            )
        self._channel = None if blind else channel

    def read(self, state: Any, index: Mapping[str, Any] | None) -> Any:
        """`state`, with this worker's shards of the tensors in `index`."""
        return filled(state, index, self._files, index["folder"], as_shards=True) if index else state

    def begin(self) -> Spread | None:
        """What takes this worker's tensors of the next checkpoint."""
        self.wait()
        return None if self._channel is None else Spread({}, self._channel)

    def write(self, spread: Spread | None, number: int | None) -> None:
        """Start to write them into the checkpoint `number`, which the first worker knows and has begun."""
        if spread is None:
            return
        folder = name_of(int(self._group.total([number or 0])[0]))

        def write() -> None:
            with suppress(Exception):  # The first worker is told of any failure, and raises it.
                spread.write(self._files, folder)

        if self._group.rank:
            self._thread = threading.Thread(target=write, name="fe-checkpoint", daemon=True)
            self._thread.start()

    def wait(self) -> None:
        """Wait until this worker has written its part."""
        if self._thread:
            self._thread.join()
