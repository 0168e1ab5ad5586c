"""The hash of an array, as reports, the identity of a run and exports take it."""

import hashlib

import numpy as np


def hash_array(array: np.ndarray) -> bytes:
    """The SHA-256 of the dtype, the shape and the values in C order. Stored reports depend on it."""
    hashed = hashlib.sha256(f"{array.dtype.str}{array.shape}".encode())
    hashed.update(repr(array.tolist()).encode() if array.dtype.hasobject else array.ravel().view(np.uint8).data)
    return hashed.digest()
