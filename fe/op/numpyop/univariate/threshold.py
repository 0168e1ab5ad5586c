"""Turn scores into decisions."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from fe._core.errors import DataError, check_choice, check_count, check_number
from fe._core.keys import Keys
from fe._core.seeds import SampleRandom
from fe.backend._math import get_math
from fe.op._calibration import are_probabilities
from fe.op.numpyop.numpyop import BatchedOp
from fe.op.numpyop.univariate._base import check_paired


class Threshold(BatchedOp):
    """Give each sample's class as int64: `positive` where its score is at least `threshold`, and else the best other.

    A single score is that of class 1. With `positive=0`, class 0 is then given where it is at most `threshold`. A
    score that is NaN gives -1.

    Args:
        threshold: The least score. With `multi_label`, one for all labels or one for each.
        positive: The class that the threshold is for.
        class_axis: The batch's class axis, which the result lacks. None if there is one score in each place. "auto" is
            axis 1 of (N, K), and refuses more axes.
        from_logits: True first takes the softmax, or the sigmoid of a single score or of each label's. False compares
            the scores as they are. So does None, but it refuses scores outside [0, 1] for a threshold within.
        multi_label: Decide on each label alone, and give 0 or 1 for each.
    """

    def __init__(
        self,
        threshold: float | Sequence[float],
        inputs: Keys,
        outputs: Keys,
        mode: Keys = None,
        ds_id: Keys = None,
        *,
        positive: int = 1,
        class_axis: int | Literal["auto"] | None = "auto",
        from_logits: bool | None = None,
        multi_label: bool = False,
    ) -> None:
        super().__init__(inputs, outputs, mode, ds_id)
        check_paired(self)
        self.multi_label = check_choice("multi_label", multi_label, (True, False))
        self.from_logits = check_choice("from_logits", from_logits, (True, False, None))
        self.positive = check_count("positive", positive, minimum=0)
        if multi_label and positive != 1:
            raise ValueError("multi_label decides on each label alone, so it takes no positive.")
        if class_axis == 0 or (not isinstance(class_axis, int | np.integer | None) and class_axis != "auto"):
            raise ValueError(f"class_axis must be an axis other than the batch axis, or None, but got {class_axis!r}.")
        self.class_axis = class_axis
        self.threshold: float | list[float] = (
            [check_number("Each threshold", value) for value in np.ravel(threshold).tolist()]
            if multi_label and np.ndim(threshold)
            else check_number("threshold", threshold)
        )

    def _apply(self, columns: Sequence[np.ndarray], rng: SampleRandom) -> list[np.ndarray]:
        return [self.of_batch(column) for column in columns]

    def of_batch(self, scores: np.ndarray) -> np.ndarray:
        """The decisions on a batch."""
        if (axis := self.axis_of(scores.ndim)) is None:
            return self.of_rows(scores[..., None]).reshape(scores.shape)
        decisions = self.of_rows(np.moveaxis(scores, axis, -1))
        return np.moveaxis(decisions, -1, axis) if self.multi_label else decisions

    def axis_of(self, rank: int) -> int | None:
        """The class axis of a batch with `rank` axes, if it has one."""
        if self.class_axis is None or rank == 1:
            return None
        if self.class_axis != "auto":
            return range(rank)[self.class_axis]
        if rank > 2 and (not self.multi_label or np.size(self.threshold) > 1):
            raise DataError(
                f"Threshold cannot tell which of the {rank} axes of its batch holds the classes. Pass class_axis, as "
                "1 for (N, K, H, W) or -1 for (N, H, W, K), or None if there is one score in each place."
            )
        return rank - 1

    def takes_probabilities(self) -> bool:
        """Whether a score outside [0, 1] is refused, as a logit that would be compared with a probability."""
        return self.from_logits is None and all(0 < value < 1 for value in np.ravel(self.threshold))

    def of_rows(self, scores: np.ndarray) -> np.ndarray:
        """The decisions on scores that have their classes in the last axis."""
        scores, width = scores.astype(np.float64), scores.shape[-1]
        if self.takes_probabilities() and not are_probabilities(known := scores[~np.isnan(scores)]):
            raise DataError(
                f"Threshold got scores from {known.min():.3g} to {known.max():.3g}, which are no probabilities. Pass "
                "from_logits=True if they are logits, or from_logits=False to compare them as they are."
            )
        if self.multi_label:
            if np.size(self.threshold) not in (1, width):
                raise DataError(f"Threshold has {np.size(self.threshold)} thresholds, but got {width} labels.")
            own = positive_scores(scores[..., None], 1, bool(self.from_logits))
            return np.where(np.isnan(scores), -1, own >= np.asarray(self.threshold)).astype(np.int64)
        if self.positive >= max(width, 2):
            raise DataError(f"Threshold has positive={self.positive}, but got scores for {max(width, 2)} classes.")
        own = positive_scores(scores, self.positive, bool(self.from_logits))
        if width == 1:
            classes = own >= self.threshold if self.positive else own > self.threshold
        else:
            other = np.delete(scores, self.positive, -1).argmax(-1)
            classes = np.where(own >= self.threshold, self.positive, other + (other >= self.positive))
        return np.where(np.isnan(scores).any(-1), -1, classes).astype(np.int64)

    def rule(self, key: str, single: bool | None = None) -> str:
        """What it does with the input `key`, in words. `single` says whether that has one score, if it is known."""
        cut = ", ".join(f"{value:.8g}" for value in np.ravel(self.threshold))
        if self.multi_label:
            score = f"the sigmoid of its {key}" if self.from_logits else f"its {key}"
            return f"Each label is given where {score} is at least {cut}"
        if single and not self.from_logits:
            return f"Class {self.positive} is given where {key} is at {'least' if self.positive else 'most'} {cut}"
        score = f"its probability from the logits {key}" if self.from_logits else f"its {key}"
        doubt = ", or where a single score is at most that" * (single is not False and not self.positive)
        return f"Class {self.positive} is given where {score} is at least {cut}{doubt}"


def positive_scores(scores: np.ndarray, positive: int, from_logits: bool) -> np.ndarray:
    """What a threshold is compared with, in float64, of scores that have their classes in the last axis."""
    scores = scores.astype(np.float64)
    if scores.shape[-1] == 1:
        with np.errstate(invalid="ignore"):
            return get_math(None).sigmoid(scores[..., 0]) if from_logits else scores[..., 0]
    return (np.exp(get_math(None).log_softmax(scores, -1)) if from_logits else scores)[..., positive]
