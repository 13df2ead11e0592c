"""Fast copies of NumPy arrays."""

import numpy as np

_STRIP = 16


def contiguous(array: np.ndarray) -> np.ndarray:
    """The array in row-major order, copied only if it is not."""
    if array.ndim != 2 or array.flags.c_contiguous:
        return np.ascontiguousarray(array)
    # Transposing a strip at a time stays within the processor's cache.
    result = np.empty(array.shape, array.dtype)
    for start in range(0, array.shape[1], _STRIP):
        result[:, start : start + _STRIP] = array[:, start : start + _STRIP]
    return result
