"""What must be the same for a run to go on from a checkpoint, and what keeps it from going on exactly."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from fe._core.errors import CheckpointError
from fe._core.modes import Phase
from fe.backend._dispatch import MODULES, handle_of
from fe.summary import System

_MOST_SHOWN = 8


def describe_data(system: System, epoch: int) -> dict[str, Any]:
    """The facts about the data of `epoch` that a cursor depends on, each under a name for people."""
    pipeline = system.pipeline
    facts: dict[str, Any] = {}
    for mode in ("train", "eval"):
        facts[f"{mode} data sets"] = pipeline.get_ds_ids(epoch, mode)
        for ds_id in pipeline.get_ds_ids(epoch, mode):
            plan: Any = pipeline._plan(Phase(mode, epoch, ds_id))
            name = f"{mode} data {ds_id!r}" if ds_id else f"{mode} data"
            rows = plan.source.rows(0)
            if not plan.source.stream:
                facts[f"length of {name}"] = len(plan.source.given if rows is None else rows)
            facts[f"batch size of {name}"] = plan.batch_size
            facts[f"{mode}_steps_per_epoch"], facts[f"max_{mode}_steps_per_epoch"] = system._lengths[mode]
    return facts


def describe_models(system: System) -> dict[str, Any]:
    """The structure of the models and optimizers, each part under a name for people."""
    handles = [handle_of(model) for model in system.network._models()]
    facts: dict[str, Any] = {"number of models": len(handles)}
    for number, handle in enumerate(handles, 1):
        facts[f"model {number}: framework"] = MODULES[handle.framework.name]
        facts[f"model {number}: mixed precision"] = handle.record.precision
        facts[f"model {number}: optimizer"] = [type(optimizer).__name__ for optimizer in handle.optimizers()]
        for name, weight in handle.named_weights().items():
            shape, dtype = handle.framework.describe(weight)
            facts[f"model {number}: weight {name}"] = f"{dtype} {tuple(map(int, shape))}"  # type: ignore[arg-type]
    return facts


def require_same(saved: Mapping[str, Any], current: Mapping[str, Any], source: object) -> None:
    """Refuse to resume from `source` if two descriptions differ."""
    names = [name for name in {**saved, **current} if saved.get(name) != current.get(name)]
    if not names:
        return
    rows = [("", "saved", "current")]
    rows += [(name, str(saved.get(name, "absent")), str(current.get(name, "absent"))) for name in names[:_MOST_SHOWN]]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    table = "".join("\n  " + "  ".join(itertools.starmap(str.ljust, zip(row, widths, strict=True))) for row in rows)
    more = f"\n  and {len(names) - _MOST_SHOWN} more" if len(names) > _MOST_SHOWN else ""
    raise CheckpointError(
        f"The checkpoint {source} is from another setup, so this run cannot go on from it.{table}{more}\n"
        "Undo the change, or give RestoreWizard a new directory to train from the start."
    )


def describe_arithmetic(system: System) -> dict[str, Any]:
    """What changes the last bits of the numbers, but does not keep a run from going on."""
    network = system.network
    return {
        "number of threads": network._framework().threads(),
        "number of workers": system._group.replicas,
        "number of GPUs": network._framework().num_gpus,
        **{f"{name} setting": value for name, value in vars(network._tuning).items() if name != "overlap"},
    }


def inexact_parts(system: System) -> Iterator[str]:
    """The parts of the run whose state no checkpoint can hold."""
    for mode in ("train", "eval"):
        for ds_id, source in system.pipeline._sources(mode, system.epoch_idx).items():
            if source.stream:
                yield (
                    f"the {mode} data{f' {ds_id!r}' * bool(ds_id)} is a {type(source.given).__name__}, which can only "
                    "be read again from its start, and must then give the same items"
                )
    steps = [compiled for known in system.network._compiled.values() for _, compiled in known]
    if ops := sorted({name for step in steps for name in step.stateful_draws()}):
        yield f"the step draws from tf.random ({', '.join(ops)}), whose state TensorFlow hides: use keras.random"
