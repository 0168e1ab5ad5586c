"""What a run does in each distinct phase, as plain data: the ops, their keys, and the shapes that pass between them."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from fe._core.attributes import attributes_kept
from fe._core.modes import Phase, selects
from fe._core.seeds import host_rng_kept
from fe._data import Loader
from fe._data.entry import DataEntry
from fe._plan.node import Node, walk
from fe._state.describe import arguments_of, describe_error
from fe._step.dry_run import dry_run
from fe.backend._dispatch import framework_name, get_framework, handle_of
from fe.dataset._composed import Grouped
from fe.dataset._samples import to_sample
from fe.op.numpyop import NumpyOp
from fe.op.numpyop._block import SampleBlock, own
from fe.op.numpyop._draws import seeding
from fe.op.numpyop._run import OpChain, OpContext
from fe.summary import System

Specs = dict[str, dict[str, Any] | None]
Seen = dict[Node, tuple[Specs, Specs]]

STAGES = ("data", "pipeline", "network", "pops", "traces")


def describe_phases(system: System) -> list[dict[str, Any]]:
    """Each distinct phase of the plan that `system` has. It leaves no mark on the run.

    A phase has `mode`, `ds_id`, `epochs`, a `label` of those three, the names of its `slicers`, an `error` if no batch
    could be taken through it, and a list of steps under each of `STAGES`. A step has a `name`, a `note`, and `inputs`
    and `outputs`, which give each key's `shape` and `dtype`, or None where those were not seen. An op also has its
    `place` and its `models`; a control op has a `body` of steps and says whether it `loops`, `may_skip` or `picks_one`.
    """
    phases = (
        dataclasses.replace(system.engine.plan, first_pass=1).distinct()
        if system.engine.plan.fits
        else system.engine.plan.distinct()
    )
    return [_describe_phase(system, phase, found) for phase, found in phases.items()]


def spec_of(value: Any) -> dict[str, Any]:
    """The shape and dtype of a value."""
    if (owner := framework_name(value)) and get_framework(owner).is_tensor(value):
        shape, dtype = get_framework(owner).describe(value)
    elif isinstance(value, np.ndarray | np.generic):
        shape, dtype = value.shape, "str" if value.dtype.kind in "UT" else value.dtype.name
    else:
        shape, dtype = (len(value),) if isinstance(value, list | tuple) else (), type(value).__name__
    return {"shape": list(shape), "dtype": dtype}


def spec_text(spec: Mapping[str, Any] | None) -> str:
    """A shape and dtype as `float32[32, 10]`, with `?` for a size that varies."""
    if not spec or spec["shape"] == []:
        return spec["dtype"] if spec else ""
    sizes = ["…"] if spec["shape"] is None else ["?" if size is None else str(size) for size in spec["shape"]]
    return f"{spec['dtype']}[{', '.join(sizes)}]"


def epochs_text(epochs: Sequence[int], passes: bool = False) -> str:
    """Epochs as ranges: `epochs 1-3, 7`. They are called `passes` in a run whose epochs are counted in steps."""
    one, many = ("pass", "passes") if passes else ("epoch", "epochs")
    steps = {after - before for before, after in itertools.pairwise(epochs)}
    if len(epochs) > 5 and len(steps) == 1 and steps != {1}:
        return f"{many} {epochs[0]}, {epochs[1]}, … {epochs[-1]}"
    runs = [[epoch for _, epoch in run] for _, run in itertools.groupby(enumerate(epochs), lambda at: at[1] - at[0])]
    ranges = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    return f"{many if len(epochs) > 1 else one} {', '.join(ranges)}"


def _describe_phase(system: System, phase: Phase, epochs: list[int]) -> dict[str, Any]:
    pipeline, network, run = system.pipeline, system.network, system.engine.plan
    plan, traces = pipeline.runtime.plan(phase), run.traces_of(phase.mode, phase.epoch)
    source = pipeline.runtime.sources(phase.mode, phase.epoch)[phase.ds_id]
    nodes, pops, slicers = network.runtime.parts(phase)
    seen: Seen = {}
    sample: Specs = {}
    batched: Specs = {}
    error = None

    def observe(node: Node, inputs: Mapping[str, Any], outputs: Mapping[str, Any]) -> None:
        seen.setdefault(node, (_specs(inputs), _specs(outputs)))

    try:
        with _leaving_no_mark(system, phase):
            for number, (ds_id, ops) in enumerate(plan.parts or [(phase.ds_id, plan.ops)]):
                if first := _first_sample(source, number, pipeline.runtime.seed):
                    sample = {**_specs(first), **sample}
                    _follow(ops.before, first, phase._replace(ds_id=ds_id), seen, whole=False)
            network_plan = run.phase(phase).step
            with pipeline.runtime.loader(phase, network_plan.batch_keys(), warmup=True) as loader:
                batch = fresh = next(iter(loader))
            if plan.ops.after and not plan.parts:
                keys = {*network_plan.batch_keys(), *(key for node in plan.ops.after for key in node.op.inputs)}
                bare = dataclasses.replace(plan, ops=dataclasses.replace(plan.ops, after=()))
                with Loader(bare, phase, dataclasses.replace(loader.request, keys=keys), None) as loader:
                    fresh = next(iter(loader))
                _follow(plan.ops.after, fresh, phase, seen, whole=True)
            batched = _specs(fresh)
            results = _specs(dry_run(network.runtime, network_plan, phase, batch, observe))
            for node in pops:
                seen[node] = ({}, results)
    except Exception as failure:
        error = describe_error(failure)

    parts = [ops for _, ops in plan.parts] or [plan.ops]
    before, after = (dict.fromkeys(n for ops in parts for n in getattr(ops, side)) for side in ("before", "after"))
    size = f"size {plan.batch_size}" if plan.batch_size and not source.in_batches else "as the data gives it"
    when = epochs_text(epochs, passes=bool(system.engine.duration.eval_every))
    return {
        "mode": phase.mode,
        "ds_id": phase.ds_id,
        "epochs": epochs,
        "label": f"{phase.mode} mode, {when}" + (f", ds_id {phase.ds_id!r}" if phase.ds_id else ""),
        "data": [{"name": type(source.given).__name__, "note": "", "inputs": {}, "outputs": sample}],
        "pipeline": [
            *(_step(node, seen) for node in before),
            {"name": "Batch", "note": size, "inputs": dict.fromkeys(batched), "outputs": batched},
            *(_step(node, seen) for node in after),
        ],
        "slicers": [type(slicer).__name__ for slicer in slicers],
        "network": [_step(node, seen) for node in nodes],
        "pops": [_step(node, seen) for node in pops],
        "traces": [
            {
                "name": type(trace).__name__,
                "note": "",
                "inputs": dict.fromkeys(trace.inputs),
                "outputs": dict.fromkeys(trace.outputs),
            }
            for trace in traces
            if selects(trace.ds_id, phase.ds_id) and not run.traces.is_own(trace)
        ],
        "error": error,
    }


@contextmanager
def _leaving_no_mark(system: System, phase: Phase) -> Iterator[None]:
    """Use the optimizers of `phase`, and then put them back, with the Pipeline's ops and the host's generators."""
    with ExitStack() as stack:
        stack.enter_context(host_rng_kept())
        stack.enter_context(attributes_kept(walk(system.pipeline.ops)))
        for op in walk(system.pipeline.ops):
            stack.callback(op.load_state_dict, op.state_dict())
        stack.enter_context(system.network.runtime.using_models(put_back=True))
        system.network.runtime.select_optimizers(phase.epoch)
        yield


def _specs(values: Mapping[str, Any]) -> Specs:
    return {key: spec_of(value) for key, value in values.items()}


def _first_sample(source: DataEntry, part: int, seed: int) -> dict[str, Any]:
    """One of the first samples that can be read. Of data that comes in batches, the first row."""
    if source.sequential:
        item: dict[str, Any] = next(iter(source.first_items(1, seed)), {})
        if source.in_batches:
            return {key: value[0] if np.ndim(value) else value for key, value in item.items() if _is_regular(value)}
        return item
    dataset = source.dataset.datasets[part] if source.part_names() else source.dataset
    with seeding() as reseed:
        for index in range(min(len(dataset), 5)):
            reseed(index)
            try:
                return to_sample(dataset[index][0] if isinstance(dataset, Grouped) else dataset[index])
            except Exception:  # The loader names such a sample, or skips it.
                continue
    return {}


def _is_regular(value: Any) -> bool:
    return not isinstance(value, list | tuple) or all(isinstance(item, str | bytes) for item in value)


def _follow(
    nodes: Sequence[Node[NumpyOp]], values: Mapping[str, Any], phase: Phase, seen: Seen, whole: bool
) -> dict[str, Any]:
    """Run each NumpyOp once, whatever its control op would decide, and note what goes in and comes out."""
    values = dict(values)
    for node in nodes:
        if node.body:
            branches = [[inner] for inner in node.body] if node.spec.flow.picks_one else [node.body]
            for result in [_follow(branch, values, phase, seen, whole) for branch in branches]:
                values |= result
            continue
        try:
            run = OpContext({**phase._asdict(), "warmup": True}, phase, 0, whole)
            inputs = {key: own(values[key]) for key in node.op.inputs}
            results = OpChain([node], whole)(SampleBlock.of_one(inputs), run).samples() or [{}]
        except Exception:  # This sample may be one that never reaches the op.
            inputs, results = {}, [{}]
            values = {key: value for key, value in values.items() if key not in node.op.outputs}
        outputs = {key: results[0][key] for key in node.op.outputs if key in results[0]}
        seen.setdefault(node, (_specs(inputs), _specs(outputs)))
        values |= outputs
    return values


def _step(node: Node, seen: Seen) -> dict[str, Any]:
    op = node.op
    step = {"name": type(op).__name__, "place": node.place}
    if node.body:
        flow = op.__fe_spec__().flow
        arguments = arguments_of(op, {id(item) for item in (*op.__fe_spec__().body, *walk(op.__fe_spec__().body))})
        settings = [f"{name}={text}" for name, text in arguments.items() if text != "None" and "(…)" not in text]
        return {
            **step,
            "note": ", ".join(settings),
            "inputs": dict.fromkeys([*flow.reads_before, *flow.reads_after]),
            "outputs": {},
            **{name: getattr(flow, name) for name in ("loops", "may_skip", "picks_one")},
            "body": [_step(inner, seen) for inner in node.body],
        }
    inputs, outputs = seen.get(node, ({}, {}))
    models = sorted(handle_of(model).name for model in getattr(op, "get_fe_models", set)())
    return {
        **step,
        "note": ", ".join(models),
        "models": models,
        "inputs": {key: inputs.get(key) for key in op.inputs},
        "outputs": {key: outputs.get(key) for key in op.outputs},
    }
