"""A kernel that is ready to launch."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hlocc.sim import ptx
from hlocc.sim.forms import Facts
from hlocc.sim.state import Space
from hlocc.support.frozen import frozen


@frozen
class Kernel:
    module: ptx.Module
    function: ptx.Function
    steps: NDArray[Any]
    words: NDArray[np.uint32]  # The steps point into this.
    offsets: list[int]  # Where each step is in the text.
    facts: list[Facts]
    registers: NDArray[np.uint8]  # A warp's registers at the start: literals in place, the rest poison.
    static_shared_bytes: int
    local_bytes: int
    variables: frozenset[str]  # Those of the module that it names.
    families: frozenset[str]
    narrowest_store: Mapping[Space, int]


def aligned(offset: int, alignment: int) -> int:
    return -(-offset // alignment) * alignment


def parameter_offsets(function: ptx.Function) -> list[int]:
    """Where each parameter starts, and last their total size."""
    offsets, end = [], 0
    for parameter in function.parameters:
        offsets.append(aligned(end, parameter.alignment))
        end = offsets[-1] + parameter.size
    return [*offsets, end]
