"""How many of a kernel's blocks a multiprocessor holds at once, by the rules of CUDA's occupancy calculator."""

from hlocc.support.frozen import frozen
from hlocc.target import KIB, REGISTERS, WARP_SIZE, Target

QUADRANTS = 4  # Of a multiprocessor. A warp's registers all lie in one.
REGISTER_GRAIN = 8  # For each thread.
SHARED_GRAIN = 128
RESERVED_SHARED_BYTES = KIB  # For each block.

# The most warps and blocks on a multiprocessor, by compute capability.
RESIDENT = {80: (64, 32), 86: (48, 16), 89: (48, 24), 90: (64, 32), 100: (64, 32), 120: (48, 24)}


@frozen
class Occupancy:
    blocks: int
    share: float  # Of the most warps that a multiprocessor can hold.
    limit: str  # What allows no more blocks.


def occupancy(grid: int, threads: int, registers: int, shared_bytes: int, target: Target) -> Occupancy:
    """Of the fullest multiprocessor."""
    most_warps, most_blocks = RESIDENT[target.capability]
    warps = _rounded_up(threads, WARP_SIZE) // WARP_SIZE
    warp_registers = _rounded_up(registers, REGISTER_GRAIN) * WARP_SIZE
    block_bytes = _rounded_up(shared_bytes + RESERVED_SHARED_BYTES, SHARED_GRAIN)
    allowed = {
        "threads": most_warps // warps,
        "blocks": most_blocks,
        "shared memory": (target.shared_bytes + RESERVED_SHARED_BYTES) // block_bytes,
        "registers": REGISTERS // QUADRANTS // warp_registers * QUADRANTS // warps,
        "grid": _rounded_up(grid, target.multiprocessors) // target.multiprocessors,
    }
    limit = min(allowed, key=allowed.__getitem__)
    return Occupancy(allowed[limit], allowed[limit] * warps / most_warps, limit)


def _rounded_up(count: int, grain: int) -> int:
    return -(-count // grain) * grain
