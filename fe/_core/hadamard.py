"""Error-correcting codes for class labels."""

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
