"""Any albumentations transform as an op."""

import copy
import dataclasses
import random
from collections.abc import Sequence
from typing import Any

import numpy as np

from fe._core.errors import DataError
from fe._core.keys import Keys
from fe._core.seeds import SampleRandom
from fe._plan.spec import OpSpec
from fe.op.numpyop._albumentations import Portable, load_albumentations
from fe.op.numpyop.multivariate._annotations import read_rows, write_rows
from fe.op.numpyop.multivariate._base import GeometricOp, shared

_TARGETS = {"bbox": "bboxes"}


class Albumentation(GeometricOp):
    """Run an albumentations transform or `Compose`, seeded for each sample. It needs the `albumentations` extra.

    Args:
        transform: The transform, which is copied. Its own `p` still applies. The `bbox_params` and `keypoint_params`
            of a `Compose` are used where the op is given none.
    """

    _per_sample = True

    def __init__(
        self,
        transform: Any,
        mode: Keys = None,
        ds_id: Keys = None,
        image_in: str | None = None,
        mask_in: str | None = None,
        masks_in: Keys = None,
        bbox_in: str | None = None,
        keypoints_in: str | None = None,
        image_out: str | None = None,
        mask_out: str | None = None,
        masks_out: Keys = None,
        bbox_out: str | None = None,
        keypoints_out: str | None = None,
        bbox_params: Any = None,
        keypoint_params: Any = None,
    ) -> None:
        library = load_albumentations("Albumentation")
        if not isinstance(transform, library.BasicTransform | library.BaseCompose):
            raise TypeError(
                f"transform must be an albumentations transform, such as A.Blur(p=1), or an A.Compose of several, "
                f"but got {transform!r}."
            )
        if not image_in:
            raise ValueError("Albumentation needs the key of an image, as in Albumentation(..., image_in='x').")
        own = {name: processor.params for name, processor in getattr(transform, "processors", {}).items()}
        if bbox_in and bbox_params is None:
            bbox_params = own.get("bboxes")
        if keypoints_in and keypoint_params is None:
            keypoint_params = own.get("keypoints")
        super().__init__(**shared(locals()))
        compose = library.Compose(
            [copy.deepcopy(transform)],
            bbox_params=dataclasses.asdict(self._boxes) if bbox_in else None,
            keypoint_params=dataclasses.asdict(self._keypoints) if keypoints_in else None,
            additional_targets={role: "mask" for role in self._keys if role.startswith("masks[")},
        )
        self._compose = Portable(compose)
        self._coordinates = {"bbox": 4, "keypoints": len(self._keypoints.format) if keypoints_in else 2}

    def _apply(self, columns: Sequence[np.ndarray], rng: SampleRandom) -> list[np.ndarray]:
        given, _ = self._read(columns)
        sample = {role: column[0] for role, column in given.items()}
        targets = {_TARGETS.get(role, role): self._hand_over(role, value) for role, value in sample.items()}
        if not len(targets.get("masks", [None])):
            del targets["masks"]
        # One stream for all the steps: `set_random_seed` would give each the same draws, and so tie their odds.
        seed = rng.bits().item()
        self._compose.transform.set_random_state(np.random.default_rng(seed), random.Random(seed))
        result = self._compose.transform(**targets)
        if not isinstance(result["image"], np.ndarray):
            raise DataError("The transform must return arrays. Leave out ToTensorV2, and put ChannelTranspose after.")
        result.setdefault("masks", np.empty((0, *result["image"].shape[:2])))
        return [self._take_back(role, value, result[_TARGETS.get(role, role)])[None] for role, value in sample.items()]

    def _hand_over(self, role: str, value: np.ndarray) -> np.ndarray:
        """A copy that albumentations can take. Rows carry their index in place of their labels."""
        if role in self._coordinates:
            coordinates = read_rows(value, self._coordinates[role], self._keys[role])
            return np.column_stack([coordinates, np.arange(len(coordinates))]).astype(np.float32)
        if role == "image" or value.dtype in (np.uint8, np.uint16, np.int16, np.float32, np.float64):
            return value.copy()
        if value.dtype.kind in "iu" and value.size and max(-int(value.min()), int(value.max())) > 2**53:
            raise DataError(f"{self._keys[role]!r} has labels beyond 2**53, which albumentations cannot keep.")
        return value.astype(np.uint8 if value.dtype == bool else np.float64)

    def _take_back(self, role: str, before: np.ndarray, after: Any) -> np.ndarray:
        """The result in the form that the input had."""
        after = np.asarray(after)
        if role in self._coordinates:
            after = after.reshape(-1, self._coordinates[role] + 1)
            return write_rows(before, after[:, :-1], after[:, -1].astype(int))
        if after.ndim < before.ndim:
            after = after[..., None]
        return np.ascontiguousarray(after, None if role == "image" else before.dtype)

    def __fe_spec__(self) -> OpSpec:
        always = _has_odds(self._compose.transform)
        return OpSpec(calls_user_code=True, draws="always" if always else "from_ranges")


def _has_odds(transform: Any) -> bool:
    """Whether an albumentations transform is sometimes skipped. Trials alone would miss a rare one."""
    return 0 < getattr(transform, "p", 1) < 1 or any(map(_has_odds, getattr(transform, "transforms", ())))
