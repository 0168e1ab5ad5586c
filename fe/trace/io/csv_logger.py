"""The trace that writes results as a table."""

import csv
import io
import itertools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fe._core.data import Data
from fe._core.errors import DataError, did_you_mean, warn
from fe._core.files import Location, PathLike, as_path, atomic_path
from fe._core.keys import WILDCARD, Keys, base_key, parse_keys, to_list, unique
from fe._core.modes import MODES, selects
from fe._core.part import made_at
from fe._core.previous import Previous
from fe._core.spool import Spool
from fe._core.spreadsheet import inert
from fe._plan.spec import InStep, TraceSpec, nothing_due
from fe._state.lease import LeaseLost
from fe.backend._dispatch import to_number
from fe.summary.system import is_log_step
from fe.trace.adapt._claim import claim, holds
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

    def __init__(self, location: Location) -> None:
        self.location, self.spool = location, Spool(location.parent, location.name)
        self.columns = list(_PLACE)
        self.length = 0
        """The number of rows, but for those of tests."""

    @property
    def path(self) -> Path:
        return self.spool.local / self.location.name

    def may_be_open_elsewhere(self) -> bool:
        """Whether a refusal to write it is not for want of permission. Windows refuses while Excel has a file open."""
        here = isinstance(self.location, Path)
        return here and os.access(self.path, os.W_OK) and os.access(self.path.parent, os.W_OK)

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
                    f"CSVLogger will not overwrite {self.location}, which it did not write: its first columns are not "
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
                length += row["mode"] != "test"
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
        self.length += sum(row["mode"] != "test" for row in rows)
        self.spool.flush(now=False)


