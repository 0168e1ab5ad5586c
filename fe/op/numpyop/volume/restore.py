"""Turn a model's scores into a mask on the grid of the file that was read."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fe._core.errors import DataError, GraphError
from fe._core.keys import Keys, parse_keys
from fe.op._calibration import are_probabilities
from fe.op.numpyop.numpyop import NumpyOp
from fe.op.numpyop.volume._grid import Grid, geometry_key, geometry_of
from fe.op.numpyop.volume._resample import channels_last, in_source


class RestoreLabels(NumpyOp):
    """The class of each voxel of the image's file, which undoes every op that moved the image. It goes in `pops`.

    Each class's scores are interpolated, and the highest wins. A single channel holds probabilities, and gives class 1
    above 0.5. What was cropped away gets class 0.

    Args:
        inputs: The key of the logits or probabilities, with their channels first or last.
        outputs: The key of the mask, which is int32 of shape (X, Y, Z), and gets a geometry.
        image: The key of the image that the model saw.
    """

    def __init__(self, inputs: str, outputs: str, mode: Keys = "!train", ds_id: Keys = None, *, image: str) -> None:
        keys = [*parse_keys(inputs, "inputs"), *parse_keys(outputs, "outputs"), *parse_keys(image, "image")]
        if len(keys) != 3:
            raise GraphError(f"RestoreLabels takes one key each as inputs, outputs and image, but got {keys}.")
        super().__init__([keys[0], geometry_key(keys[2])], [keys[1], geometry_key(keys[1])], mode, ds_id)

    def forward(self, data: Any, state: Mapping[str, Any]) -> list[np.ndarray]:
        values, geometry = map(np.asarray, data)
        grid, source, key = Grid.of(geometry), Grid.of(geometry, source=True), self.inputs[0]
        scores = channels_last(values, grid)
        if scores is None or scores.dtype.kind != "f":
            raise DataError(
                f"RestoreLabels takes scores for each voxel of {self.inputs[1]!r}, which has {grid}, but a sample's "
                f"{key!r} is {values.dtype}{list(values.shape)}."
            )
        if not np.isfinite(scores).all():
            raise DataError(f"{key!r} is not finite everywhere, so it names no class. Check the image for NaN.")
        if scores.shape[-1] == 1:
            if not are_probabilities(scores):
                raise DataError(f"{key!r} has one channel, so it must hold probabilities. Apply Sigmoid first.")
            labels = (in_source(scores[..., 0], geometry) > 0.5).astype(np.int32)
        else:  # Class by class, since the file's grid may be far larger than the model's.
            best, labels = in_source(scores[..., 0], geometry), np.zeros(source.shape, np.int32)
            for label in range(1, scores.shape[-1]):
                rival = in_source(scores[..., label], geometry)
                labels[rival > best] = label
                np.maximum(best, rival, out=best)
        return [labels, geometry_of(source, source)]
