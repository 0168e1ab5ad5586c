"""Random augmentation whose strength is one number."""

import copy
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from fe._core.errors import GraphError, check_choice, check_number
from fe._core.keys import Keys, to_list
from fe._core.part import check_part
from fe._core.seeds import SampleRandom
from fe.op.numpyop.numpyop import NumpyOp, runs_on_batches
from fe.op.numpyop.univariate._base import (
    ColumnOp,
    SampleOp,
)
from fe.op.numpyop.univariate._image import (
    StrengthOp,
)
from fe.op.numpyop.univariate.affine import ShearX, ShearY, TranslateX, TranslateY, warp
from fe.op.numpyop.univariate.enhance import Brightness, Color, Contrast, Sharpness
from fe.op.numpyop.univariate.tone import AutoContrast, Equalize
from fe.op.op import name_outputs, random_op, read_inputs

_TOP_LEVEL = 30
_MOST_OPS = 5


class _Identity(ColumnOp):
    def _transform(self, batch: np.ndarray, rng: SampleRandom) -> np.ndarray:
        return batch


class _Rotate(StrengthOp):
    _limits = (-math.pi / 2, math.pi / 2)

    def _edit(self, image: np.ndarray, random: np.random.Generator) -> np.ndarray:
        angle = self._amount(random)
        return warp(image, [(math.cos(angle), -math.sin(angle), 0), (math.sin(angle), math.cos(angle), 0)])


class _Posterize(StrengthOp):
    _limits = (0, 7)
    _takes = "uint8"

    def _edit(self, image: np.ndarray, random: np.random.Generator) -> np.ndarray:
        lost = round(self._amount(random))
        return image >> lost << lost


class _Solarize(StrengthOp):
    _limits = (0, 1)
    _takes = "unit"

    def _edit(self, image: np.ndarray, random: np.random.Generator) -> np.ndarray:
        return np.where(image > 1 - self._amount(random), 1 - image, image)


_DEFAULTS: dict[str, Callable[..., NumpyOp]] = {
    "Rotate": _Rotate,
    "Identity": _Identity,
    "AutoContrast": AutoContrast,
    "Equalize": partial(Equalize, eq_mode="pil"),
    "Posterize": _Posterize,
    "Solarize": _Solarize,
    "Sharpness": partial(Sharpness, limit=0.9),
    "Contrast": partial(Contrast, limit=0.9),
    "Color": partial(Color, limit=0.9),
    "Brightness": partial(Brightness, limit=0.9),
    "ShearX": partial(ShearX, shear_coef=0.5),
    "ShearY": partial(ShearY, shear_coef=0.5),
    "TranslateX": partial(TranslateX, shift_limit=1 / 3),
    "TranslateY": partial(TranslateY, shift_limit=1 / 3),
}


def _chosen_names(choices: Sequence[str]) -> list[str]:
    for choice in choices:
        check_choice("A name in choices", choice.removeprefix("!"), ["defaults", *_DEFAULTS])
    wanted = [choice for choice in choices if not choice.startswith("!")]
    if choices and not wanted:
        wanted = ["defaults"]
    names = [name for choice in wanted for name in (_DEFAULTS if choice == "defaults" else [choice])]
    return [name for name in names if f"!{name}" not in choices and "!defaults" not in choices]


@random_op("always")
class RUA(SampleOp):
    """Random unidimensional augmentation: apply randomly chosen ops, whose number and strength both follow `level`.

    With `n` choices, each sample gets `min(n, 5) * level / 30` of them on average, drawn with replacement.

    Args:
        choices: Names, NumpyOps or both. "defaults" stands for all of Rotate, Identity, AutoContrast, Equalize,
            Posterize, Solarize, Sharpness, Contrast, Color, Brightness, ShearX, ShearY, TranslateX and TranslateY, and
            "!Rotate" leaves one of those out. An op is handed RUA's values in order. If it has a method
            `set_rua_level(magnitude_coef)`, that is called once, on a copy, with `level / 30`.
        level: From 0, which changes nothing, to 30.
    """

    def __init__(
        self,
        inputs: Keys,
        outputs: Keys,
        mode: Keys = None,
        ds_id: Keys = None,
        choices: str | NumpyOp | Iterable[str | NumpyOp] = "defaults",
        level: float = 18,
    ) -> None:
        super().__init__(inputs, outputs, mode, ds_id)
        strength = check_number("level", level, at_least=0, at_most=_TOP_LEVEL) / _TOP_LEVEL
        given = to_list(choices)
        names = _chosen_names([choice for choice in given if isinstance(choice, str)])
        self._ops = [_DEFAULTS[name](self.inputs, self.outputs) for name in names]
        self._ops += [self._adopt(choice) for choice in given if not isinstance(choice, str)]
        if not self._ops:
            raise ValueError(f"choices={choices!r} leaves RUA no op to choose.")
        for op in self._ops:
            if hasattr(op, "set_rua_level"):
                op.set_rua_level(strength)
        self._mean_count = min(len(self._ops), _MOST_OPS) * strength
        if any(getattr(op, "_draws_from_host", True) and not runs_on_batches(op) for op in self._ops):
            self._draws_from_host = True

    def _adopt(self, op: NumpyOp) -> NumpyOp:
        check_part(op, NumpyOp, "choices")
        if not len(op.inputs) == len(op.outputs) == len(self.inputs):
            raise GraphError(
                f"RUA chains its choices, so {type(op).__name__} needs as many inputs and outputs as RUA has, "
                f"{len(self.inputs)}, but has {op.inputs} and {op.outputs}."
            )
        if (op.mode and op.mode != self.mode) or (op.ds_id and op.ds_id != self.ds_id):
            raise GraphError(f"{type(op).__name__} runs whenever RUA does, so give its mode and ds_id to RUA.")
        return copy.deepcopy(op) if hasattr(op, "set_rua_level") else op

    def _run(self, values: Sequence[Any], state: Mapping[str, Any]) -> list[Any]:
        rng = SampleRandom.of(state, 1)
        rounding, *picks = rng.uniform(size=1 + _MOST_OPS)[0].tolist()
        for step, pick in enumerate(picks[: int(self._mean_count + rounding)]):
            op = self._ops[int(pick * len(self._ops))]
            given = read_inputs(op, dict(zip(op.inputs, values, strict=True)))
            named = name_outputs(op, given, op.forward(given, {**state, "_rng": rng.fork("RUA", step)}))
            values = [named[key] for key in op.outputs]
        return list(values)
