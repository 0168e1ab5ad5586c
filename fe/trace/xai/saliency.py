"""Saliency masks of the same few samples, epoch after epoch."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fe._core.data import Data
from fe._core.errors import check_count, did_you_mean
from fe._core.keys import Keys, unique
from fe._display import BatchDisplay, GridDisplay
from fe._display._values import read_text
from fe._display.display import heat_column
from fe.backend._dispatch import handle_of, to_number
from fe.backend._math import get_math
from fe.trace.trace import Trace
from fe.trace.xai._labels import class_names, classes_of, name_of, one_key
from fe.xai import SaliencyNet
from fe.xai.saliency import pairs_of

_DEFAULT_SAMPLES = 5


class Saliency(Trace):
    """Shows which pixels the predicted class depends on, as SaliencyNet finds them.

    At the end of an epoch the picture is written to `outputs`, for ImageSaver, ImageViewer or TensorBoard. Inputs that
    are not images are drawn as strips or tables, and a volume by its middle slice.

    Args:
        model: The model to explain.
        model_inputs: The keys to pass to it.
        model_outputs: A key for each of its outputs.
        class_key: The key of the true classes, to show beside the images.
        label_mapping: Names for the classes, such as `{"cat": 0, "dog": 1}`.
        outputs: The key of the picture.
        samples: How many samples to take from the start of each mode's first epoch, by default 5. Or a batch of your
            own, as a dict, in the form that the model takes.
        mode: The modes to run in.
        ds_id: The data sets to take samples from.
        smoothing: The number of noisy copies for the smoothed mask. 0 leaves that mask out.
        integrating: The number of steps for integrated gradients, or a pair of that and their number of noisy copies,
            which is otherwise `smoothing`. 0 leaves that mask out.
    """

    def __init__(
        self,
        model: Any,
        model_inputs: Keys,
        model_outputs: Keys,
        class_key: str | None = None,
        label_mapping: Mapping[str, Any] | None = None,
        outputs: Keys = "saliency",
        samples: int | Mapping[str, Any] | None = None,
        mode: Keys = ("eval", "test"),
        ds_id: Keys = None,
        smoothing: int = 25,
        integrating: int | tuple[int, int] = (100, 6),
    ) -> None:
        self._net = SaliencyNet(model, model_inputs, model_outputs)
        self._channel_axis = get_math(handle_of(model).framework.name).channel_axis
        self._class_key = None if class_key is None else one_key(class_key, "class_key")
        keys = unique(filter(None, [*self._net.model_inputs, self._class_key]))
        self._given: dict[str, np.ndarray] | None = None
        if isinstance(samples, Mapping):
            for key in keys:
                if key not in samples:
                    raise ValueError(f"samples lacks the key {key!r}.{did_you_mean(key, samples)}")
            self._given = {key: _kept(samples[key]) for key in keys}
        else:
            self._limit = _DEFAULT_SAMPLES if samples is None else check_count("samples", samples)
        super().__init__(None if self._given else keys, one_key(outputs, "outputs"), mode, ds_id)
        self._names = class_names(label_mapping)
        self._smoothing = check_count("smoothing", smoothing, minimum=0)
        counts = integrating if isinstance(integrating, list | tuple) else (integrating, smoothing)
        if len(counts) != 2:
            raise ValueError(f"integrating takes a number of steps, or (steps, noisy copies), but got {integrating!r}.")
        self._steps, self._copies = (check_count("integrating", count, minimum=0) for count in counts)
        self._samples: dict[str, dict[str, np.ndarray]] = {}
        self._settled: list[str] = []

    def on_batch_end(self, data: Data) -> None:
        mode = self.system.mode
        if self._given or mode in self._settled:
            return
        held = self._samples.get(mode, {})
        room = self._limit - len(held.get(self.inputs[0], ()))
        new = {key: _kept(data[key][:room]) for key in self.inputs}
        if all(held[key].shape[1:] == new[key].shape[1:] for key in held):  # Batches may be padded to different sizes.
            self._samples[mode] = new | {key: np.concatenate([held[key], new[key]]) for key in held}
            if len(new[self.inputs[0]]) == room:
                self._settled.append(mode)

    def on_epoch_end(self, data: Data) -> None:
        if not (batch := self._given or self._samples.get(self.system.mode)):
            return
        self._settled = unique([*self._settled, self.system.mode])
        net = self._net
        masks = {"Saliency": net.get_masks(batch)}
        if self._smoothing:
            masks["Smoothed"] = net.get_smoothed_masks(batch, nsamples=self._smoothing)
        if self._steps and self._copies:
            masks["Integrated"] = net.get_smoothed_masks(batch, nsamples=self._copies, nintegration=self._steps)
        elif self._steps:
            masks["Integrated"] = net.get_integrated_masks(batch, nsamples=self._steps)
        data.write_without_log(self.outputs[0], GridDisplay(self._columns(batch, masks)))

    def _columns(self, batch: Mapping[str, np.ndarray], masks: Mapping[str, Mapping[str, Any]]) -> list[BatchDisplay]:
        plain, several = masks["Saliency"], len(self._net.model_outputs) > 1
        classes = {key: to_number(plain[key]) for key in self._net.model_outputs}
        if key := self._class_key:
            classes = {key: batch[key] if batch[key].ndim > 2 else np.array(classes_of(batch[key], key))} | classes
        columns = [
            BatchDisplay(text=[name_of(label, self._names) for label in classes_of(value, key)], title=key)
            if value.size == len(value)
            else BatchDisplay(image=self._pictures(value), title=key)
            for key, value in classes.items()
        ]
        for name, (source, score) in pairs_of(self._net).items():
            if name in plain:
                images = self._pictures(batch[source])
                columns.append(BatchDisplay(image=images, title=source))
                for kind, found in masks.items():
                    heat = [picture[..., 0] for picture in self._pictures(to_number(found[name]))]
                    columns.append(heat_column(images, heat, f"{kind}: {score}" if several else kind))
        return columns

    def _pictures(self, batch: np.ndarray) -> list[np.ndarray]:
        """Samples of any rank as (H, W, C) images."""
        if batch.ndim < 4:
            return [np.atleast_2d(sample)[..., None] for sample in batch]
        batch = np.moveaxis(batch, self._channel_axis, -1)
        while batch.ndim > 4:
            batch = batch[:, batch.shape[1] // 2]
        return list(batch if batch.shape[-1] in (1, 3) else batch.mean(-1, keepdims=True))

    def state_dict(self) -> dict[str, Any]:
        samples = {
            mode: {key: value.tolist() if value.dtype.kind == "U" else value.copy() for key, value in batch.items()}
            for mode, batch in self._samples.items()
        }
        return {"samples": samples, "settled": list(self._settled)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._samples = {mode: {key: _kept(batch[key]) for key in batch} for mode, batch in state["samples"].items()}
        self._settled = list(state["settled"])


def _kept(value: Any) -> np.ndarray:
    """A copy of a batch's value, with bytes and objects as strings."""
    array = to_number(value)
    return np.vectorize(read_text, [str])(array) if array.dtype.kind in "OST" else array.copy()
