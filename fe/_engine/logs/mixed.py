"""The epoch's mean of a loss that is a weighted sum of means over different things, such as tokens and samples."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

_ROUNDING = 1e-5
"""How far apart, relative to their size, two results from float32 values may be and still count as equal."""


class PartMeans:
    """Tells how far such a loss, averaged by samples, is from that of the whole epoch as one batch.

    The op that made the loss is not known here, but its weights are: they are those that give the loss from its parts
    in every batch. Each part then brings its weight times the gap between its counted mean and its mean by samples.
    """

    def __init__(self, state: Mapping[str, Any] | None = None) -> None:
        self._sums: dict[str, np.ndarray] = {name: np.array(value) for name, value in (state or {}).items()}

    def add(self, loss: float, samples: int, tally: Mapping[str, float]) -> None:
        """Take in one batch. One whose loss has other parts than the first's is left out."""
        places = range(sum(name.startswith("value") for name in tally))
        values = np.array([tally[f"value {place}"] / tally["pieces"] for place in places])
        row = np.array([*values, 1.0, loss])
        sums = {
            "products": samples * np.outer(row, row),
            "totals": np.array([tally.get(f"total {place}", values[place] * samples) for place in places]),
            "counts": np.array([tally.get(f"count {place}", samples) for place in places], np.float64),
        }
        if not self._sums or len(self._sums["counts"]) == len(places):
            self._sums = {name: self._sums.get(name, 0) + value for name, value in sums.items()}

    def state_dict(self) -> dict[str, np.ndarray]:
        return dict(self._sums)

    @staticmethod
    def correction(parts: Sequence["PartMeans"], samples: float) -> float:
        """What to add to the mean over the `samples` of the batches of all `parts`. 0 if no weights fit."""
        if len({len(part._sums["counts"]) for part in parts}) > 1:  # Different losses, which no one batch could hold.
            return 0.0
        products, totals, counts = (
            sum(part._sums[name] for part in parts) for name in ("products", "totals", "counts")
        )
        products, size = np.asarray(products), np.size(counts)
        if products[-2, -2] != samples or not np.isfinite(products).all():
            return 0.0
        if not np.any(counts):
            return np.nan
        by_samples = products[:size, -2] / samples
        gaps = totals / np.where(counts, counts, 1) - by_samples
        if (abs(gaps) <= _ROUNDING * abs(by_samples)).all():
            return 0.0
        scale = np.sqrt(np.diag(products))
        scale[scale == 0] = 1
        alike = products / np.outer(scale, scale)
        for known in (size, size + 1):  # Without a constant term, and then with one, such as a penalty on weights.
            inverse = np.linalg.pinv(alike[:known, :known], _ROUNDING**2, hermitian=True)
            weights, wanted = inverse @ alike[:known, -1], np.append(gaps, 0)[:known] / scale[:known]
            fits = alike[-1, -1] - weights @ alike[:known, -1] < _ROUNDING**2
            unknown = wanted - inverse @ alike[:known, :known] @ wanted
            if fits and np.linalg.norm(unknown) <= 1e-3 * np.linalg.norm(wanted):
                return float(weights @ wanted * scale[-1])
        return 0.0
