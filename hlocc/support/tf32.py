"""TF32 on the host."""

import numpy as np
from numpy.typing import NDArray

DROPPED_BITS = 13


def rounded_to_tf32(values: NDArray[np.float32]) -> NDArray[np.float32]:
    """To nearest, and ties to even. Infinities and NaNs are left as they are."""
    bits = values.view(np.uint32)
    just_under_half = np.uint32((1 << DROPPED_BITS - 1) - 1)
    rounded = (bits + just_under_half + (bits >> DROPPED_BITS & 1)) >> DROPPED_BITS << DROPPED_BITS
    return np.where(np.isfinite(values), rounded.view(np.float32), values)
