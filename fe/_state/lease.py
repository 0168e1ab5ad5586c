"""The right to write into a directory of checkpoints, on storage that has no locks.

The holder is named in the file `fe-lease-<number>.json` with the highest number, which it rewrites every few seconds.
A run takes over by making the next number's file, which only one can do.
"""

import json
import os
import re
import secrets
import socket
import threading
import time
from contextlib import suppress
from typing import Any

from fe._core.errors import CheckpointError
from fe._core.processes import is_alive, process_mark
from fe._state.storage import Storage

RENEWAL_SECONDS = 5.0
TERM_SECONDS = 30.0
"""How long a holder on another host must be silent to count as gone."""
_SKEW_SECONDS = 600.0
"""By how much the clocks of two hosts may differ."""

_FILE = re.compile(r"fe-lease-(\d+)\.json")
_HELD: set[str] = set()
"""The tokens of this process's leases."""


class LeaseLost(CheckpointError):
    """Another run has taken over, so this one's traces must write nothing more either."""


class Lease:
    """Held from its construction until `release`. A directory whose holder lives is refused.

    Attributes:
        lost: Another run has taken over, as this one was silent for too long.
    """

    def __init__(self, files: Storage) -> None:
        self._files, self._token, self._released = files, secrets.token_hex(8), threading.Event()
        self.lost = False
        files.root.mkdir(parents=True, exist_ok=True)
        numbers = self._numbers()
        if numbers:
            self._outwait(numbers[-1])
        self._number = max(numbers, default=0) + 1
        _HELD.add(self._token)
        self._renewer = threading.Thread(target=self._renew, name="fe-lease", daemon=True)
        try:
            with suppress(FileExistsError):  # It may be this run's own, if the library sent the request twice.
                files.create(_name(self._number), self._content())
            if not self._is_held():
                raise self._refusal({})
            for number in numbers:
                files.remove(_name(number))
        except BaseException:
            self.release()
            raise
        self._renewer.start()

    def confirm(self) -> None:
        """Raise unless this run still holds the lease."""
        if self.lost or not self._is_held():
            self.lost = True
            raise LeaseLost(
                f"Another run has taken over {self._files.root}, or its lease was deleted, so this one stops without "
                "writing there again. If no other is going on, run the script again."
            )

    def release(self) -> None:
        self._released.set()
        _HELD.discard(self._token)
        if self._renewer.is_alive():
            self._renewer.join()
        with suppress(Exception):  # Out of reach, it runs out by itself.
            if self._read(self._number).get("token") == self._token:
                self._files.remove(_name(self._number))

    def _outwait(self, number: int) -> None:
        """Return once the holder is known to be gone."""
        holder = self._read(number)
        with suppress(KeyError):
            alive = is_alive(holder["host"], holder["pid"], holder["process"])
            if holder["token"] in _HELD or (alive and holder["pid"] != os.getpid()):
                raise self._refusal(holder)
            if alive is not None or time.time() - holder["renewed"] > TERM_SECONDS + _SKEW_SECONDS:
                return
        deadline = time.monotonic() + TERM_SECONDS
        while time.monotonic() < deadline and number in self._numbers():
            time.sleep(RENEWAL_SECONDS / 5)
            if (now := self._read(number)) and now != holder:
                raise self._refusal(now)

    def _renew(self) -> None:
        while not (self.lost or self._released.wait(RENEWAL_SECONDS)):
            with suppress(Exception):  # The store may be away for a moment. Each write asks again.
                self.confirm()
                self._files.write(_name(self._number), self._content())

    def _is_held(self) -> bool:
        return self._numbers()[-1:] == [self._number] and self._read(self._number).get("token") == self._token

    def _numbers(self) -> list[int]:
        return sorted(int(found[1]) for found in map(_FILE.fullmatch, self._files.names()) if found)

    def _read(self, number: int) -> dict[str, Any]:
        """Empty if the file is gone, or not yet whole."""
        with suppress(FileNotFoundError, ValueError, TypeError):
            return dict(json.loads(self._files.read(_name(number))))
        return {}

    def _content(self) -> bytes:
        process = {"host": socket.gethostname(), "pid": os.getpid(), "process": process_mark(os.getpid())}
        return json.dumps({"token": self._token, **process, "renewed": time.time()}).encode()

    def _refusal(self, holder: dict[str, Any]) -> CheckpointError:
        who = f" (process {holder.get('pid')} on {holder.get('host')})" if holder else ""
        return CheckpointError(
            f"Another run is using {self._files.root} for its checkpoints{who}. Stop it, or give this RestoreWizard a "
            "directory of its own."
        )


def _name(number: int) -> str:
    return f"fe-lease-{number:06}.json"
