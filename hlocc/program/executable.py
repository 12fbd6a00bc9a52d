"""Everything that running a compiled module takes."""

from hlocc.program.thunks import Allocation, DeviceArray, Thunk
from hlocc.support.frozen import frozen


@frozen
class Executable:
    name: str
    arch: str
    parameters: tuple[DeviceArray, ...]
    results: tuple[DeviceArray, ...]  # One that takes a donated parameter's place has that parameter's slice.
    allocations: tuple[Allocation, ...]
    thunks: tuple[Thunk, ...]
    elided: tuple[str, ...] = ()  # The constants whose values the text left out.
    replica_count: int = 1
    num_partitions: int = 1
    dependent_launch: bool = False  # Whether its kernels wait for the one before by themselves. New in format 2.
    ptx: str = ""
