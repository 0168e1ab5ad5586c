"""Write an Estimator's infer-mode ops and models as a bundle, or hand them to the ONNX writer."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

import fe
from fe._core.attributes import attributes_kept
from fe._core.errors import DataError, GraphError
from fe._core.files import Location, PathLike, as_path, atomic_path
from fe._core.imports import require
from fe._core.keys import Keys, parse_keys
from fe._core.members import attributes_of
from fe._core.part import Part, is_ours, made_at
from fe._inference import selftest
from fe._inference.archive import Contents, write_archive
from fe._inference.attributes import fingerprint, may_hold_samples
from fe._inference.bundle import STAGES, Bundle, tolerance_of
from fe._inference.chance import refuse_chance
from fe._inference.codec import Encoder
from fe._inference.examples import EXAMPLES, Sample, examples_of, parse_class_names, schema_of
from fe._inference.predictor import Predictor, samples_at
from fe._inference.recipe import Recipe
from fe._plan.node import flatten
from fe._report.models import hash_weights, named_models
from fe._report.rerun import output_file
from fe._step.dry_run import leaving_no_mark
from fe.backend._dispatch import backend_module, handle_of
from fe.dataset._reading import Readings, readings_of
from fe.op.tensorop.model import ModelOp
from fe.pipeline import Pipeline


def export(
    predictor: Predictor, pipeline: Pipeline, path: PathLike | Location, keys: Keys, class_names: Any, example: Any
) -> Location:
    """See `Estimator.export`."""
    path, wanted = as_path(path), parse_keys(keys, "keys")
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder, but a bundle is one file. Name it, as in {path / 'model.fe'}.")
    path = output_file(path)
    names = predictor.class_names if class_names is None else parse_class_names(class_names)
    network = predictor.network
    framework = predictor.build()
    samples, readings = _examples(predictor, pipeline, example, wanted)
    given = list(samples[0])
    if not predictor.recipe.batch.op.collate_fn and set(roots := predictor.recipe.roots(wanted)) <= set(given):
        given = roots
    with _kept(predictor.recipe):
        recipe = predictor.recipe.fitted(given, wanted, lambda partial: predictor.batch(partial, samples[:1]))
    refuse_chance(recipe.all_nodes())
    samples = [{key: sample[key] for key in recipe.inputs} for sample in samples]
    predictor = replace(predictor, recipe=recipe, eager=True)
    if path.suffix.lower() == ".onnx":
        for module in ("onnx", "onnxruntime"):
            require(module, "onnx", "Export to ONNX")
        from fe._inference.onnx.writer import write_onnx

        with leaving_no_mark(network.runtime, framework), _kept(recipe):
            if class_names is not None:
                _check_classes(names or (), _run(predictor, samples[:1] * 2))
            write_onnx(path, replace(predictor, readings=readings), samples, names)
        return path
    _encode_ops(recipe, Encoder(recipe.phase, recipe.models()))  # Refuse an op before the slow part.

    here = framework.using(framework.device)  # The bundle is tried on the Network's device.
    with leaving_no_mark(network.runtime, framework), _kept(recipe), here, framework.without_tf32():
        # The sizes that differ between these batches are those that a torch model leaves free.
        groups = [samples[:1] * 3, *([sample] * 2 for sample in samples), samples[:1]]
        backend = backend_module(framework.name, "bundle")
        before = _held(recipe)
        with _kept(recipe):
            with ExitStack() as stack:
                calls = [stack.enter_context(backend.watching(model)) for model in recipe.models()]
                expected = [_run(predictor, group) for group in groups]
            stable = selftest.repeatable(expected[0], _run(predictor, groups[0]))
            scratch = {place for place, held in _held(recipe).items() if before.get(place) != held}
        if scratch and len(stable) < len(expected[0]):
            _refuse_drift(recipe, scratch)
        if class_names is not None:
            _check_classes(names or (), expected[0])

        encoder = Encoder(recipe.phase, recipe.models(), framework.name, scratch)
        manifest = {
            "fe_version": fe.__version__,
            "framework": framework.name,
            "phase": list(recipe.phase),
            "seed": recipe.seed,
            "batch_size": recipe.batch_size,
            "inputs": schema_of(samples),
            "readings": _encode_readings({key: readings[key] for key in recipe.inputs if key in readings}, encoder),
            "pads": False,
            "keys": list(recipe.keys),
            "class_names": names,
            "weights_sha256": _hash_models(predictor),
            "models": [_encode_model(recipe, number, seen, backend, encoder) for number, seen in enumerate(calls)],
            **_encode_ops(recipe, encoder),
            "self_test": encoder.encode(selftest.record(predictor, samples[0])),
            "code": sorted(encoder.code),
        }
        with atomic_path(path) as temporary:
            write_archive(temporary, Contents(manifest, encoder.arrays, encoder.files))
            wanted_results = [{key: value for key, value in one.items() if key in stable} for one in expected]
            _verify(temporary, encoder, groups, wanted_results, tolerance_of(manifest, 1e-4))
    return path


def _examples(
    predictor: Predictor, pipeline: Pipeline, example: Any, keys: Sequence[str]
) -> tuple[list[Sample], Readings]:
    """A few samples, and how their columns were read. The example tells that of the keys that training does not."""
    readings = predictor.readings
    if example is None:
        samples = examples_of(pipeline, predictor.recipe.phase)
    else:
        opened = predictor.open(example, keys, (), EXAMPLES)
        part: Any = next(opened.parts, [])
        readings = {**readings_of([part], predictor.recipe.takes(keys)), **readings}
        samples = samples_at(
            part, np.unique(np.linspace(0, len(part) - 1, EXAMPLES).astype(int)).tolist() if part else []
        )
    if not samples:
        raise DataError("Export needs a few samples to learn the shapes of the inputs. Pass them as example=...")
    return samples, readings


def _hash_models(predictor: Predictor) -> dict[str, str | None]:
    used = {id(model) for model in predictor.recipe.models()}
    return {name: hash_weights(one) for name, one in named_models(predictor.network).items() if id(one) in used}


def _parts(recipe: Recipe) -> list[Part]:
    """The users' ops and slicers."""
    parts = [*(node.op for node in flatten(recipe.all_nodes())), *recipe.slicers]
    return [part for part in parts if not is_ours(type(part))]


