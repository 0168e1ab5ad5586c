"""Keep augmentation out of predictions, unless its `mode` asks for it."""

import contextlib
import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np

from fe._core.errors import GraphError
from fe._core.keys import parse_keys
from fe._core.modes import MODES, parse_modes
from fe._core.part import is_ours, made_at
from fe._inference.narrowing import arguments_with, narrowed
from fe._plan.node import Node, flatten
from fe.op.numpyop._draws import seeding
from fe.op.op import Op

_RANDOM = frozenset(
    """
    BBoxSafeRandomCrop ChannelDropout ChannelShuffle CoarseDropout CropNonEmptyMaskIfExists CutMixBatch
    ElasticTransform FDA Flip GaussianNoise GridDistortion HistogramMatching ISONoise MaskDropout MixUpBatch MotionBlur
    PixelDistributionAdaptation RandomCrop RandomCropFromBorders RandomCropNearBBox RandomFog RandomGridShuffle
    RandomRain RandomResizedCrop RandomRotate90 RandomShadow RandomShapes RandomSizedBBoxSafeCrop RandomSizedCrop
    RandomSnow RandomSunFlare RUA
    """.split()  # noqa: SIM905
)
_RANGED = frozenset(
    """
    Affine Albumentation Blur Brightness CLAHE Color ColorJitter Contrast CropAndPad Defocus Downscale GaussianBlur
    HueSaturationValue ImageCompression LongestMaxSize MedianBlur MultiplicativeNoise OpticalDistortion Posterize
    RandomBrightnessContrast RandomGamma RandomScale RGBShift Rotate Sharpness ShearX ShearY ShiftScaleRotate
    SmallestMaxSize Solarize TranslateX TranslateY ZoomBlur
    """.split()  # noqa: SIM905
)
"""Ops that draw from ranges. With one value in each, as in `LongestMaxSize(256)`, they are plain preprocessing."""

_TRIALS = 16
_SIZES = ((259, 263), (2053, 2063))


def refuse_chance(nodes: Sequence[Node]) -> None:
    """Raise for a built-in op among `nodes` that draws at random, unless its `mode` names "infer"."""
    for node in flatten(nodes):
        leaves = [inner for inner in flatten([node]) if not inner.body]
        unnamed = next((leaf for leaf in leaves if not _names_infer(leaf.op)), None)
        if unnamed and is_random(node):
            which = "it" if unnamed is node else f"the {type(unnamed.op).__name__} inside it"
            raise GraphError(
                f"{node.label} is random, and would run in infer mode, so that one sample would get different "
                f'predictions. Give {which} mode="train". To keep it on purpose, as for test-time augmentation, name '
                f'that mode: mode=("train", "infer").\n{made_at(unnamed.op)}'
            )


def is_random(node: Node) -> bool:
    """Whether the op is a built-in one, or a subclass, whose result depends on a draw. Inner ops do not count."""
    op = node.op
    name = next(kind.__name__ for kind in type(op).__mro__ if is_ours(kind))
    if name == "Sometimes":
        return 0 < op.prob < 1
    if name == "OneOf":
        chances = zip(op.ops, op.probs, strict=True)
        idle = [inner for inner, chance in chances if not chance]
        return len({id(inner.op) for inner in node.body} - set(map(id, idle))) > 1
    if name == "Albumentation" and _has_odds(_arguments(op).get("transform")):
        return True
    return name in _RANDOM or (name in _RANGED and _varies(node))


def _arguments(op: Op) -> dict[str, Any]:
    args, kwargs = arguments_with(op)
    return {**dict(zip(list(inspect.signature(type(op).__init__).parameters)[1:], args, strict=False)), **kwargs}


def _names_infer(op: Op) -> bool:
    """None and "!train" let infer mode through, but do not name it."""
    given = _arguments(op).get("mode")
    with contextlib.suppress(TypeError, ValueError):  # An op of a user's may mean something else by `mode`.
        if given is not None and parse_modes(given) == op.mode:
            return "infer" in parse_keys(given, "mode")
    return "infer" in op.mode and len(op.mode) != len(MODES) - 1


def _has_odds(transform: Any) -> bool:
    """Whether an albumentations transform is sometimes skipped. Trials alone would miss a rare one."""
    return 0 < getattr(transform, "p", 1) < 1 or any(map(_has_odds, getattr(transform, "transforms", ())))


def _varies(node: Node) -> bool:
    """Whether the op makes different things of one image of dark noise. True if it takes no such image."""
    first = node.op.inputs[0]
    op = (narrowed(node, lambda source, _: source == first) or node).op
    for size in _SIZES:
        noise = (256 * np.random.default_rng(0).random((*size, 3), np.float32) ** 3).astype(np.uint8)
        with seeding() as reseed, contextlib.suppress(Exception):  # A crop may need a larger image.
            reseed(0)
            results = (op.forward([noise] * len(op.inputs), {"mode": "infer"})[0] for _ in range(_TRIALS))
            one = next(results)
            return not all(np.array_equal(one, other) for other in results)
    return True