class CSVLogger(Trace):
    """Writes results to a CSV file: a row for each logged train step, and one for each mode's part of an epoch.

    The columns are `mode`, `epoch`, `step`, `batch` (empty in an epoch's row), `ds_id`, and then the keys as they
    appear. A vector gets a column for each element, such as `f1_score_0`. Text that a spreadsheet would run as a
    formula is put behind an apostrophe.

    A new run first moves an earlier one's file to `previous/<number>`. With `initial_epoch`, `fit` replaces the rows
    of the epochs that it runs and of later ones. `evaluate` and `test` replace their own rows, and leave the file as it
    was in `previous` if that changes a result. A file that no CSVLogger wrote is refused. While another
    program locks the file, rows are held back.

    Args:
        filename: The file or URI. Its folder is made if need be.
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
        self.filename = as_path(filename, "filename")
        self._table = _Table(self.filename)
        self._first_epoch: int | None = None
        """The first epoch of a `fit`. None in `evaluate` and `test`."""
        self._claim: dict[str, Any] | None = None
        self._restored: Mapping[str, Any] | None = None
        """The state that it was resumed from, until a row is written after it."""
        self._replaced: tuple[bytes, list[Row]] | None = None
        """In `evaluate` and `test`: the file as it was, and the rows that were dropped from it."""
        self._started = False
        self._held: list[Row] = []
        """The rows that wait for another program to close the file."""

    def _monitors(self) -> set[str]:
        return set(self._names) - {WILDCARD}

    def on_begin(self, data: Data) -> None:
        self._table = _Table(self.filename)
        next(self._table.read(), None)
        self.filename.parent.mkdir(parents=True, exist_ok=True)
        fitting = getattr(self.system, "mode", None) not in ("eval", "test")
        self._first_epoch = (getattr(self.system, "epoch_idx", None) or 0) + 1 if fitting else None
        self._started, self._restored, self._replaced, self._held = False, None, None, []

    def _start(self, previous: Previous) -> None:
        folder, name = self.filename.parent, self.filename.name
        takes_part = selects(self.mode, "train") or selects(self.mode, "eval")
        resumed = takes_part and self.system.engine.resumed and not self.system.engine.replayed
        goes_on = resumed and self._restored and not previous.taken_over and holds(self._claim, folder, name, [name])
        if previous.new_run or (resumed and not goes_on):
            self._table.spool.close()
            table = _Table(self.filename)
            has_rows = next(table.read(), None)
            table.spool.close()
            previous.move([self.filename] if has_rows else [])
            self._restored, self._held = None, []
        self._claim = claim(folder, name)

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
        columns = {*self._table.columns, *(name for row in self._held for name in row)}
        for name in sorted(self._monitors()):
            if not any(re.match(f"'?{re.escape(name)}($|[_|])", column) for column in columns):
                known = [*loss_keys(self), *(key for trace in traces_beside(self) for key in trace.outputs)]
                warn(f"CSVLogger has no column for {name!r}, as nothing wrote it.{did_you_mean(name, known)}")

    def on_close(self, error: BaseException | None) -> None:
        if self._held and not isinstance(error, LeaseLost) and not self._write_held():
            names = (f"{self.filename.stem}-rest-{number}{self.filename.suffix}" for number in itertools.count(1))
            rest = next(path for name in names if not (path := self.filename.parent / name).exists())
            _Table(rest).append(self._held)
            warn(f"{self.filename} is still locked by another program, so its last rows are in {rest}.")
        replaced, self._replaced = self._replaced, None
        if replaced and not self._held:
            rows = {frozenset(row.items()) for row in self._table.read()}
            if not rows.issuperset(frozenset(row.items()) for row in replaced[1]):
                Previous().write(self.filename, replaced[0])
        self._table.spool.close(flush=not isinstance(error, LeaseLost))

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
        was_locked = bool(self._held)
        self._held += [{**place, **row} for row in rows]
        if not (self._write_held() or was_locked):
            warn(f"{self.filename} is locked by another program. Its rows are held back until that closes it.")

    def _write_held(self) -> bool:
        """Returns whether it could."""
        try:
            if not self._started:
                self._make_room(self._held[0])
                self._started, self._restored = True, None
            self._table.append(self._held)
        except BaseException as error:
            if isinstance(error, PermissionError) and self._table.may_be_open_elsewhere():
                return False
            self._held = []
            raise
        self._held = []
        return True

    def _make_room(self, place: Row) -> None:
        """Drop the rows that this run replaces. It waits for the first new row: a finished run writes none."""
        table, first = self._table, self._first_epoch

        def is_here(row: Row) -> bool:
            return all(row.get(name) == place[name] for name in ("mode", "epoch"))

        if self._restored and (written := self._restored["written"]):
            count = itertools.count(1)
            rows = [row for row in table.read() if row["mode"] == "test" or next(count) <= written["rows"]]
            table.keep(rows, unique([*written["columns"], *(name for row in rows for name in row)]))
        elif first is not None:
            first = min(first, int(place["epoch"]))
            table.drop(lambda row: first <= 1 or int(row["epoch"]) >= first)
        else:
            if rows := list(filter(is_here, table.read())):
                self._replaced = table.path.read_bytes(), rows
            table.drop(is_here)

    def state_dict(self) -> dict[str, Any]:
        table = self._table
        table.spool.flush()
        written = {"rows": table.length, "columns": list(table.columns)} if self._started else None
        written = self._restored["written"] if self._restored else written
        held = {"held": list(self._held)} if self._held else {}
        return {"first_epoch": self._first_epoch, "written": written, "claim": self._claim, **held}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """The next row replaces whatever the training wrote after `state`."""
        self._first_epoch, self._claim = state["first_epoch"], state.get("claim")
        self._started, self._restored, self._held = False, state, list(state.get("held", ()))

    def _is_due(self) -> bool:
        logs_inputs = self.system.mode == "train" and is_log_step(self.system) and bool(self._monitors())
        return bool(self._id_key) or logs_inputs

    def __fe_spec__(self) -> TraceSpec:
        return replace(
            super().__fe_spec__(),
            monitors=frozenset(self._monitors()),
            due=self._is_due,
            folders=(self.filename.parent,),
            files=lambda: [self.filename],
            on_start=self._start,
            in_step=InStep(at_once=None if self._id_key else nothing_due),
        )
