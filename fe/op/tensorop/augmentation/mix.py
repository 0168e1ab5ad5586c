"""MixUp and CutMix. Each sample is mixed with the one before it in the batch, and the first with the last."""

from collections.abc import Mapping
from typing import Any

from fe._core.errors import check_number
from fe._core.keys import Keys
from fe._plan.spec import OpSpec
from fe.backend._align import along, fits, without
from fe.backend._dispatch import to_number
from fe.backend._math import FLOATS, Math, Tensor, math_of
from fe.backend._random import Stream
from fe.op.tensorop._keywise import KeywiseOp, as_list


class _Mix(KeywiseOp):
    local = True

    def __init__(self, inputs: Keys, outputs: Keys, mode: Keys, ds_id: Keys, alpha: float) -> None:
        super().__init__(inputs, outputs, mode, ds_id)
        self.alpha = check_number("alpha", alpha, above=0)
        self._stream = Stream()

    def build(self, framework: str, device: Any = None) -> None:
        self._stream.build(framework)

    def state_dict(self) -> dict[str, Any]:
        return self._stream.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._stream.load_state_dict(state)

    def _blend(self, math: Math, place: int, tensor: Tensor, kept: Tensor, state: Mapping[str, Any]) -> Tensor:
        """The input at `place`, as `kept` parts of each sample and the rest of its neighbour."""
        if place and state.get("warmup") and math.dtype(tensor) not in FLOATS and (to_number(tensor) > 1).any():
            raise ValueError(
                f"{type(self).__name__} averages the labels of two samples, but {self.inputs[place]!r} holds class "
                "indices, whose average means nothing. Add Onehot to the Pipeline, or make regression targets floats."
            )
        x = math.floating(tensor)
        kept = along(math, math.constant(kept, x), 0, len(x.shape))
        return kept * x + (1 - kept) * math.roll(x, 1, 0)

    def __fe_spec__(self) -> OpSpec:
        return OpSpec(draws="always", has_generator=True)


class MixUpBatch(_Mix):
    """Blends pairs of samples, and their labels in the same proportion (Zhang et al., 2018).

    Each sample keeps at least half of itself. Integers become float32.

    Args:
        inputs: The key of the data, then those of its labels, which are one-hot, binary or regression targets.
        outputs: A key for each input.
        mode: The modes to run in.
        ds_id: The data sets to run on.
        alpha: Proportions come from Beta(alpha, alpha). Small values mix little.
        shared_beta: Use one proportion for the whole batch, rather than one for each sample.
    """

    def __init__(
        self,
        inputs: Keys,
        outputs: Keys,
        mode: Keys = "train",
        ds_id: Keys = None,
        alpha: float = 1.0,
        shared_beta: bool = False,
    ) -> None:
        super().__init__(inputs, outputs, mode, ds_id, alpha)
        self.shared_beta = shared_beta

    def forward(self, data: Any, state: Mapping[str, Any]) -> list[Tensor]:
        math = math_of(data)
        tensors = [math.convert(value) for value in as_list(data)]
        share = self._stream.beta((1,) if self.shared_beta else math.shape(tensors[0])[:1], self.alpha, tensors[0])
        kept = math.maximum(share, 1 - share)
        return [self._blend(math, place, tensor, kept, state) for place, tensor in enumerate(tensors)]


class CutMixBatch(_Mix):
    """Pastes a box from another image into each image, and blends their labels by its area (Yun et al., 2019).

    The whole batch shares one box. The channel axis is 1 on torch and last on TensorFlow; volumes work too.

    Args:
        inputs: The key of the images, then those of their labels, which are one-hot, binary or regression targets.
            A label with the images' height and width is a mask, and gets the same box pasted in.
        outputs: A key for each input.
        mode: The modes to run in.
        ds_id: The data sets to run on.
        alpha: The box's share of the image comes from Beta(alpha, alpha), before it is cut off at the edges.
    """

    def __init__(
        self, inputs: Keys, outputs: Keys, mode: Keys = "train", ds_id: Keys = None, alpha: float = 1.0
    ) -> None:
        super().__init__(inputs, outputs, mode, ds_id, alpha)

    def forward(self, data: Any, state: Mapping[str, Any]) -> list[Tensor]:
        math = math_of(data)
        tensors = [math.convert(value) for value in as_list(data)]
        images, channels = tensors[0], math.channel_axis
        if len(images.shape) < 4:
            raise ValueError(
                f"CutMixBatch takes a batch of images with a channel axis first among its inputs, but "
                f"{self.inputs[0]!r} has shape {tuple(images.shape)}. ExpandDims adds that axis."
            )
        box = self._draw_box(math, images, without(math.shape(images), channels)[1:])
        kept = 1 - math.reduce("mean", math.convert(box, "float32"))
        pixels, results = without(images.shape, channels), []
        for place, tensor in enumerate(tensors):
            if fits(tensor.shape, pixels):
                results.append(math.where(box, math.roll(tensor, 1, 0), tensor))
            elif len(tensor.shape) == len(images.shape) and fits(without(tensor.shape, channels), pixels):
                results.append(math.where(math.expand_dims(box, channels), math.roll(tensor, 1, 0), tensor))
            else:
                results.append(self._blend(math, place, tensor, kept, state))
        return results

    def _draw_box(self, math: Math, images: Tensor, sides: tuple[Any, ...]) -> Tensor:
        """Which pixels are pasted, with the shape (1, *sides)."""
        reach = self._stream.beta((), self.alpha, images) ** (1 / len(sides)) / 2
        centre = self._stream.uniform((len(sides),), images)
        box = None
        for axis, side in enumerate(sides):
            places = (math.constant(math.arange(side, images), centre) + 0.5) / math.constant(side, centre)
            inside = along(math, math.abs(places - centre[axis]) < reach, axis + 1, len(sides) + 1)
            box = inside if box is None else box & inside
        return box
