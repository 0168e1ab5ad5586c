"""Put the ONNX graph together, check it against `predict`, and write it."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import onnx

import fe
from fe._core.errors import GraphError
from fe._core.files import Location, write_file
from fe._core.part import made_at
from fe._inference.chance import is_random
from fe._inference.examples import Sample
from fe._inference.onnx.cases import Case, cases_for, difference, shape_of
from fe._inference.onnx.columns import filled
from fe._inference.onnx.graph import Graph, Value
from fe._inference.onnx.network import convert_network
from fe._inference.onnx.ops import check_convertible, convert_ops, refusal
from fe._inference.onnx.runtime import session_of
from fe._inference.predictor import Predictor
from fe._inference.recipe import Recipe
from fe._inference.rows import Arrays
from fe._plan.node import flatten, reads, writes
from fe._report.models import hash_weights, named_models
from fe.backend._dispatch import backend_module, handle_of

TOLERANCE = 1e-4
"""How far a float output may be from that of `predict`, as a share of the largest in its batch."""

_PIPELINE_TOLERANCE = 1e-3
"""The same for the Pipeline's results: above the rounding of a float resize, and below one step of a uint8."""

_TIPPED = 1e-3
"""The share of an output of whole numbers, such as a mask, that rounding may tip over a threshold."""


def write_onnx(path: Location, predictor: Predictor, samples: Sequence[Sample], names: Sequence[str] | None) -> None:
    """Write a fitted recipe as an ONNX model, unless that predicts otherwise than `predictor`."""
    recipe, framework = predictor.recipe, predictor.build()
    _check_parts(recipe)
    readings = {key: reading for key, reading in predictor.readings.items() if key in recipe.inputs}
    with backend_module(framework.name, "onnx").full_precision([handle_of(model) for model in recipe.models()]):
        cases = cases_for(predictor, samples)
        predicted = [case for case in cases if case.outputs]
        graph = Graph()
        shapes = {key: shape_of([case.inputs[key] for case in predicted]) for key in recipe.inputs}
        values = {key: graph.input(key, cases[0].inputs[key].dtype, shape) for key, shape in shapes.items()}
        rows = values[recipe.inputs[0]].sizes().take([0], 0)
        values |= {key: filled(values[key], key, *read.fill) for key, read in readings.items() if read.fill}
        values = convert_ops((*recipe.before, *recipe.after), values)
        _check_pipeline(recipe, graph, values, [case for case in cases if _fits(case.inputs, shapes)])
        made = convert_network(predictor, predicted, values)
    values = {key: value for key, value in values.items() if key not in writes(recipe.nodes)}
    values |= {key: _with_rows(made[key], rows) for key in made if key in (*cases[0].outputs, *reads(recipe.pops))}
    values = convert_ops(recipe.pops, values)

    # In ONNX, an output cannot have the name of an input.
    renamed = {key: f"{key}.out" if key in recipe.inputs else key for key in cases[0].outputs}
    model = graph.model({name: values[key] for key, name in renamed.items()})
    model.producer_name, model.producer_version = "fe", fe.__version__
    used = {id(one) for one in recipe.models()}
    hashes = {name: hash_weights(one) for name, one in named_models(predictor.network).items() if id(one) in used}
    onnx.helper.set_model_props(model, {"class_names": json.dumps(names), "weights_sha256": json.dumps(hashes)})
    columns = {key: reading.parts for key, reading in readings.items() if reading.parts}
    model.metadata_props.add(key="columns", value=json.dumps(columns))
    onnx.checker.check_model(model)
    expected = ((case.inputs, {name: case.outputs[key] for key, name in renamed.items()}) for case in predicted)
    if fault := _fault(model, expected, TOLERANCE, _TIPPED):
        raise GraphError(
            f"Nothing was exported, since the ONNX file would predict differently: {fault}. In infer mode, models and "
            "TensorOps must not be random, keep state between calls, or take another path for another size."
        )
    write_file(path, model.SerializeToString())


def _check_parts(recipe: Recipe) -> None:
    check_convertible((*recipe.before, *recipe.after, *recipe.pops))
    for node in filter(is_random, flatten(recipe.all_nodes())):
        raise refusal(node, 'it is random. Give it mode="train", or export a bundle, as to model.fe')
    if recipe.batch.op.collate_fn:
        raise refusal(recipe.batch, "its collate_fn is Python. Do that work in ops, or export a bundle, as to model.fe")
    for slicer in recipe.slicers:
        raise GraphError(
            f"Cannot export {type(slicer).__name__} to ONNX, which has no slicers. Give it mode='!infer', or export a "
            f"bundle, as to model.fe.\n{made_at(slicer)}"
        )


def _check_pipeline(recipe: Recipe, graph: Graph, values: Mapping[str, Value], cases: Sequence[Case]) -> None:
    """Compare the Pipeline's part alone, since a model may hide on the examples that some pixels are off by one."""
    nodes = (*recipe.before, *recipe.after)
    for key in [key for key in writes(nodes) if key in cases[0].batch]:
        expected = ((case.inputs, {f"{key}.out": case.batch[key]}) for case in cases)
        if fault := _fault(graph.model({f"{key}.out": values[key]}), expected, _PIPELINE_TOLERANCE, 0):
            raise GraphError(
                f"Nothing was exported, since in ONNX the ops {', '.join(node.label for node in nodes)} would give "
                f"other values: {fault}. This build of OpenCV may round in its own way: try ToFloat before a resize."
            )


def _fault(model: onnx.ModelProto, cases: Iterable[tuple[Arrays, Any]], tolerance: float, tipped: float) -> str | None:
    """What is wrong, unless the model gives the outputs of each case for its inputs."""
    try:
        run = session_of(model)
        return next(filter(None, (difference(wanted, run(given), tolerance, tipped) for given, wanted in cases)), None)
    except Exception as error:
        return f"ONNX Runtime failed with {str(error).strip().rstrip('.')}"


def _fits(inputs: Arrays, shapes: Mapping[str, Sequence[int | None]]) -> bool:
    return all(
        size in (None, found) for key in shapes for size, found in zip(shapes[key], inputs[key].shape, strict=True)
    )


def _with_rows(value: Value, rows: Value) -> Value:
    """`value` with its batch axis, which a squeeze() takes from a batch of one."""
    if None in value.shape[1:]:
        return value
    return value.along("Reshape", rows.op("Concat", value.shape[1:], axis=0)).shaped(value.shape)
