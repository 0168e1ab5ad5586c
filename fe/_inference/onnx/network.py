"""The TensorOps and their models in ONNX, as their framework traces and converts them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx

from fe._core.errors import GraphError
from fe._inference.onnx.cases import Case, shape_of
from fe._inference.onnx.graph import OPSET, Value
from fe._inference.onnx.ops import refusal
from fe._inference.onnx.runtime import session_of
from fe._inference.predictor import Predictor
from fe._inference.recipe import Recipe
from fe._plan.node import reads, writes
from fe._step.forms import EagerStep
from fe._step.protocol import Controls
from fe._step.values import convert
from fe.backend._dispatch import backend_module, handle_of, to_number
from fe.backend._framework import Tensor


def convert_network(predictor: Predictor, cases: Sequence[Case], given: Mapping[str, Value]) -> dict[str, Value]:
    """What the TensorOps give. The parts of a dict or a list get keys such as `out.logits`."""
    recipe, framework = predictor.recipe, predictor.build()
    if not recipe.nodes:
        return {}
    narrow = all(handle_of(model).float_type() != "float64" for model in predictor.network.runtime.models())
    tensors = {key: convert(cases[0].batch[key], framework, framework.to_tensor, narrow) for key in reads(recipe.nodes)}
    shapes = [shape_of([case.batch[key] for case in cases]) for key in tensors]

    def trace(part: Recipe) -> tuple[onnx.ModelProto, Any, dict[str, Tensor]]:
        step = EagerStep(part.network_plan(), recipe.phase, framework)

        def run(*inputs: Tensor) -> dict[str, Tensor]:
            outputs = step(dict(zip(tensors, inputs, strict=True)), Controls()).outputs
            return dict(pair for key in part.keys if key in outputs for pair in _tensors(key, outputs[key]))

        model, limits = backend_module(framework.name, "onnx").to_onnx(
            lambda *inputs: list(run(*inputs).values()),
            list(tensors.values()),
            shapes,
            [handle_of(model) for model in part.models()],
            OPSET,
        )
        session_of(model)  # An operator that was not converted shows only here.
        return model, limits, run(*tensors.values())

    wanted = [key for key in writes(recipe.nodes) if key in (*recipe.keys, *reads(recipe.pops))]
    part = replace(recipe, pops=(), keys=tuple(wanted))
    try:
        model, limits, outputs = trace(part)
    except Exception as error:
        for count, node in enumerate(recipe.nodes[:-1], 1):
            try:
                trace(replace(recipe, nodes=recipe.nodes[:count], pops=(), keys=tuple(writes([node]))))
            except Exception as own:
                raise _refusal(recipe, count - 1, own) from own
        raise _refusal(recipe, -1, error) from error

    inputs = [_fed(key, given[key], tensors[key], sizes) for key, sizes in zip(tensors, limits, strict=True)]
    graph = next(iter(given.values())).graph
    results = zip(outputs, graph.include(model, inputs), strict=True)
    # Which sizes of an output are free shows on inputs of other sizes. A squeeze() would spoil a batch of one.
    by_size = {tuple(np.shape(case.batch[key])[1:] for key in tensors): case.batch for case in cases}
    step = predictor.stepper(part)
    seen = [step({key: np.concatenate([batch[key][:1]] * 2) for key in tensors}) for batch in by_size.values()]
    return {key: value.shaped(shape_of([one[key] for one in seen])) for key, value in results}


def _fed(key: str, value: Value, example: Tensor, limits: Sequence[Sequence[int | None]]) -> Value:
    """`value` as the traced graph takes it. Sizes that this was not traced for are an error."""
    lows, highs = [low for low, _ in limits], [high or np.iinfo(np.int64).max for _, high in limits]
    shown = ", ".join(str(low) if low == high else f"{low}..{high or ''}" for low, high in limits)
    outside = (value.sizes() < lows) | (value.sizes() > highs)
    return value.unless(outside, f"The Network takes {key!r} in the shape ({shown})").astype(to_number(example).dtype)


def _tensors(key: str, value: Any) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Mapping | list | tuple):
        for name, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _tensors(f"{key}.{name}", item)
    elif value is not None:
        yield key, value


def _refusal(recipe: Recipe, place: int, error: BaseException) -> GraphError:
    while error.__cause__:
        error = error.__cause__
    cause = str(error).strip().partition("\n")[0].rstrip(".")
    return refusal(
        recipe.nodes[place],
        f"{cause}. It must use only operations of its framework that ONNX has, and must not branch on the values of "
        "tensors, loop over samples or take len(x) for x.shape[0]. Change it, "
        "leave its output out of `keys`, or export a bundle, as to model.fe",
    )
