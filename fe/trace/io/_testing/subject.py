"""What a test did not score, and how its metrics came to their classes."""

from collections.abc import Iterator, Mapping, Sequence, Sized
from contextlib import suppress
from typing import Any

from fe._core.modes import Phase
from fe._plan.node import flatten
from fe._plan.pipeline import PipelinePlan
from fe.dataset._composed import filters_in, leaves_of
from fe.dataset._lineage import class_labels_of, holds_labels
from fe.op.numpyop.univariate import Binarize, Threshold
from fe.summary import System
from fe.trace.metric._proportion import LabelMetric


def left_out(system: System, scored: Mapping[str, int], skipped: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """For each data set and cause, the number of samples that never reached the Network. None if it is not known.

    Args:
        scored: By ds_id, the number that did.
        skipped: The Pipeline's records of those that raised.
    """
    pipeline, rows = system.pipeline.runtime, []
    for ds_id, entry in pipeline.sources("test", system.pass_idx).items():
        plan = pipeline.plan(Phase("test", system.pass_idx, ds_id))
        failed = sum(record["ds_id"] == ds_id for record in skipped)
        rows.append({"ds_id": ds_id, "how": "skipped", "samples": failed})
        removes = filters_in(entry.dataset) or any(ops.filters for _, ops in plan.parts or [("", plan.ops)])
        drops = plan.ops.options.drops_last_in("test") or (entry.length and entry.length < len(entry.dataset))
        if how := " or ".join(["removed"] * bool(removes) + ["dropped"] * bool(drops)):
            total = _total(plan)
            missing = None if total is None else total - scored.get(ds_id, 0) - failed
            rows.append({"ds_id": ds_id, "how": how, "samples": None if missing is None or missing < 0 else missing})
    return [row for row in rows if row["samples"] != 0]


def _total(plan: PipelinePlan) -> int | None:
    """The number of samples in the data, if it tells that rather than a number of batches."""
    entry = plan.source
    if entry is None or plan.ops.options.collate_fn or (entry.in_batches and entry.stream):
        return None
    leaves = leaves_of(entry.dataset)
    if (plan.batch_size or entry.in_batches) and all(isinstance(leaf, Sized) for leaf in leaves):
        with suppress(TypeError):  # That is how a stream says that it does not know.
            return sum(map(len, leaves))
    return None


def decisions(system: System, keys: Sequence[str]) -> Iterator[dict[str, Any]]:
    """The positive class and the threshold behind each of the results `keys`, and each key of decisions."""
    for metric in system.engine.plan.traces_of("test", system.pass_idx):
        if isinstance(metric, LabelMetric) and (read := [key for key in metric.outputs if key in keys]):
            positive, (true_key, pred_key) = metric.positive_class(), metric.inputs[:2]
            chosen = system.engine.decisions.get(pred_key)
            rule = chosen.text if chosen else _cut_by_op(system, pred_key) or metric.reader.rule
            yield {
                "keys": read,
                "positive": positive,
                "positive_name": _class_name(system, true_key, positive),
                "rule": rule or f"The classes are those that {pred_key} holds",
            }
    for op, text in system.engine.decisions.values():
        positive = None if op.multi_label else op.positive
        yield {"keys": op.outputs, "positive": positive, "positive_name": None, "rule": text, "threshold": op.threshold}


def _cut_by_op(system: System, key: str) -> str | None:
    """The rule by which `key` was made, if it comes from a threshold."""
    rules = {op.outputs[0]: text for op, text in system.engine.decisions.values()}
    found = []
    for ds_id in system.pipeline.runtime.sources("test", system.pass_idx):
        pops = system.network.runtime.parts(Phase("test", system.pass_idx, ds_id))[1]
        for op in [node.op for node in flatten(pops) if key in node.op.outputs and not node.body][-1:]:
            source = op.inputs[op.outputs.index(key)] if isinstance(op, Threshold | Binarize) else ""
            if isinstance(op, Threshold):
                found.append((ds_id, op.rule(source)))
            elif isinstance(op, Binarize):
                found.append((ds_id, f"1 is given where {source} is at least {op.threshold}"))
    if len({rule for _, rule in found}) > 1:
        return "; ".join(f"{rule}, in {ds_id}" for ds_id, rule in found)
    return rules.get(key) or (found[0][1] if found else None)


def _class_name(system: System, true_key: str, label: int | None) -> str | None:
    for entry in system.pipeline.runtime.sources("test", system.pass_idx).values():
        labels = class_labels_of(entry.dataset) if holds_labels(entry.dataset, true_key) else {}
        if names := [str(name) for name, value in labels.items() if isinstance(value, int) and value == label]:
            return "+".join(names)
    return None
