"""Metrics of predicted masks."""

import math
import numbers
from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np

from fe._core.channels import ChannelAxis, check_channel_axis, find_channel_axis
from fe._core.data import Data
from fe._core.errors import check_choice, check_count
from fe._core.keys import Keys, base_key, to_list
from fe._plan.spec import TraceSpec
from fe.backend._labels import IGNORED, check_ignore_index
from fe.op._calibration import are_probabilities
from fe.trace.metric._pairs import Pair, decision_of
from fe.trace.metric.metric import Metric, State, ratio


class Dice(Metric):
    """The overlap of predicted and true masks: averaged over samples for each channel, then over the channels.

    A sample's channel is skipped if both of its masks are empty. Each sample's score is also written as a
    per-instance log, which is NaN if all its channels are skipped.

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
        super().__init__((true_key, pred_key), self._means + deviations, mode, ds_id, per_ds)
        self._threshold, self._mask_overlap = threshold, mask_overlap
        self._ignore_index, self._channel_axis = check_ignore_index(ignore_index), check_channel_axis(channel_axis)

    def measure(self, data: Data) -> State:
        true, pred = self._masks(Pair(self, data, self._ignore_index))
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
        overlap, true_area, pred_area = (mask.sum(2, dtype=np.float64) for mask in (true * pred, true, pred))
        scored = true_area + pred_area > 0
        scored[:, list(self._excluded)] = False
        scores = scored * 2 * overlap / (true_area + pred_area + 1e-8)
        with np.errstate(invalid="ignore"):
            data.write_per_instance_log(self.outputs[0], scores.sum(1) / scored.sum(1))
        return {"count": scored.sum(0), "sum": scores.sum(0), "squares": (scores**2).sum(0)}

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
        return replace(super().__fe_spec__(), higher_is_better=lambda key: base_key(key) in self._means or None)

    def _masks(self, pair: Pair) -> tuple[np.ndarray, np.ndarray]:
        """Both as (samples, channels, pixels)."""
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
        if (highest := max([0, *self._excluded, *self._channels.values()])) >= channels:
            raise pair.error(f"exclude_channels or channel_mapping names channel {highest}, of {channels} from 0.")
        if len(self._excluded) == channels:
            raise pair.error("exclude_channels leaves no channel to score.")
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
        return true, pred

    def _find_axis(self, pair: Pair) -> int | None:
        usual = 1 if pair.channels_first else -1
        if self._channel_axis == "auto" and (pair.true.shape != pair.pred.shape or pair.pred.ndim < 3):
            return usual  # Only the channel axis can set them apart.
        try:
            return find_channel_axis(max(pair.true.shape, pair.pred.shape, key=len), self._channel_axis, usual)
        except ValueError as error:
            raise pair.error(str(error)) from None
