"""Class activation maps: where in an image a layer's features lie."""

import copy
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from fe._core.data import Data
from fe._core.errors import DataError, GraphError, check_count, check_number
from fe._core.keys import Keys, unique
from fe._core.part import made_at
from fe._display import BatchDisplay, GridDisplay
from fe._display._values import read_image
from fe._display.display import heat_column, samples_of
from fe._plan.node import walk
from fe._plan.spec import TraceSpec
from fe.backend._dispatch import to_number
from fe.backend._math import math_of
from fe.op.tensorop.gradient import GradientOp
from fe.trace.trace import Trace
from fe.trace.xai._labels import class_names, classes_of, name_of, one_key


class _ActivationMaps(Trace):
    """Keeps the maps of an epoch's first samples, and writes them as a GridDisplay at its end."""

    def __init__(
        self,
        images: str,
        features: list[str],
        n_samples: int | None,
        labels: str | None,
        preds: str | None,
        label_mapping: Mapping[str, Any] | None,
        outputs: Keys,
        mode: Keys,
        ds_id: Keys,
    ) -> None:
        self._images = one_key(images, "images")
        self._features = features
        given = {"Label": labels, "Prediction": preds}
        self._classes = {title: one_key(key, "labels or preds") for title, key in given.items() if key is not None}
        inputs = unique([self._images, *features, *self._classes.values()])
        super().__init__(inputs, one_key(outputs, "outputs"), mode, ds_id)
        self._limit = None if n_samples is None else check_count("n_samples", n_samples)
        self._names = class_names(label_mapping)
        self._rows: list[dict[str, Any]] = []

    def _maps(self, *features: np.ndarray) -> list[np.ndarray]:
        """One sample's heat maps, from its (H, W, C) value of each feature key."""
        raise NotImplementedError

    def _title(self, index: int) -> str:
        raise NotImplementedError

    def on_epoch_begin(self, data: Data) -> None:
        self._rows = []

    def on_batch_end(self, data: Data) -> None:
        room = None if self._limit is None else self._limit - len(self._rows)
        if room == 0:
            return
        images = samples_of(data[self._images], repr(self._images), room)
        features = [self._feature_maps(data, key, room) for key in self._features]
        classes = {title: classes_of(data[key], key)[:room] for title, key in self._classes.items()}
        if {*map(len, features), *map(len, classes.values())} != {len(images)}:
            raise DataError(f"{self.inputs} must have the same number of samples, but do not.\n{made_at(self)}")
        for index, image in enumerate(images):
            self._rows.append(
                {
                    "image": read_image(image),
                    "maps": self._maps(*(np.nan_to_num(values[index], posinf=0, neginf=0) for values in features)),
                    "classes": {title: name_of(labels[index], self._names) for title, labels in classes.items()},
                }
            )

    def _feature_maps(self, data: Data, key: str, limit: int | None) -> np.ndarray:
        value = data[key]
        if len(shape := tuple(getattr(value, "shape", ()))) != 4:
            raise DataError(
                f"{type(self).__name__} needs {key!r} to have a batch axis, a height, a width and channels, but it has "
                f"shape {shape}. Choose a convolution in ModelOp(intermediate_layers=...).\n{made_at(self)}"
            )
        return np.moveaxis(to_number(value[:limit]), math_of(value).channel_axis, -1).astype(np.float64)

    def on_epoch_end(self, data: Data) -> None:
        if not (rows := self._rows):
            return
        images = [row["image"] for row in rows]
        columns = [BatchDisplay(text=[row["classes"][title] for row in rows], title=title) for title in self._classes]
        columns.append(BatchDisplay(image=images, title="Image"))
        for index in range(max(len(row["maps"]) for row in rows)):
            maps = [row["maps"][index] if index < len(row["maps"]) else None for row in rows]
            columns.append(heat_column(images, maps, self._title(index)))
        data.write_without_log(self.outputs[0], GridDisplay(columns))
        self._rows = []

    def state_dict(self) -> dict[str, Any]:
        return {"rows": copy.deepcopy(self._rows)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._rows = copy.deepcopy(list(state["rows"]))


class GradCAM(_ActivationMaps):
    """Grad-CAM (Selvaraju et al., 2017): the regions of an image that raise a class's score.

    Each channel of a layer is weighed by the mean of its gradient, and the map is the positive part of their sum.
    At the end of an epoch the picture is written to `outputs`, for ImageSaver, ImageViewer or TensorBoard.

    Args:
        images: The key of the images.
        grads: The key of the gradient of one class's score with respect to a convolutional layer's output. Get that
            output with `ModelOp(intermediate_layers=...)`, the score with Gather, and the gradient with GradientOp.
        n_components: How many of the channels that add most to the map to show on their own, beside it.
        n_samples: How many samples to show, from the start of the epoch. None keeps all of them in memory.
        labels: The key of the true classes, to show beside the images.
        preds: The key of the predictions, likewise.
        label_mapping: Names for the classes, such as `{"cat": 0, "dog": 1}`.
        outputs: The key of the picture.
        mode: The modes to run in.
        ds_id: The data sets to run on.
        activations: The key of the layer's output. By default the input of the GradientOp that writes `grads`.
        elementwise: Weigh each position by its own gradient, as HiResCAM does (Draelos and Carin, 2020). That suits a
            model whose head flattens the layer, where the mean of a channel's gradient can light up the background.
    """

    def __init__(
        self,
        images: str,
        grads: str,
        n_components: int = 3,
        n_samples: int | None = 5,
        labels: str | None = None,
        preds: str | None = None,
        label_mapping: Mapping[str, Any] | None = None,
        outputs: Keys = "gradcam",
        mode: Keys = "!train",
        ds_id: Keys = None,
        *,
        activations: str | None = None,
        elementwise: bool = False,
    ) -> None:
        features = [one_key(grads, "grads"), *([] if activations is None else [one_key(activations, "activations")])]
        super().__init__(images, features, n_samples, labels, preds, label_mapping, outputs, mode, ds_id)
        self._components = check_count("n_components", n_components, minimum=0)
        self._elementwise = elementwise

    def _bind(self) -> None:
        if len(self._features) == 2:
            return
        (grads,) = self._features
        writers = [op for op in walk(self.system.network.ops) if isinstance(op, GradientOp) and op.model is None]
        sources = unique(op.inputs[op.outputs.index(grads)] for op in writers if grads in op.outputs)
        if len(sources) != 1:
            raise self._no_activations()
        self._features += sources
        self.inputs = unique([*self.inputs, *sources])

    def _no_activations(self) -> GraphError:
        return GraphError(
            f"GradCAM needs the layer output that {self._features[0]!r} is the gradient for, but found no single "
            f"GradientOp that writes that key. Check `grads`, or name the output with `activations`.\n{made_at(self)}"
        )

    def _maps(self, *features: np.ndarray) -> list[np.ndarray]:
        if len(features) != 2:
            raise self._no_activations()
        gradient, activation = features
        if gradient.shape != activation.shape:
            raise DataError(
                f"GradCAM needs {self._features[0]!r} to be the gradient for {self._features[1]!r}, but their samples "
                f"have the shapes {gradient.shape} and {activation.shape}, channels last.\n{made_at(self)}"
            )
        shares = activation * (gradient if self._elementwise else gradient.mean((0, 1)))
        strongest = np.argsort(-np.maximum(shares, 0).sum((0, 1)), kind="stable")[: self._components]
        return [_heat(shares.sum(-1)), *(_heat(shares[..., channel]) for channel in strongest)]

    def _title(self, index: int) -> str:
        if index:
            return f"Top channel {index}"
        return "Elementwise" if self._elementwise else "Grad-CAM"

    def __fe_spec__(self) -> TraceSpec:
        return replace(super().__fe_spec__(), bind=self._bind)


class EigenCAM(_ActivationMaps):
    """Eigen-CAM (Muhammad and Yeasin, 2020): a layer's output, projected on its own leading singular vectors.

    It needs no gradient and no class. At the end of an epoch the picture is written to `outputs`, for ImageSaver,
    ImageViewer or TensorBoard.

    Args:
        images: The key of the images.
        activations: The key of a convolutional layer's output, from `ModelOp(intermediate_layers=...)`.
        n_components: How many components to show. A fraction shows as many as hold that share of the sum of squares.
        n_samples: How many samples to show, from the start of the epoch. None keeps all of them in memory.
        downsize: First shrink activations whose longer side exceeds this, which is quicker.
        labels: The key of the true classes, to show beside the images.
        preds: The key of the predictions, likewise.
        label_mapping: Names for the classes, such as `{"cat": 0, "dog": 1}`.
        outputs: The key of the picture.
        mode: The modes to run in.
        ds_id: The data sets to run on.
    """

    def __init__(
        self,
        images: str,
        activations: str,
        n_components: float = 3,
        n_samples: int | None = 5,
        downsize: int | None = None,
        labels: str | None = None,
        preds: str | None = None,
        label_mapping: Mapping[str, Any] | None = None,
        outputs: Keys = "eigencam",
        mode: Keys = "!train",
        ds_id: Keys = None,
    ) -> None:
        features = [one_key(activations, "activations")]
        super().__init__(images, features, n_samples, labels, preds, label_mapping, outputs, mode, ds_id)
        if isinstance(n_components, float):
            self._components = check_number("A fractional n_components", n_components, above=0, below=1)
        else:
            self._components = check_count("n_components", n_components)
        self._downsize = None if downsize is None else check_count("downsize", downsize)

    def _maps(self, *features: np.ndarray) -> list[np.ndarray]:
        activation = _shrunk(features[0], self._downsize)
        height, width, channels = activation.shape
        vectors, values, _ = np.linalg.svd(activation.reshape(-1, channels), full_matrices=False)
        count = int(self._components)
        if not count:
            held = np.cumsum(values**2)
            count = int(np.searchsorted(held, self._components * held[-1])) + 1
        projections = (vectors * np.where(values > 1e-6 * values[0], values, 0)).T[:count]
        # A singular vector has no sign of its own, so its strongest response is taken as positive.
        return [_heat((row * np.sign(row[np.abs(row).argmax()])).reshape(height, width)) for row in projections]

    def _title(self, index: int) -> str:
        return f"Component {index + 1}"


def _heat(values: np.ndarray) -> np.ndarray:
    """The positive part of `values`, as a fraction of the highest."""
    positive = np.maximum(values, 0)
    return (positive / (positive.max() or 1)).astype(np.float32)


def _shrunk(activation: np.ndarray, side: int | None) -> np.ndarray:
    if side is None or max(activation.shape[:2]) <= side:
        return activation
    import cv2

    height, width = (max(round(size * side / max(activation.shape[:2])), 1) for size in activation.shape[:2])
    channels = np.ascontiguousarray(np.moveaxis(activation, -1, 0))
    return np.stack([cv2.resize(channel, (width, height), interpolation=cv2.INTER_AREA) for channel in channels], -1)
