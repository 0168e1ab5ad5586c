"""Which parts of an input a prediction depends on, found from gradients."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from fe._core.errors import DataError, GraphError, check_count, check_number, did_you_mean
from fe._core.keys import Keys, parse_keys
from fe._core.seeds import derive, get_seed, host_rng_kept
from fe.backend._align import sample_axes
from fe.backend._dispatch import handle_of, to_number
from fe.backend._handle import ModelHandle
from fe.backend._math import Tensor, get_math

__all__ = ["SaliencyNet"]

Arrays = dict[str, np.ndarray]

_PASS_ELEMENTS = 2**18
"""Variants of a small batch share a pass through the model, up to this many input values."""


class SaliencyNet:
    """Finds how much each element of a model's input matters to the score of the class that it predicts.

    The model runs as in evaluation. It, and the global random generators, are left as they were.

    Each method returns a dict of the model's kind of tensors. It holds the predicted class under each key of
    `model_outputs`, or the score if there is just one per sample, and the masks under the keys in `outputs`. A mask
    holds absolute values, added up over an image's channels, and is scaled so that its 99th percentile is 1 and
    clipped there. With `raw=True` it keeps its signs, its scale and the shape of the input.

    Args:
        model: A torch or Keras model.
        model_inputs: The keys to pass to it. Floats and uint8 images get a mask, and tokens or other integers none.
        model_outputs: A key for each of its outputs. The classes of an output lie along the framework's channel axis.
        outputs: The key of the mask. For several inputs or outputs it is a prefix, as in `saliency_x_y_pred`. Or give
            a key for each input under each output in turn, or one for each input and the output in the same place.
    """

    def __init__(self, model: Any, model_inputs: Keys, model_outputs: Keys, outputs: Keys = "saliency") -> None:
        handle_of(model)
        self._model = model
        self._inputs = parse_keys(model_inputs, "model_inputs")
        self._scores = parse_keys(model_outputs, "model_outputs")
        names = parse_keys(outputs, "outputs")
        pairs = [(source, score) for score in self._scores for source in self._inputs]
        if len(names) == 1 < len(pairs):
            names = [f"{names[0]}_{source}_{score}" for source, score in pairs]
        elif len(names) == len(self._inputs) == len(self._scores):
            pairs = list(zip(self._inputs, self._scores, strict=True))
        if not pairs or len({*names, *self._scores}) != len(pairs) + len(self._scores) or len(names) != len(pairs):
            raise ValueError(
                f"model_inputs {self._inputs} and model_outputs {self._scores} each need a key, and outputs needs one "
                f"new key, or one for each of their {len(pairs)} pairs, but got {names}."
            )
        self._pairs = dict(zip(names, pairs, strict=True))

    @property
    def model_inputs(self) -> list[str]:
        """The keys that the model is given."""
        return list(self._inputs)

    @property
    def model_outputs(self) -> list[str]:
        """The keys of the model's outputs."""
        return list(self._scores)

    def get_masks(self, batch: Mapping[str, Any], *, raw: bool = False) -> dict[str, Tensor]:
        """The gradient of the predicted class's score.

        Args:
            batch: A batch that holds `model_inputs`.
            raw: Return the gradient as it is.
        """
        with self._probe(batch) as probe:
            return probe.report(probe.mean_gradient([probe.inputs]), raw)

    def get_smoothed_masks(
        self,
        batch: Mapping[str, Any],
        stdev_spread: float = 0.15,
        nsamples: int = 25,
        nintegration: int | None = None,
        magnitude: bool = True,
        *,
        raw: bool = False,
    ) -> dict[str, Tensor]:
        """SmoothGrad (Smilkov et al., 2017): the mean gradient over noisy copies. Each call draws the same noise.

        Args:
            batch: A batch that holds `model_inputs`.
            stdev_spread: The noise's standard deviation, as a fraction of the range of each sample's values.
            nsamples: The number of noisy copies.
            nintegration: If given, smooth integrated gradients of this many steps instead.
            magnitude: Average the squares of the gradients.
            raw: Return the mean as it is.
        """
        spread, count = check_number("stdev_spread", stdev_spread, at_least=0), check_count("nsamples", nsamples)
        steps = None if nintegration is None else check_count("nintegration", nintegration)
        power = 2 if magnitude else 1
        with self._probe(batch) as probe:
            copies = probe.noisy(spread, count)
            if steps is None:
                return probe.report(probe.mean_gradient(copies, power), raw)
            total: Arrays = {}
            for copy in copies:
                for name, mask in probe.integrate(copy, probe.baseline(None), steps).items():
                    total[name] = total.get(name, 0) + mask**power / count
            return probe.report(total, raw)

    def get_integrated_masks(
        self, batch: Mapping[str, Any], nsamples: int = 25, *, baseline: Any = None, raw: bool = False
    ) -> dict[str, Tensor]:
        """Integrated gradients (Sundararajan et al., 2017): each element's share of the score's gain over a baseline.

        Args:
            batch: A batch that holds `model_inputs`.
            nsamples: The number of steps from the baseline to the input.
            baseline: The input that stands for nothing: a number, an array, or a dict of those by input key. By
                default each sample's lowest value, which in an image is black.
            raw: Return the shares as they are. They add up to the gain, more closely with more steps.
        """
        steps = check_count("nsamples", nsamples)
        with self._probe(batch) as probe:
            return probe.report(probe.integrate(probe.inputs, probe.baseline(baseline), steps), raw)

    @contextmanager
    def _probe(self, batch: Mapping[str, Any]) -> Iterator["_Probe"]:
        for key in self._inputs:
            if key not in batch:
                raise GraphError(f"The batch lacks the model input {key!r}.{did_you_mean(key, batch)}")
        handle = handle_of(self._model)
        handle.move_to()
        restore = handle.snapshot() if handle.built else None
        generators = handle.framework.rng_state()
        try:
            with host_rng_kept():
                yield _Probe(handle, {key: to_number(batch[key]) for key in self._inputs}, self._scores, self._pairs)
        finally:
            handle.framework.set_rng_state(generators)
            if restore:
                restore()


