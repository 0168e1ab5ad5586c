"""Load several small batches in one pass, which costs little more than one.

A sample does not depend on its batch, so the values are the same. Only built-in code may run ahead in this way.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from fe._core.nest import leaves
from fe._data.job import LoadJob, Result, Task, cut
from fe._data.readers import EpochReader

_MOST_BYTES = 1 << 20
_MOST_BATCHES = 32


def can_load_in_bulk(job: LoadJob) -> bool:
    """Whether each of the job's batches is nothing but its samples, after ops that take them stacked."""
    stage, options = job.stages[0], job.stages[0].plan.options
    plain = not (stage.plan.after or options.collate_fn) and options.pad_value is None and bool(stage.plan.batch_size)
    return plain and stage.stacks and not (stage.before.per_sample or job.refills or job.watch)


def in_bulk(
    reader: EpochReader, run: Callable[[Task], Result], end: int | None, drop_last: bool
) -> Iterator[tuple[Task, Result]]:
    """The reader's next tasks with their results, up to the cursor `end`, for as long as they go in bulk."""
    stride, count = reader.stride, 1
    while count := count if end is None else min(count, max(end - reader.position, 0) // stride):
        if (task := reader.read(count * stride)) is None:
            return
        batch, whole = _stacked(task, run, task.rows), task.rows - task.rows % stride * drop_last
        first, state = task.start, task.state
        for row in range(0, whole, stride):
            start, rows = first + row, stride if row + stride <= whole else whole - row
            if batch:
                part = {key: value[row : row + stride].copy() for key, value in batch.items()} if count > 1 else batch
                yield Task(start, start + rows, start, (), state, rows), Result(part, {})
            else:
                single = Task(start, start + rows, start, cut(task.pieces, range(row, row + rows)), state, rows)
                yield single, run(single)
        if not (batch and whole):
            return
        size = sum(array.nbytes for array in leaves([batch, task.pieces[0].columns])) * stride // task.rows
        count = max(1, min(_MOST_BATCHES, _MOST_BYTES // max(size, 1)))


def _stacked(task: Task, run: Callable[[Task], Result], rows: int) -> dict[str, Any] | None:
    """The task's batch, if it is made of arrays of numbers, before and after the ops."""

    def are_arrays(columns: Any) -> bool:
        values = columns.values() if isinstance(columns, dict) else [None]
        return all(isinstance(v, np.ndarray) and v.dtype.kind in "biufc" and v.shape[:1] == (rows,) for v in values)

    if len(task.pieces) != 1 or not are_arrays(task.pieces[0].columns):
        return None
    try:
        batch = run(task).output
    except Exception:  # One batch at a time, the error comes at its own step, or not at all.
        return None
    return batch if are_arrays(batch) else None
