"""NumPy's files cannot name the types of ml_dtypes, so arrays of those come back as void: bytes of no type."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def numpy_lacks(dtype: np.dtype[Any]) -> bool:
    return dtype.type.__module__ == "ml_dtypes"


def is_void(array: NDArray[Any]) -> bool:
    return array.dtype.type is np.void and array.dtype.names is None


def restored(array: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    """A void array as the type that it is meant to have, if NumPy would have saved that type so. Else the array."""
    return array.view(dtype) if is_void(array) and array.itemsize == dtype.itemsize and numpy_lacks(dtype) else array