def pairs_of(net: SaliencyNet) -> dict[str, tuple[str, str]]:
    """For the key of each mask, those of its input and its output."""
    return net._pairs


class _Probe:
    """A model and one batch. Every gradient is that of the class predicted for this batch, whatever is done to it."""

    def __init__(
        self, handle: ModelHandle, inputs: Arrays, scores: list[str], pairs: Mapping[str, tuple[str, str]]
    ) -> None:
        self._handle, self._framework, self._scores = handle, handle.framework, scores
        self._math = get_math(handle.framework.name)
        self._varied = [key for key, x in inputs.items() if x.dtype.kind == "f" or x.dtype == np.uint8]
        self._pairs = {name: pair for name, pair in pairs.items() if pair[0] in self._varied}
        shapes = {key: x.shape for key, x in inputs.items()}
        if not self._pairs:
            found = {key: x.dtype.name for key, x in inputs.items()}
            raise DataError(f"Only floats have gradients, but the model's inputs are {found}. Convert them first.")
        if len({shape[:1] for shape in shapes.values()}) > 1 or not all(x.size and x.ndim for x in inputs.values()):
            raise DataError(f"Saliency needs inputs that share a batch axis and are not empty, but got {shapes}.")
        self._dtype = "float64" if handle.float_type() == "float64" else "float32"
        self.inputs = {key: x.astype(self._dtype) if key in self._varied else x for key, x in inputs.items()}
        self._predictions: Arrays = {}
        self._chosen: Arrays = {}
        with self._framework.recording(False):
            outputs = self._forward({key: self._framework.to_tensor(x.copy()) for key, x in self.inputs.items()})
        for key, output in outputs.items():
            self._predictions[key], self._chosen[key] = _choose(to_number(output), self._math.channel_axis)

    def _forward(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        output, _ = self._handle.call(self._handle.arrange(list(tensors.values())), {}, training=False)
        if isinstance(output, Mapping):
            named = all(key in output for key in self._scores)
            output = [output[key] for key in self._scores] if named else list(output.values())
        found = output if isinstance(output, list | tuple) else [output]
        if len(found) != len(self._scores):
            raise GraphError(
                f"Model {self._handle.name!r} has {len(found)} outputs, but model_outputs is {self._scores}. "
                "Give it a key for each."
            )
        return dict(zip(self._scores, found, strict=True))

    def _gradients(self, variants: list[Arrays]) -> Arrays:
        """Each mask's gradient for each of `variants` of the batch, along a new first axis."""
        framework, count = self._framework, len(variants)
        tensors = {key: framework.to_tensor(np.concatenate([v[key] for v in variants])) for key in self.inputs}
        found = {}
        with framework.recording(True) as tape:
            watched = {key: framework.watch(tensors[key], tape) for key in self._varied}
            # The model gets copies, which it may change in place.
            for score, output in self._forward(tensors | {key: x * 1 for key, x in watched.items()}).items():
                target = output * self._math.constant(np.concatenate([self._chosen[score]] * count), output)
                gradients = framework.gradients(target, list(watched.values()), tape, retain=True)
                found.update({(key, score): g for key, g in zip(watched, gradients, strict=True) if g is not None})
        if not found:
            raise GraphError(
                f"The outputs of model {self._handle.name!r} have no gradient with respect to {self._varied}. "
                "It must return scores, with no argmax, rounding or detach on the way."
            )
        return {
            name: to_number(found.get(pair, framework.zeros_like(tensors[pair[0]]))).reshape(
                count, *self.inputs[pair[0]].shape
            )
            for name, pair in self._pairs.items()
        }

    def mean_gradient(self, variants: Iterable[Arrays], power: int = 1) -> Arrays:
        per_pass = max(_PASS_ELEMENTS // sum(x.size for x in self.inputs.values()), 1)
        remaining, count = iter(variants), 0
        total: Arrays = {}
        while chunk := list(itertools.islice(remaining, per_pass)):
            count += len(chunk)
            for name, gradients in self._gradients(chunk).items():
                total[name] = total.get(name, 0) + (gradients.astype(np.float64) ** power).sum(0)
        return {name: value / count for name, value in total.items()}

    def integrate(self, end: Arrays, start: Arrays, steps: int) -> Arrays:
        """The integral of the gradient along the straight path, by the midpoint rule."""
        span = {key: end[key] - start[key] for key in start}
        path = (end | {key: start[key] + span[key] * ((step + 0.5) / steps) for key in span} for step in range(steps))
        return {name: mean * span[self._pairs[name][0]] for name, mean in self.mean_gradient(path).items()}

    def baseline(self, given: Any) -> Arrays:
        by_key = given if isinstance(given, Mapping) else dict.fromkeys(self._varied, given)
        if strays := by_key.keys() - set(self._varied):
            raise ValueError(f"baseline has the keys {sorted(strays)}, but the float inputs are {self._varied}.")
        start = {}
        for key in self._varied:
            x = self.inputs[key]
            value = x.min(sample_axes(x), keepdims=True) if by_key.get(key) is None else to_number(by_key[key])
            try:
                start[key] = np.broadcast_to(value.astype(self._dtype), x.shape)
            except ValueError:
                raise ValueError(f"A baseline of shape {value.shape} does not fit {key!r}, of {x.shape}.") from None
        return start

    def noisy(self, spread: float, count: int) -> Iterator[Arrays]:
        rng = np.random.default_rng(derive(get_seed() or 0, "saliency"))
        varied = {key: self.inputs[key] for key in self._varied}
        scales = {key: spread * np.ptp(x, sample_axes(x), keepdims=True) for key, x in varied.items()}
        for _ in range(count):
            yield self.inputs | {
                key: x + scales[key] * rng.standard_normal(x.shape, x.dtype) for key, x in varied.items()
            }

    def report(self, masks: Arrays, raw: bool) -> dict[str, Tensor]:
        axis = self._math.channel_axis
        shown = {name: (mask if raw else _for_viewing(mask, axis)).astype(self._dtype) for name, mask in masks.items()}
        return {key: self._framework.to_host(value) for key, value in (self._predictions | shown).items()}


def _choose(scores: np.ndarray, axis: int) -> tuple[np.ndarray, np.ndarray]:
    """The prediction, and where in `scores` it lies."""
    if scores.ndim < 2 or scores.shape[axis] == 1:
        return scores, np.ones(scores.shape, bool)
    classes, chosen = scores.argmax(axis), np.zeros(scores.shape, bool)
    np.put_along_axis(chosen, np.expand_dims(classes, axis), True, axis)
    return classes, chosen


def _for_viewing(mask: np.ndarray, channel_axis: int) -> np.ndarray:
    mask = np.abs(mask).sum(channel_axis, keepdims=True) if mask.ndim >= 4 else np.abs(mask)
    top = np.percentile(mask, 99, sample_axes(mask), keepdims=True)
    top = np.where(top > 0, top, mask.max(sample_axes(mask), keepdims=True))  # Under 1% of it may be above zero.
    return np.minimum(mask / np.where(top > 0, top, 1), 1)
