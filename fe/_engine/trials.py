"""Batches that are read to try something, and leave no mark on the data or the ops."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import cast

from fe._core.attributes import attributes_kept
from fe._data.divide import Divisible
from fe._data.loader import Loader
from fe._plan.run import PhasePlan
from fe._state.progress import Cursor
from fe.summary import System


@contextmanager
def trial_loader(system: System, plan: PhasePlan, cursor: Cursor | None, divisible: bool) -> Iterator[Loader]:
    """The loader of the whole batches after `cursor`."""
    pipeline, length = system.pipeline.runtime, system.engine.duration.length(plan.phase.mode)
    with (
        attributes_kept(pipeline.all_ops()),
        pipeline.loader(plan.phase, plan.step.batch_keys(), *length, warmup=True, divisible=divisible) as loader,
    ):
        if cursor and cursor.loader:
            loader.load_state_dict(cursor.loader)
        yield loader


@contextmanager
def trial_batches(system: System, plan: PhasePlan, cursor: Cursor | None) -> Iterator[Iterator[Divisible]]:
    """Those batches, in a form that can be divided among workers."""
    with trial_loader(system, plan, cursor, divisible=True) as loader:
        yield cast(Iterator[Divisible], iter(loader))
