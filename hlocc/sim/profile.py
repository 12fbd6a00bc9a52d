"""What the simulator counts in one launch."""

from dataclasses import fields

from hlocc.support.frozen import frozen


@frozen
class KernelProfile:
    """A sector is 32 bytes, counted once for each warp instruction that touches it."""

    kernel: str
    label: str
    global_bytes_read: int
    global_bytes_written: int
    global_sectors_read: int
    global_sectors_written: int
    missed_sectors: int  # Those of both that one direct-mapped cache of 256 KiB would not hold.
    shared_accesses: int  # Warp instructions.
    bank_conflicts: int  # The passes that they take beyond the fewest possible.
    instructions: int  # Warp instructions.
    tensor_flops: int


COUNTERS = tuple(field.name for field in fields(KernelProfile) if field.type is int)
