"""The folders `previous/<number>`, which take an earlier run's files out of a new run's way."""

import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from fe._core.files import PREVIOUS, Location, atomic_path, local_copy, move_file, previous_numbers, write_file


class Previous:
    """Sets files aside for one run. Those of one folder go into one new `previous/<number>` within it.

    Attributes:
        new_run: The run starts from nothing, rather than from a checkpoint or an `initial_epoch`.
        taken_over: Since that checkpoint, another run has written the files of the trace that is being asked.
    """

    def __init__(self, new_run: bool = True) -> None:
        self.new_run = new_run
        self.taken_over = False
        self._targets: dict[Location, Location] = {}

    def place_for(self, path: Location) -> Location:
        folder = path.parent.resolve()
        if folder not in self._targets:
            self._targets[folder] = folder / PREVIOUS / str(last_number(folder) + 1)
        return self._targets[folder] / path.name

    def move(self, paths: Iterable[Location]) -> None:
        """Move those of the files that exist."""
        for path in paths:
            if path.is_file():
                move_file(path, self.place_for(path))

    def copy(self, paths: Iterable[Location]) -> None:
        """Copy those of the files that exist, as the run goes on from them."""
        for path in paths:
            if path.is_file():
                copy_file(path, self.place_for(path))

    @contextmanager
    def keeping(self, path: Location) -> Iterator[None]:
        """Set aside what the small file `path` holds now, if the block changes that."""
        before = path.read_bytes() if path.is_file() else None
        yield
        if before is not None and before != path.read_bytes():
            self.write(path, before)

    def write(self, path: Location, content: bytes) -> None:
        """Set aside `content`, which `path` has held."""
        write_file(target := self.place_for(path), content)
        if isinstance(path, Path) and isinstance(target, Path) and target.stat().st_mode != path.stat().st_mode:
            shutil.copymode(path, target)


def copy_file(path: Location, target: Location) -> None:
    with local_copy(path) as source, atomic_path(target) as temporary:
        shutil.copyfile(source, temporary)
        if temporary.stat().st_mode != source.stat().st_mode:
            shutil.copymode(source, temporary)


def last_number(folder: Location) -> int:
    """That of the newest `previous/<number>` in `folder`, or 0."""
    return max(previous_numbers(folder), default=0)


def set_aside_since(path: Location, number: int) -> Location | None:
    """Where the file went that was at `path` while `number` was its folder's `last_number`, if it was set aside."""
    places = (path.parent / PREVIOUS / str(n) / path.name for n in previous_numbers(path.parent) if n > number)
    return next((place for place in places if place.is_file()), None)
