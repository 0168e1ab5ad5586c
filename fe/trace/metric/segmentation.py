"""Metrics of predicted masks."""

import math
import numbers
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from fe._core.channels import ChannelAxis, check_channel_axis, find_channel_axis
from fe._core.data import Data
from fe._core.errors import check_choice, check_count, check_number
from fe._core.keys import Keys, base_key, to_list
from fe._core.modes import Phase
from fe._plan.spec import TraceSpec
from fe.backend._align import same_but_for_ones
from fe.backend._dispatch import to_number
from fe.backend._labels import IGNORED, check_ignore_index
from fe.op._calibration import are_probabilities
from fe.op.numpyop.volume._grid import Grid, are_alike, geometry_key
from fe.op.numpyop.volume._lineage import geometries_after
from fe.op.op import Op
from fe.trace.metric._pairs import Pair, decision_of
from fe.trace.metric.metric import Metric, State, current_ds_id, ratio


class MaskMetric(Metric):
    """A score for each sample and channel: averaged over the samples, then over the channels. See Dice."""

    def __init__(
        self,
        inputs: Sequence[str],
        threshold: float | None,
        mask_overlap: bool,
        exclude_channels: int | str | Iterable[int | str] | None,
        channel_mapping: Mapping[int, str] | None,
        include_std: bool,
        mode: Keys,
        ds_id: Keys,
        output_name: str,
        per_ds: bool,
        ignore_index: int | None,
        channel_axis: ChannelAxis,
        n_classes: int | None,
    ) -> None:
        if threshold is not None and not (isinstance(threshold, numbers.Real) and 0 <= threshold < 1):
            raise ValueError(f"threshold must be at least 0 and below 1, or None, but got {threshold!r}.")
        mapping = channel_mapping or {}
        indices = {name: check_count("Each key of channel_mapping", index, 0) for index, name in mapping.items()}
        if len(indices) < len(mapping):
            raise ValueError(f"channel_mapping gives two channels the same name: {channel_mapping}.")
        self._excluded = {
            indices[check_choice("A name in exclude_channels", channel, indices)]
            if isinstance(channel, str)
            else check_count("Each of exclude_channels", channel, 0)
            for channel in to_list(exclude_channels)
        }
        self._channels = {f"{output_name}_{name}": i for name, i in indices.items() if i not in self._excluded}
        self._means = [output_name, *self._channels]
        deviations = [f"{key}_std" for key in self._means] if include_std else []
        super().__init__(tuple(inputs), self._means + deviations, mode, ds_id, per_ds)
        self._threshold, self._mask_overlap = threshold, mask_overlap
        self._ignore_index, self._channel_axis = check_ignore_index(ignore_index), check_channel_axis(channel_axis)
        self._n_classes = None if n_classes is None else check_count("n_classes", n_classes, 2)
        if n_classes and (threshold != 0.5 or channel_axis != "auto"):
            raise ValueError("With n_classes the prediction holds classes, so leave out threshold and channel_axis.")
        self._geometries: dict[tuple[str | None, str], list[list[str]]] = {}
        """By mode and data set, the keys that may hold the geometry of the truth, and of the prediction."""

    def measure(self, data: Data) -> State:
        pair = Pair(self, data, self._ignore_index)
        self._check_grids(pair, data)
        true, pred, shape = self._of_classes(pair, self._n_classes) if self._n_classes else self._masks(pair)
        scored = np.logical_or(true.any(2), pred.any(2))
        scored[:, list(self._excluded)] = False
        scores = self._scores(true, pred, scored, shape, data)
        with np.errstate(invalid="ignore"):
            data.write_per_instance_log(self.outputs[0], scores.sum(1) / scored.sum(1))
        for key, channel in self._channels.items() if scores.shape[1] > 1 else ():
            data.write_per_instance_log(key, np.where(scored[:, channel], scores[:, channel], np.nan))
        return {"count": scored.sum(0), "sum": scores.sum(0), "squares": (scores**2).sum(0)}

    def _scores(
        self, true: np.ndarray, pred: np.ndarray, scored: np.ndarray, shape: tuple[int, ...], data: Data
    ) -> np.ndarray:
        """The score of each sample and channel, which is 0 where it is not `scored`."""
        raise NotImplementedError

    def result(self, state: State) -> dict[str, float]:
        count, total, squares = state["count"], state["sum"], state["squares"]
        groups = {self.outputs[0]: np.flatnonzero(count)}
        if len(count) > 1:
            groups |= {key: np.array([i] if count[i] else [], int) for key, i in self._channels.items()}
        results = {}
        for key, channels in groups.items():
            results[key] = ratio((total[channels] / count[channels]).sum(), len(channels))
            if f"{key}_std" in self.outputs[len(self._means) :]:
                mean, mean_square = (ratio(x[channels].sum(), count[channels].sum()) for x in (total, squares))
                results[f"{key}_std"] = math.sqrt(np.maximum(mean_square - mean**2, 0))
        return results

    def __fe_spec__(self) -> TraceSpec:
        def higher_is_better(key: str) -> bool | None:
            return self.higher_is_better if base_key(key) in self._means else None

        return replace(super().__fe_spec__(), higher_is_better=higher_is_better, also_reads=self._find_geometries)

    def _find_geometries(self, phase: Phase, ops: Sequence[Op]) -> list[str]:
        known = geometries_after(ops, wary=True)
        true, pred = (known.get(key, []) for key in self.inputs[:2])
        if true or pred:
            self._geometries[phase.mode, phase.ds_id or ""] = [true, pred]
        return [*true, *pred]

    def _decided(self, pred: np.ndarray) -> np.ndarray:
        decision = decision_of(self) if self._threshold == 0.5 else None
        if decision and not decision.op.multi_label:
            classes = np.arange(pred.shape[1])[:, None] if pred.shape[1] > 1 else 1
            pred = (decision.op.of_rows(pred.swapaxes(1, 2))[:, None] == classes) & (pred > 0)
        elif not self._mask_overlap:
            pred = pred * (pred.argmax(1)[:, None] == np.arange(pred.shape[1])[:, None])
        if decision and decision.op.multi_label:
            pred = (decision.op.of_rows(pred.swapaxes(1, 2)).swapaxes(1, 2) == 1) & (pred > 0)
        elif self._threshold is not None:
            pred = pred > self._threshold
        return pred

    def _of_classes(self, pair: Pair, count: int) -> tuple[np.ndarray, np.ndarray, tuple[int, ...]]:
        """What `_masks` gives, for class indices on both sides."""
        if pair.true.ndim < 2 or not same_but_for_ones(pair.true.shape, pair.pred.shape):
            raise pair.error("with n_classes, both must hold a class for each pixel, and so have one shape.")
        self._check_channels(pair, count)
        true, pred = (x.reshape(len(x), 1, -1) for x in (pair.true, pair.pred))
        kept, classes = ~pair.ignored(true), np.arange(count)[:, None]
        if pair.unmasked is not None:
            kept &= pair.unmasked.reshape(kept.shape)
        true, pred = (
            (pair.indices(np.where(kept, labels, 0), side, count) == classes) & kept & ~pair.ignored(classes)
            for side, labels in (("truth", true), ("prediction", pred))
        )
        return true, pred, min(pair.true.shape, pair.pred.shape, key=len)[1:]

    def _check_grids(self, pair: Pair, data: Data) -> None:
        """Two volumes of one shape may still be mirror images."""
        sides = [[geometry_key(key)] for key in self.inputs[:2]]
        if self._geometries and (found := self._geometries.get((self.system.mode, current_ds_id(self)))):
            sides = [keys or own for keys, own in zip(found, sides, strict=True)]
        columns = [[to_number(data[key]) for key in keys if key in data] for keys in sides]
        for trues, preds in zip(*(zip(*side, strict=True) for side in columns), strict=False):
            pairs = [(true, pred) for true in map(Grid.of, trues) for pred in map(Grid.of, preds)]
            # A model may enlarge its input, and its results then lie on a grid that no key describes.
            pairs = [(true, pred) for true, pred in pairs if true.shape == pred.shape]
            if pairs and not any(are_alike(true, pred) for true, pred in pairs):
                raise pair.error(
                    f"they lie on different grids: {pairs[0][0]}, and {pairs[0][1]}. Score the result of RestoreLabels "
                    "against the mask as it was read, or the model's own against a mask that was moved with the image."
                )

    def _check_channels(self, pair: Pair, channels: int) -> None:
        if (highest := max([0, *self._excluded, *self._channels.values()])) >= channels:
            raise pair.error(f"exclude_channels or channel_mapping names channel {highest}, of {channels} from 0.")
        if len(self._excluded) == channels:
            raise pair.error("exclude_channels leaves no channel to score.")

    def _masks(self, pair: Pair) -> tuple[np.ndarray, np.ndarray, tuple[int, ...]]:
        """Both as (samples, channels, pixels), and the shape of the pixels."""
        axis = self._find_axis(pair)
        rank = max(pair.true.ndim, pair.pred.ndim, 3)

        def arranged(x: np.ndarray) -> np.ndarray:
            if axis is None:
                return x.reshape(len(x), 1, *(size for size in x.shape[1:] if size != 1), 1)
            return np.moveaxis(x, axis, 1) if x.ndim == rank else x[:, None]

        true, pred = arranged(pair.true), arranged(pair.pred)
        channels = pred.shape[1]
        if true[:, :1].shape != pred[:, :1].shape or true.shape[1] not in (1, channels) or pred.ndim < 3:
            raise pair.error(
                "the truth must be masks of the prediction's shape, or class indices without the channel axis, which "
                "is axis 1 on torch and the last one otherwise, unless channel_axis names it."
            )
        self._check_channels(pair, channels)
        shape = pred.shape[2 : -1 if axis is None else None]
        true, pred = (x.reshape(*x.shape[:2], math.prod(x.shape[2:])) for x in (true, pred))
        kept = ~pair.ignored(true)
        if pair.unmasked is not None:
            kept = kept & arranged(pair.unmasked).reshape(pred.shape)
        if true.shape[1] < channels:
            classes = np.arange(channels)[:, None]
            true = pair.indices(np.where(kept.any(1, keepdims=True), true, 0), "truth", channels) == classes
            kept = kept & ~pair.ignored(classes)
        elif self._ignore_index in (0, 1):
            raise pair.error("masks are made of 0 and 1, so ignore_index can be neither. Use exclude_channels instead.")
        if not kept.all():
            true, pred = np.where(kept, true, 0), np.where(kept, pred, 0)
        fixes = {"truth": f"Divide 8-bit masks by 255. {pair.or_ignored()}", "prediction": "Apply a sigmoid."}
        for (side, fix), mask in zip(fixes.items(), (true, pred), strict=True):
            if not are_probabilities(mask):
                raise pair.error(f"the {side} must lie in [0, 1], but runs from {mask.min()} to {mask.max()}. {fix}")
        return true, self._decided(pred), shape

    def _find_axis(self, pair: Pair) -> int | None:
        usual = 1 if pair.channels_first else -1
        if self._channel_axis == "auto" and (pair.true.shape != pair.pred.shape or pair.pred.ndim < 3):
            return usual  # Only the channel axis can set them apart.
        try:
            return find_channel_axis(max(pair.true.shape, pair.pred.shape, key=len), self._channel_axis, usual)
        except ValueError as error:
            raise pair.error(str(error)) from None


