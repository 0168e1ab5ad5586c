"""The trace that writes results as a table."""

import csv
import io
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fe._core.data import Data
from fe._core.errors import DataError, did_you_mean, warn
from fe._core.files import PathLike, atomic_path
from fe._core.keys import WILDCARD, Keys, base_key, parse_keys, to_list, unique
from fe._core.modes import MODES
from fe._core.part import made_at
from fe._core.spreadsheet import inert
from fe._plan.spec import TraceSpec
from fe.backend._dispatch import to_number
from fe.summary.system import is_log_step
from fe.trace.adapt._run import loss_keys, traces_beside
from fe.trace.io._cells import as_text, per_sample
from fe.trace.trace import Trace

__all__ = ["CSVLogger"]

_PLACE = ["mode", "epoch", "step", "batch", "ds_id"]
"""The first columns, by which a file is known to be a CSVLogger's."""
_INSTANCE = "instance_id"

Row = dict[str, str]


def _cells(name: str, value: Any) -> Iterator[tuple[str, str]]:
    """The columns of a value and their text: one for a scalar, else one for each element."""
    if isinstance(value, Mapping | list | tuple):
        for part, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _cells(f"{name}_{part}", item)
    elif value is not None:
        array = to_number(value)
        for index in np.ndindex(array.shape):
            text = as_text(array[index])
            yield inert("_".join([name, *map(str, index)])), "-1e999" if text == "-inf" else inert(text)