def _kept(recipe: Recipe) -> AbstractContextManager[None]:
    """After the block, no example is left in an op."""
    return attributes_kept(_parts(recipe), recipe.models())


def _held(recipe: Recipe) -> dict[tuple[int, str], Any]:
    """The arrays, texts and containers in users' ops. What changes in them as they run may be a sample."""
    return {
        (id(part), name): fingerprint(value, recipe.models())
        for part in _parts(recipe)
        for name, value in attributes_of(part).items()
        if may_hold_samples(value)
    }


def _refuse_drift(recipe: Recipe, scratch: set[tuple[int, str]]) -> None:
    for node in flatten(recipe.all_nodes()):
        if names := sorted(name for owner, name in scratch if owner == id(node.op)):
            raise GraphError(
                f"Cannot export {node.label}: its attribute {names[0]!r} changes as it predicts, and so do the "
                f'predictions. Change it only if state["mode"] is "train".\n{made_at(node.op)}'
            )


def _check_unstored(encoder: Encoder, bundle: Bundle) -> None:
    """Refuse an attribute that was not stored, unless the loaded op has come by it too, as by loading it lazily."""
    for place, name, cause in encoder.unstored:
        part, loaded = encoder.parts[place], bundle._parts[place]
        value = vars(part).get(name)
        if not is_ours(type(part).state_dict) and not callable(value):  # The op says itself what its state is.
            continue
        if fingerprint(value, encoder.models) != fingerprint(vars(loaded).get(name), bundle._models):
            raise GraphError(
                f"Cannot export {type(part).__name__}: its attribute {name!r} has changed since it was made, and "
                f"{cause}. Make a new op with that value, or keep it in state_dict().\n{made_at(part)}"
            )


def _encode_readings(readings: Readings, encoder: Encoder) -> Any:
    encoded = {}
    for key, reading in readings.items():
        try:
            encoded[key] = encoder.encode(reading._asdict())
        except ValueError as error:
            raise GraphError(f"Cannot export the converter or the fill of the column {key!r}: {error}.") from None
    return encoder.encode(encoded)


def _run(predictor: Predictor, samples: Sequence[Sample]) -> dict[str, np.ndarray]:
    recipe = predictor.fit(samples[0], predictor.recipe.keys)
    return predictor.stepper(recipe)(predictor.batch(recipe, samples))


def _check_classes(names: Sequence[str], outputs: selftest.Arrays) -> None:
    if not any(value.dtype.kind == "f" for value in outputs.values()):
        return  # A class's number does not tell how many there are.
    widths = {size for value in outputs.values() for size in value.shape[1:] or (1,) * (value.dtype.kind == "f")}
    if len(names) not in widths and not (len(names) == 2 and 1 in widths):
        shapes = {key: value.shape[1:] for key, value in outputs.items()}
        raise ValueError(f"class_names has {len(names)} names, but no prediction has that many entries: {shapes}.")


def _encode_ops(recipe: Recipe, encoder: Encoder) -> dict[str, Any]:
    return {
        **{stage: [encoder.node(node) for node in getattr(recipe, stage)] for stage in STAGES},
        "batch": encoder.node(recipe.batch),
        "slicers": [encoder.part(slicer, type(slicer).__name__) for slicer in recipe.slicers],
    }


def _encode_model(recipe: Recipe, number: int, calls: Any, backend: Any, encoder: Encoder) -> dict[str, Any]:
    handle = handle_of(recipe.models()[number])
    ops = [node.op for node in flatten(recipe.nodes) if isinstance(node.op, ModelOp) and node.op.model is handle.model]
    taps = list({id(layer): layer for op in ops for layer in op.intermediate_layers}.values())
    try:
        description, files, positions = backend.dump(handle, calls, taps, encoder.reference)
    except ValueError as error:
        raise GraphError(f"Cannot export model {handle.name!r}: {error}.") from error.__cause__
    encoder.files |= {f"models/{number}/{name}": content for name, content in files.items()}
    encoder.layers |= {id(layer): (number, position) for layer, position in zip(taps, positions, strict=True)}
    return {"name": handle.name, "precision": handle.record.precision, **description}


def _verify(
    path: Path, encoder: Encoder, groups: Sequence[Sequence[Sample]], expected: Sequence[Any], tolerance: float
) -> None:
    """Load what was written, and compare it with the Estimator on the examples."""
    try:
        bundle = Bundle(str(path), trust_code=True)
        found = [_run(replace(bundle._predictor, eager=True), group) for group in groups]
        faults = [bundle._self_test()]
    except Exception as error:
        cause = error.__cause__ or error
        raise GraphError(f"Nothing was exported, since the bundle would not work once loaded: {cause}") from cause
    _check_unstored(encoder, bundle)
    faults += [selftest.difference(*pair, tolerance) for pair in zip(expected, found, strict=True)]
    if fault := next(filter(None, faults), None):
        raise GraphError(
            f"Nothing was exported, since the bundle would predict differently: {fault}. An op is stored as its "
            "arguments, its attributes and its state_dict(). Keep there all that it depends on. A Keras "
            "model of your own class needs a get_config that returns its arguments."
        )