class Dice(MaskMetric):
    """The overlap of predicted and true masks: averaged over samples for each channel, then over the channels.

    A sample's channel is skipped if both of its masks are empty. Each sample's scores are also written as
    per-instance logs, which are NaN where they were skipped.

    Args:
        true_key: The key of the true masks, from 0 to 1, or of class indices without the channel axis.
        pred_key: The key of the predicted masks, from 0 to 1.
        threshold: A prediction above it counts as 1, and any other as 0. None keeps the probabilities. In a test,
            a ChooseThreshold on `pred_key` takes the place of the default.
        mask_overlap: Whether a pixel may be in several channels. If not, only its strongest prediction is kept.
        exclude_channels: The channels to leave out, such as the background, by index or by their mapped name.
        channel_mapping: Names by channel index. If there are several channels, each is also logged as `Dice_<name>`.
        include_std: Whether to log the standard deviation of the scores behind each key, as `<key>_std`.
        mode: The modes to run in.
        ds_id: The data sets to score. None means all.
        output_name: The key to log.
        per_ds: Whether to also log a result for each named data set.
        ignore_index: The label of the pixels to leave out. None leaves out none. Any other that is no class is refused.
        channel_axis: The prediction's channel axis, or None if it has none. "auto" is 1 on torch and otherwise the
            last, and refuses a shape in which that may be an axis of pixels, such as (N, H, W).
        n_classes: The number of classes, if the prediction holds class indices as the truth does. Each is a channel.
    """

    higher_is_better = True

    def __init__(
        self,
        true_key: str,
        pred_key: str,
        threshold: float | None = 0.5,
        mask_overlap: bool = True,
        exclude_channels: int | str | Iterable[int | str] | None = None,
        channel_mapping: Mapping[int, str] | None = None,
        include_std: bool = False,
        mode: Keys = ("eval", "test"),
        ds_id: Keys = None,
        output_name: str = "Dice",
        per_ds: bool = True,
        *,
        ignore_index: int | None = IGNORED,
        channel_axis: ChannelAxis = "auto",
        n_classes: int | None = None,
    ) -> None:
        super().__init__(
            (true_key, pred_key),
            threshold,
            mask_overlap,
            exclude_channels,
            channel_mapping,
            include_std,
            mode,
            ds_id,
            output_name,
            per_ds,
            ignore_index,
            channel_axis,
            n_classes,
        )

    def _scores(
        self, true: np.ndarray, pred: np.ndarray, scored: np.ndarray, shape: tuple[int, ...], data: Data
    ) -> np.ndarray:
        overlap, true_area, pred_area = (mask.sum(2, dtype=np.float64) for mask in (true * pred, true, pred))
        return scored * 2 * overlap / (true_area + pred_area + 1e-8)


