"""The notes by which a resumed run learns that another run has written its files meanwhile."""

import fnmatch
import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress

from fe._core.files import Location, names_in, write_file

_NOTE = ".fe-run-{}.json"


class Tenancy:
    """A run's hold on the files that it writes, which are given by paths with "*" for what varies.

    A run that can be resumed has a note in each folder, which says of each name whether it is still its own. It is
    needed until the run has ended and left files, as those show a later run by having been set aside. Beside the
    files of a writer that keeps no track of that, it stays.

    Args:
        run: What names the run, also after a resume. None if it cannot be resumed.
    """

    def __init__(self, run: str | None) -> None:
        self._note = run and _NOTE.format(run)
        self._folders: list[Location] = []

    def has_lost(self, paths: Iterable[Location]) -> bool:
        """Whether another run has taken any of `paths` from this one."""
        return any(self._note and _read(path.parent / self._note).get(path.name) is False for path in paths)

    def take(self, paths: Iterable[Location]) -> None:
        """Strike `paths` from the notes of other runs, and enter them in this one's."""
        taken: dict[Location, set[str]] = defaultdict(set)
        for path in paths:
            taken[path.parent.resolve()].add(path.name)
        for folder, names in taken.items():
            for other in set(fnmatch.filter(names_in(folder), _NOTE.format("*"))) - {self._note or ""}:
                held = _read(folder / other)
                if lost := set(filter(held.get, names)):
                    write_file(folder / other, json.dumps(held | dict.fromkeys(lost, False)))
            if self._note:
                write_file(folder / self._note, json.dumps(dict.fromkeys(sorted(names), True)))
                self._folders.append(folder)

    def leave(self, writers: Iterable[tuple[Sequence[Location], bool]]) -> None:
        """Delete the notes that `writers` can do without: each one's paths, and whether it can tell its own files."""
        unsure = (paths for paths, knows in writers if not (knows and any(map(_exists, paths))))
        needed = {path.parent.resolve() for paths in unsure for path in paths}
        for folder in set(self._folders) - needed:
            (folder / str(self._note)).unlink(missing_ok=True)


def _exists(pattern: Location) -> bool:
    return bool(fnmatch.filter(names_in(pattern.parent), pattern.name.replace("[", "[[]")))


def _read(note: Location) -> dict[str, bool]:
    with suppress(FileNotFoundError, PermissionError):
        return json.loads(note.read_text())
    return {}
