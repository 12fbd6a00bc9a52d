"""The limits that the driver holds a launch to."""

import math
from collections.abc import Iterator

from hlocc.diagnostics import LaunchError
from hlocc.runtime.device import KernelCall
from hlocc.sim.kernel import Kernel, parameter_offsets
from hlocc.target import KIB, MAX_BLOCK_THREADS, MAX_GRID, Target

MAX_BLOCK = (MAX_BLOCK_THREADS, MAX_BLOCK_THREADS, 64)
MAX_STATIC_SHARED_BYTES = 48 * KIB
MAX_PARAMETER_BYTES = 32764
MAX_LOCAL_BYTES = 512 * KIB


def check_launch(kernel: Kernel, call: KernelCall, sizes: list[int], target: Target) -> None:
    """`sizes` are those of the arguments."""
    if reason := next(_refusals(kernel, call, sizes, target), None):
        raise LaunchError(f"cannot launch kernel '{call.kernel}': {reason}")


def _refusals(kernel: Kernel, call: KernelCall, sizes: list[int], target: Target) -> Iterator[str]:
    attributes, threads = kernel.function.attributes, math.prod(call.block)
    for what, extents, limits in (("grid", call.grid, MAX_GRID), ("block", call.block, MAX_BLOCK)):
        if not all(1 <= extent <= limit for extent, limit in zip(extents, limits)):
            yield f"the {what} is {extents}, but must be from (1, 1, 1) to {limits}"
    most_threads = min(MAX_BLOCK_THREADS, math.prod(attributes.get("maxntid", (MAX_BLOCK_THREADS,))))
    if threads > most_threads:
        yield f"a block has {threads} threads, and the limit is {most_threads}"
    if "reqntid" in attributes and (required := (*attributes["reqntid"], 1, 1)[:3]) != tuple(call.block):
        yield f"the block is {call.block}, but .reqntid requires {required}"
    if math.prod(attributes.get("reqnctapercluster", ())) != 1:
        yield "the simulator does not run clusters"

    if kernel.static_shared_bytes > MAX_STATIC_SHARED_BYTES:
        yield f"it has {kernel.static_shared_bytes} bytes of static shared memory, more than {MAX_STATIC_SHARED_BYTES}"
    shared = kernel.static_shared_bytes + call.shared_bytes
    if call.shared_bytes < 0 or shared > target.shared_bytes:
        yield f"it needs {shared} bytes of shared memory, and {target.arch} can opt in to {target.shared_bytes}"
    if kernel.local_bytes > MAX_LOCAL_BYTES:
        yield f"a thread needs {kernel.local_bytes} bytes of local memory, and the limit is {MAX_LOCAL_BYTES}"

    parameters = kernel.function.parameters
    if (size := parameter_offsets(kernel.function)[-1]) > MAX_PARAMETER_BYTES:
        yield f"its parameters take {size} bytes, and the limit is {MAX_PARAMETER_BYTES}"
    if len(sizes) != len(parameters):
        yield f"it has {len(parameters)} parameters, but there are {len(sizes)} arguments"
    for index, (parameter, size) in enumerate(zip(parameters, sizes)):
        if size != parameter.size:
            yield f"parameter {index} has {parameter.size} bytes, but its argument has {size}"
