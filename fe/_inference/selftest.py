"""A bundle's self-test: made-up inputs, and what the Estimator predicted for them."""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from fe._core.files import as_path
from fe._core.seeds import SampleRandom, derive
from fe._inference.examples import Sample, schema_of
from fe._inference.images import image_readers
from fe._inference.predictor import Predictor
from fe._inference.volumes import volume_readers
from fe.op.numpyop.univariate._base import convert
from fe.op.numpyop.volume._formats import as_nifti
from fe.op.numpyop.volume._grid import Grid, affine_of, directions_of
from fe.op.numpyop.volume.read import find_volume, read_volume
from fe.slicer import forward_slicers

Arrays = Mapping[str, np.ndarray]

_SAMPLES = 2
_SMALL_VOLUME = 12


def record(predictor: Predictor, sample: Sample) -> dict[str, Any]:
    """A self-test that takes only shapes and dtypes from `sample`.

    It starts at the data if the ops accept made-up samples, and otherwise at the Network.
    """
    recipe = predictor.recipe
    pixels = {key: convert(op, sample[key]) for key, op in image_readers(recipe).items() if _is_path(sample, key)}
    test: dict[str, Any] = {
        "start": "data",
        "inputs": schema_of([{key: pixels.get(key, sample[key]) for key in recipe.inputs}]),
    }
    if volume_readers(recipe):
        test = _with_volumes(predictor, sample, test)
    try:
        first = _outputs(predictor, test)
    except Exception:  # An op wants real data, such as a file of its own kind or a word that it knows.
        batch = predictor.batch(recipe, [sample] * _SAMPLES)
        test = {"start": "network", "inputs": schema_of([batch])}
        first = _outputs(predictor, test)
    return {**test, "outputs": repeatable(first, _outputs(predictor, test))}


def run(predictor: Predictor, test: Mapping[str, Any], tolerance: float) -> str | None:
    """What is wrong, if the predictor fails the test."""
    return difference(test["outputs"], _outputs(predictor, test), tolerance)


def repeatable(first: Arrays, second: Arrays) -> dict[str, np.ndarray]:
    """The results that two runs agree on. The others are random, as a VAE's are."""
    return {key: value for key, value in first.items() if not difference({key: value}, second, 1e-5)}


def difference(expected: Arrays, found: Arrays, tolerance: float) -> str | None:
    """The first way in which `found` is not `expected`, if any. One element in a thousand may cross a threshold."""
    # With this much rounding, a class index may tip over. The scores behind it are compared instead.
    scores_only = tolerance > 1e-3 and any(value.dtype.kind == "f" for value in expected.values())
    for key, wanted in expected.items():
        if key not in found or found[key].shape != wanted.shape:
            return f"{key!r} should have the shape {wanted.shape}, but has {getattr(found.get(key), 'shape', 'none')}"
        if wanted.dtype.kind == "f":
            scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
            close: Any = np.isclose(found[key], wanted, tolerance, tolerance * (scale + 1e-2) / 10, equal_nan=True)
        elif scores_only:
            continue
        else:
            close = np.frompyfunc(np.array_equal, 2, 1)(found[key], wanted)
        wrong = np.flatnonzero(~np.asarray(close, bool))
        if len(wrong) > wanted.size // 1000:
            return f"{key!r} should hold {wanted.flat[wrong[0]]}, but holds {found[key].flat[wrong[0]]}"
    return None


def _is_path(sample: Sample, key: str) -> bool:
    return key in sample and np.ndim(sample[key]) < 2


def _outputs(predictor: Predictor, test: Mapping[str, Any]) -> dict[str, np.ndarray]:
    if test["start"] == "network":
        return predictor.stepper(predictor.recipe)(_made_up(test["inputs"], 0))
    with _samples(test) as samples:
        recipe = predictor.fit(samples[0], predictor.recipe.keys)
        return predictor.stepper(recipe)(predictor.batch(recipe, samples))


def _with_volumes(predictor: Predictor, sample: Sample, test: Mapping[str, Any]) -> dict[str, Any]:
    """`test` with volumes like those of `sample`: small ones, if the models get pieces of the same shape from those."""
    recipe, like = predictor.recipe, {}
    for key, op in volume_readers(recipe).items():
        values, grid = read_volume(as_path(find_volume(str(sample[key]), op.parent_path)), op.assume)
        like[key] = {
            "shape": list(values.shape),
            "spacing": [float(f"{step:.3g}") for step in grid.spacing],
            "axes": grid.orientation,
        }
    sizes = {
        key: [*np.minimum(spec["shape"][:3], _SMALL_VOLUME).tolist(), spec["shape"][3]] for key, spec in like.items()
    }
    small = {**test, "volumes": {key: {**spec, "shape": sizes[key]} for key, spec in like.items()}}

    def shapes(one: Sample) -> list[tuple[int, ...]]:
        piece = forward_slicers(recipe.slicers, predictor.batch(recipe, [one]))[0]
        return [np.shape(piece[key]) for key in recipe.network_plan().sequence.needs if key in piece]

    with suppress(Exception), _samples(small) as (made_up, *_):  # An op may need more voxels.
        if shapes(made_up) == shapes(sample):
            return small
    return {**test, "volumes": like}


@contextmanager
def _samples(test: Mapping[str, Any]) -> Iterator[list[Sample]]:
    """The made-up samples, whose files last as long as the block."""
    samples = [_made_up(test["inputs"], number) for number in range(_SAMPLES)]
    if "volumes" not in test:
        yield samples
        return
    with tempfile.TemporaryDirectory(prefix="fe-") as folder:
        for place, (key, spec) in enumerate(test["volumes"].items()):
            grid = Grid(affine_of(directions_of(spec["axes"]) * spec["spacing"]), spec["shape"][:3])
            for number, sample in enumerate(samples):
                noise = _made_up({key: {"shape": spec["shape"], "dtype": "uint8"}}, number)[key]
                sample[key] = str(path := Path(folder, f"{place}-{number}.nii.gz"))
                path.write_bytes(as_nifti(noise, grid))
        yield samples


def _made_up(schema: Mapping[str, Any], number: int) -> Sample:
    """Noise: pixels from 0 to 255, other whole numbers 0 or 1, and floats between them."""
    sample = {}
    for key, spec in schema.items():
        shape, dtype = tuple(spec["shape"]), spec["dtype"]
        noise = SampleRandom.at(derive("self-test", key), [number]).uniform(size=shape)[0]
        if dtype == "str":
            sample[key] = np.full(shape, "self test") if shape else "self test"
        elif dtype.startswith("float"):
            sample[key] = noise.astype(dtype)
        else:
            sample[key] = np.floor(noise * (256 if dtype == "uint8" and len(shape) > 1 else 2)).astype(dtype)
    return sample