class _Table:
    """A CSV file that grows by rows and by columns."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.columns = list(_PLACE)
        self.length = 0

    def size(self) -> int:
        return self.path.stat().st_size if self.path.exists() else 0

    def read(self) -> Iterator[Row]:
        """The rows in the file, if there is one. Someone else's file is refused."""
        if not self.path.exists():
            return
        with open(self.path, newline="", encoding="utf-8-sig", errors="replace") as file:
            reader = csv.reader(file)
            try:
                header = next(filter(None, reader), _PLACE)
            except csv.Error:
                header = []
            if header[: len(_PLACE)] != _PLACE:
                raise FileExistsError(
                    f"CSVLogger will not overwrite {self.path}, which it did not write: its first columns are not "
                    f"{', '.join(_PLACE)}. Move that file, or choose another filename."
                )
            for cells in reader:
                if len(cells) > 1 and cells[0] in MODES and cells[1].isdecimal():  # A crash may leave part of a row.
                    yield {name: cell for name, cell in zip(header, cells, strict=False) if cell}

    def keep(self, rows: Iterable[Row], columns: Iterable[str]) -> None:
        """Replace the file with `rows`, which may be read from it meanwhile."""
        names, length = list(columns), 0
        with atomic_path(self.path) as temporary, open(temporary, "w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, names, extrasaction="ignore")
            writer.writeheader()
            for row in rows:
                writer.writerow(row)
                length += 1
        self.columns, self.length = names, length

    def drop(self, unwanted: Callable[[Row], bool]) -> None:
        """Remove some rows, and the columns that only they fill."""
        used = unique(name for row in self.read() if not unwanted(row) for name in row)
        self.keep(itertools.filterfalse(unwanted, self.read()), unique([*_PLACE, *used]))

    def append(self, rows: list[Row]) -> None:
        columns = unique([*self.columns, *(name for row in rows for name in row)])
        if columns != self.columns or not self.path.exists():
            self.keep(self.read(), columns)
        text = io.StringIO()
        csv.DictWriter(text, columns).writerows(rows)
        with open(self.path, "ab") as file:
            file.write(text.getvalue().encode(errors="backslashreplace"))
        self.length += len(rows)


class CSVLogger(Trace):
    """Writes results to a CSV file: a row for each logged train step, and one for each mode's part of an epoch.

    The columns are `mode`, `epoch`, `step`, `batch` (empty in an epoch's row), `ds_id`, and then the keys as they
    appear. A vector gets a column for each element, such as `f1_score_0`. Text that a spreadsheet would run as a
    formula is put behind an apostrophe.

    A `fit` replaces the rows of the epochs that it runs and of later ones. `evaluate` and `test` replace their own
    rows. A file that no CSVLogger wrote is refused.

    Args:
        filename: The file. Its folder is made if need be.
        monitor_names: The keys to write, with their results for each data set. None means the losses and all that
            is logged.
        instance_id_key: The key of the samples' ids. If given, each sample also gets a row, with its id under
            `instance_id` and what traces wrote for it with `data.write_per_instance_log`.
        mode: The modes to write. None means all.
    """

    def __init__(
        self, filename: PathLike, monitor_names: Keys = None, instance_id_key: str | None = None, mode: Keys = None
    ) -> None:
        self._names = parse_keys(monitor_names, "monitor_names")
        if not isinstance(instance_id_key, str | None):
            raise TypeError(f"instance_id_key takes one key, such as 'id', but got {instance_id_key!r}.")
        self._id_key = instance_id_key
        # The monitored keys are not inputs, as each may exist in some modes only.
        super().__init__(inputs=[WILDCARD, *to_list(instance_id_key)], mode=mode)
        self.filename = Path(filename).expanduser()
        self._table = _Table(self.filename)
        self._first_epoch: int | None = None
        """The first epoch of a `fit`. None in `evaluate` and `test`."""
        self._started = False

    def _monitors(self) -> set[str]:
        return set(self._names) - {WILDCARD}

    def on_begin(self, data: Data) -> None:
        # The file is left as it is until the first row: a run that is resumed, or fails at once, must not lose it.
        next(self._table.read(), None)
        self.filename.parent.mkdir(parents=True, exist_ok=True)
        fitting = getattr(self.system, "mode", None) not in ("eval", "test")
        self._first_epoch = (getattr(self.system, "epoch_idx", None) or 0) + 1 if fitting else None
        self._started = False

    def on_batch_end(self, data: Data) -> None:
        system, rows = self.system, []
        if self._id_key and (logs := self._chosen(data.read_per_instance_logs())):
            rows += self._instance_rows(data[self._id_key], logs)
        if system.mode == "train" and is_log_step(system):
            rows += filter(None, [self._row(data)])
        if rows:
            self._append(rows, getattr(system, "batch_idx", None), getattr(system, "ds_id", None))

    def on_epoch_end(self, data: Data) -> None:
        if row := self._row(data):
            self._append([row], None, None)

    def on_end(self, data: Data) -> None:
        if self._first_epoch is None or self.system.epoch_idx < self._first_epoch:
            return
        columns = self._table.columns
        for name in sorted(self._monitors()):
            if not any(re.match(f"'?{re.escape(name)}($|[_|])", column) for column in columns):
                known = [*loss_keys(self), *(key for trace in traces_beside(self) for key in trace.outputs)]
                warn(f"CSVLogger has no column for {name!r}, as nothing wrote it.{did_you_mean(name, known)}")

    def _chosen(self, values: Mapping[str, Any]) -> dict[str, Any]:
        everything = not self._names or WILDCARD in self._names
        return {key: values[key] for key in values if everything or key in self._names or base_key(key) in self._names}

    def _row(self, data: Data) -> Row:
        offered = {*loss_keys(self), *self._names}
        keys = unique([*(key for key in data if key in offered or base_key(key) in offered), *data.read_logs()])
        chosen = self._chosen({key: data[key] for key in keys})
        for key in chosen.keys() & loss_keys(self):  # A loss may hold a value for each sample.
            chosen[key] = to_number(chosen[key]).mean()
        return self._columns(chosen)

    def _columns(self, values: Mapping[str, Any]) -> Row:
        taken = (*_PLACE, _INSTANCE)
        cells = (cell for key, value in values.items() for cell in _cells(key, value))
        return {f"{name}_value" if name in taken else name: text for name, text in cells}

    def _instance_rows(self, ids: Any, logs: Mapping[str, Any]) -> list[Row]:
        names = [inert(as_text(item)) for item in per_sample(ids)]
        columns = {key: per_sample(value) for key, value in logs.items()}
        for key, column in columns.items():
            if len(column) != len(names):
                raise DataError(
                    f"The per-instance log {key!r} has {len(column)} values, but {self._id_key!r} has {len(names)} "
                    f"ids. Give write_per_instance_log one value for each sample.\n{made_at(self)}"
                )
        return [
            {_INSTANCE: name, **self._columns({key: column[index] for key, column in columns.items()})}
            for index, name in enumerate(names)
        ]

    def _append(self, rows: list[Row], batch: int | None, ds_id: str | None) -> None:
        system = self.system
        where = [system.mode, system.epoch_idx or 0, system.global_step or 0, batch or "", inert(ds_id or "")]
        place = dict(zip(_PLACE, map(str, where), strict=True))
        if not self._started:
            if (first := self._first_epoch) is not None:
                first = min(first, int(place["epoch"]))
                self._table.drop(lambda row: first <= 1 or int(row["epoch"]) >= first)
            else:
                self._table.drop(lambda row: all(row.get(name) == place[name] for name in ("mode", "epoch")))
            self._started = True
        self._table.append([{**place, **row} for row in rows])

    def state_dict(self) -> dict[str, Any]:
        table = self._table
        written = (
            {"rows": table.length, "columns": list(table.columns), "bytes": table.size()} if self._started else None
        )
        return {"first_epoch": self._first_epoch, "written": written}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Remove from the file whatever was written after `state`."""
        self._first_epoch, self._started = state["first_epoch"], state["written"] is not None
        if (written := state["written"]) and written["bytes"] == self._table.size():  # Other workers may be reading it.
            self._table.columns, self._table.length = list(written["columns"]), written["rows"]
        elif written:
            self._table.keep(list(itertools.islice(self._table.read(), written["rows"])), written["columns"])

    def __fe_spec__(self) -> TraceSpec:
        return replace(super().__fe_spec__(), monitors=frozenset(self._monitors()), folders=(self.filename.parent,))