class HausdorffDistance(MaskMetric):
    """How far the surfaces of predicted and true masks lie apart, in millimetres, at the 95th percentile.

    From each voxel on one surface it measures to the nearest on the other, and takes the larger of the two directions'
    percentiles. If only one of the masks is empty, the score is the diagonal of the volume, so that a miss counts as
    the worst. The averages, the per-instance logs and the other arguments are those of Dice.

    Args:
        true_key: The key of the true masks.
        pred_key: The key of the predicted masks, on the same grid.
        percentile: 100 gives the largest distance.
        spacing: The size of a pixel along each axis, or one number for all. None reads `<true_key>_geometry`.
        threshold: A prediction above it counts as 1.
        output_name: The key to log. By default `HD95`, or the like for another percentile.
    """

    higher_is_better = False

    def __init__(
        self,
        true_key: str,
        pred_key: str,
        percentile: float = 95,
        spacing: float | Sequence[float] | None = None,
        *,
        threshold: float = 0.5,
        mask_overlap: bool = True,
        exclude_channels: int | str | Iterable[int | str] | None = None,
        channel_mapping: Mapping[int, str] | None = None,
        include_std: bool = False,
        mode: Keys = ("eval", "test"),
        ds_id: Keys = None,
        output_name: str | None = None,
        per_ds: bool = True,
        ignore_index: int | None = IGNORED,
        channel_axis: ChannelAxis = "auto",
        n_classes: int | None = None,
    ) -> None:
        self._percentile = check_number("percentile", percentile, above=0, at_most=100)
        steps = () if spacing is None else np.ravel(spacing).tolist()
        self._spacing = [check_number("spacing", step, above=0) for step in steps]
        inputs = (true_key, pred_key) if self._spacing else (true_key, pred_key, geometry_key(true_key))
        threshold, output_name = check_number("threshold", threshold), output_name or f"HD{self._percentile:g}"
        super().__init__(
            inputs,
            threshold,
            mask_overlap,
            exclude_channels,
            channel_mapping,
            include_std,
            mode,
            ds_id,
            output_name,
            per_ds,
            ignore_index,
            channel_axis,
            n_classes,
        )

    def _scores(
        self, true: np.ndarray, pred: np.ndarray, scored: np.ndarray, shape: tuple[int, ...], data: Data
    ) -> np.ndarray:
        scores = np.zeros(scored.shape)
        for sample, channel in zip(*np.nonzero(scored), strict=True):
            steps = self._steps(data, sample, shape)
            first, second = (_surface(mask[sample, channel].reshape(shape) > 0.5) @ steps.T for mask in (true, pred))
            if len(first) and len(second):
                scores[sample, channel] = max(self._reach(first, second), self._reach(second, first))
            elif len(first) or len(second):
                scores[sample, channel] = np.linalg.norm(steps * shape)
        return scores

    def _reach(self, points: np.ndarray, targets: np.ndarray) -> float:
        from scipy.spatial import KDTree

        return np.percentile(KDTree(targets).query(points)[0], self._percentile)

    def _steps(self, data: Data, sample: int, shape: tuple[int, ...]) -> np.ndarray:
        """The way from a pixel to the next along each axis, as columns."""
        if self._spacing:
            if len(self._spacing) in (1, len(shape)):
                return np.eye(len(shape)) * self._spacing
            raise Pair(self, data).error(f"spacing has {len(self._spacing)} sizes, but a mask has the shape {shape}.")
        grid = Grid.of(to_number(data[self.inputs[2]])[sample])
        if grid.shape != shape:
            raise Pair(self, data).error(f"a mask has the shape {shape}, but {self.inputs[2]!r} is of {grid}.")
        return grid.affine[:3, :3]


def _surface(mask: np.ndarray) -> np.ndarray:
    """The indices of the pixels of `mask` that have a side towards the outside."""
    from scipy.ndimage import binary_erosion, find_objects

    for box in find_objects(mask.view(np.uint8)):
        inner = mask[box]
        return np.argwhere(inner & ~binary_erosion(inner)) + np.array([part.start for part in box])
    return np.empty((0, mask.ndim))
