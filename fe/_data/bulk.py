"""Load several small batches in one pass, which costs little more than one.

A sample does not depend on its batch, so the values are the same. Only built-in code may run ahead in this way.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from fe._core.nest import leaves
from fe._data.job import LoadJob, Result, Task
from fe._data.readers import Feed

_MOST_BYTES = 1 << 20
_MOST_BATCHES = 32


def can_load_in_bulk(job: LoadJob) -> bool:
    """Whether each of the job's batches is nothing but its samples, after ops that take them stacked."""
    stage, options = job.stages[0], job.stages[0].plan.options
    plain = not (stage.plan.after or options.collate_fn) and options.pad_value is None and bool(stage.plan.batch_size)
    return plain and stage.stacks and not (stage.before.per_sample or job.refills or job.watch)


def in_bulk(
    feed: Feed, tasks_from: Callable[[int], Iterator[Task]], run: Callable[[Task], Result], start: int, end: int
) -> Iterator[tuple[Task, Result]]:
    """Each task from the cursor `start` to `end`, with its result. `tasks_from` gives them singly."""
    stride, count = feed.stride, 1
    while start + count * stride <= end:
        task = feed.task(start, start + count * stride)
        batch = task and _stacked(task, run, count * stride)
        if not (task and batch):
            break
        for row in range(0, count * stride, stride):
            part = {key: value[row : row + stride].copy() for key, value in batch.items()} if count > 1 else batch
            yield Task(start + row, start + row + stride, start + row, ()), Result(part, {})
        start += count * stride
        size = sum(array.nbytes for array in leaves([batch, task.pieces[0].columns])) // count
        count = max(1, min(_MOST_BATCHES, _MOST_BYTES // max(size, 1), (end - start) // stride))
    for task in tasks_from(start):
        yield task, run(task)


def _stacked(task: Task, run: Callable[[Task], Result], rows: int) -> dict[str, Any] | None:
    """The task's batch, if it is made of arrays of numbers, before and after the ops."""

    def are_arrays(columns: Any) -> bool:
        values = columns.values() if isinstance(columns, dict) else [None]
        return all(isinstance(v, np.ndarray) and v.dtype.kind in "biufc" and v.shape[:1] == (rows,) for v in values)

    if not are_arrays(task.pieces[0].columns):
        return None
    try:
        batch = run(task).output
    except Exception:  # One batch at a time, the error comes at its own step, or not at all.
        return None
    return batch if are_arrays(batch) else None
