"""Error-correcting codes for class labels."""

import math

import numpy as np

from fe._core.errors import check_count


def hadamard_codes(n_classes: int, code_length: int | None = None) -> np.ndarray:
    """One float32 row of +1 and -1 per class. Any two rows differ in at least half of their places.

    Args:
        n_classes: The number of classes, at least 2.
        code_length: A power of 2 that is at least `n_classes`. None takes the smallest.
    """
    n_classes = check_count("n_classes", n_classes, minimum=2)
    shortest = 1 << (n_classes - 1).bit_length()
    length = shortest if code_length is None else check_count("code_length", code_length)
    if length < n_classes or length & (length - 1):
        raise ValueError(
            f"code_length must be a power of 2 that is at least n_classes ({n_classes}), such as {shortest} or "
            f"{2 * shortest}, but got {length}."
        )
    # Sylvester's construction: an entry is negative where its row and column share an odd number of bits.
    rows = np.arange(n_classes)[:, None]
    codes = np.where(np.bitwise_count(rows & np.arange(length)) % 2, np.float32(-1), np.float32(1))
    # These columns are the same for every class, so a model would learn nothing from them.
    codes[::2, ::shortest] = -1
    return codes


def distance_offset(codes: np.ndarray, max_prob: float, power: float) -> float:
    """The offset at which weights of `(distance + offset) ** -power` give a perfect code a share of `max_prob`."""
    from scipy.optimize import brentq

    if not 1 / len(codes) < max_prob < 1:
        raise ValueError(f"max_prob must lie above 1 / n_classes ({1 / len(codes):.3g}) and below 1, not {max_prob}.")
    if not 0 < power < math.inf:
        raise ValueError(f"power must be above 0, but got {power}.")
    log_distances = np.log((codes.shape[1] - codes @ codes.T)[~np.eye(len(codes), dtype=bool)], dtype=np.float64)

    def excess(log_offset: float) -> float:
        rivals = np.exp(-power * np.logaddexp(0, log_distances - log_offset)).reshape(len(codes), -1).sum(1)
        return 1 / (1 + rivals.min()) - max_prob

    if excess(-80) < 0:  # A smaller offset would be 0 in float32.
        raise ValueError(f"power={power} is too low to reach max_prob={max_prob}. Raise power, or lower max_prob.")
    return math.exp(brentq(excess, -80, 80))
