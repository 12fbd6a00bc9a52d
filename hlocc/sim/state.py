"""The state of a running kernel, shared by the native code and Python."""

from enum import Enum, IntEnum, IntFlag, auto
from typing import NamedTuple

from hlocc.sim.native.control import leave, when
from hlocc.sim.native.records import ArrayField, Field, Link, Record
from hlocc.sim.native.values import BOOL, U32, U64, Number, Value, constants
from hlocc.target import WARP_SIZE

ALL_LANES = (1 << WARP_SIZE) - 1
LANE_IDS = constants(U32, range(WARP_SIZE))
POISON = 0xFF  # Repeated, it is NaN in every float type.
BARRIERS = 16
REQUEST_VALUES = 8
CACHED_SECTORS = 8192  # 256 KiB, as the L1 of an H100's multiprocessor.

# A vector clock has an entry for each warp, then for the copies that complete on each mbarrier, then for the kernel
# before this one. Its last entries say up to when each warp's writes have passed a proxy fence.
MAX_WARPS = 32
MBARRIER_CLOCKS = 95
EARLIER_KERNEL_CLOCK = MAX_WARPS + MBARRIER_CLOCKS
PROXY_CLOCKS = EARLIER_KERNEL_CLOCK + 1
CLOCK_ENTRIES = PROXY_CLOCKS + MAX_WARPS

# A register holds all lanes of a warp: 32 words, 32 double words, or for a predicate one bit each.
SLOT_BYTES = 4 * WARP_SIZE
SPECIAL_REGISTERS = (
    *(f"%{name}.{axis}" for name in ("ctaid", "nctaid", "tid", "ntid") for axis in "xyz"),
    *("%laneid", "%warpid", "%dynamic_smem_size"),
    *(f"%lanemask_{relation}" for relation in ("eq", "lt", "le", "gt", "ge")),
)
CARRY_SLOT = SLOT_BYTES * len(SPECIAL_REGISTERS)
SINK_SLOT = CARRY_SLOT + SLOT_BYTES
FIRST_FREE_SLOT = SINK_SLOT + 2 * SLOT_BYTES


class Space(IntFlag):
    GLOBAL = auto()
    SHARED = auto()
    LOCAL = auto()
    PARAM = auto()
    CONST = auto()
    GENERIC = GLOBAL | SHARED | LOCAL | PARAM | CONST


# Everything has a generic address. Addresses in these spaces count from a base of their own.
WINDOWS = {Space.PARAM: 1 << 40, Space.SHARED: 2 << 40, Space.LOCAL: 3 << 40}
VARIABLES_START = 4 << 40
HEAP_START = 0x7F << 40
SHARED_START = 1024  # As on hardware, which keeps the first KiB.


def window_base(space: Space) -> int:
    """What turns an address in `space` into a generic one."""
    return WINDOWS.get(Space.PARAM if space == Space.PARAM | Space.LOCAL else space, 0)


class Status(IntEnum):
    """What a native function returns."""

    NEXT = 0
    # From an instruction to the scheduler:
    JUMP = auto()
    EXIT = auto()
    PARK = auto()  # Try again once something has changed.
    # From the scheduler to Python:
    REQUEST = auto()  # The instruction is one that Python carries out.
    PAUSED = auto()
    BLOCK_ENDED = auto()
    FINISHED = auto()
    DEADLOCK = auto()
    # Faults:
    OUT_OF_BOUNDS = auto()
    MISALIGNED = auto()
    UNWRITTEN = auto()
    RACE = auto()
    STALE = auto()
    TOO_EARLY = auto()
    IN_FLIGHT = auto()
    NO_PROXY_FENCE = auto()
    ACCUMULATOR_IN_FLIGHT = auto()
    NO_WGMMA_FENCE = auto()
    BAD_BARRIER = auto()
    BAD_MEMBER_MASK = auto()
    BAD_COPY_SIZE = auto()
    BAD_DESCRIPTOR = auto()
    TRAP = auto()


class Touch(Enum):
    """The ways to access memory. Two strong accesses never race with each other."""

    READ = auto()
    WRITE = auto()
    CACHED_READ = auto()  # ld.global.nc, which need not see what this launch has written.
    STRONG_READ = auto()
    STRONG_WRITE = auto()
    ATOMIC = auto()
    COPY = auto()  # The start of an asynchronous write.
    PROXY_READ = auto()  # The start of a read by wgmma or a bulk copy.

    @property
    def reads(self) -> bool:
        return self is Touch.ATOMIC or not self.writes

    @property
    def writes(self) -> bool:
        return self in (Touch.WRITE, Touch.STRONG_WRITE, Touch.ATOMIC, Touch.COPY)

    @property
    def strong(self) -> bool:
        return self in (Touch.STRONG_READ, Touch.STRONG_WRITE, Touch.ATOMIC)


class Options(NamedTuple):
    sanitize: bool
    profile: bool


class Step(Record):
    """One instruction of a kernel."""

    handler = Field(U64)
    operands = Field(U64)  # The address of their words: register offsets, address offsets and branch targets.
    guard = Field(U32)  # The offset of a predicate register.
    negation = Field(U32)
    pc = Field(U32)
    region = Field(U32)  # The one that it accessed last: where to look first.
    registers = Field(U32)  # How many of the words are register offsets, if they count as touching an accumulator.
    is_move = Field(U32)


class Cell(Record):
    """The latest accesses to a few bytes, as the sanitizer's stamps."""

    writer = Field(U64)
    reader = Field(U64)
    other_reader = Field(U64)


class Region(Record):
    """A range of generic addresses that the kernel may use."""

    start = Field(U64)
    size = Field(U64)
    host = Field(U64)
    thread_stride = Field(U64)  # Each thread has local memory of its own.
    written = Field(U64)  # The address of a flag for each byte, or 0.
    cells = Link(Cell)  # At address 0 if there can be no race.
    grain = Field(U32)  # A cell stands for 2**grain bytes.
    space = Field(U32)
    writable = Field(U32)
    read_hazard = Field(U32)  # An `overlap.Hazard`, as is the next.
    write_hazard = Field(U32)


class Barrier(Record):
    arrived = Field(U32)  # A mask of warps, as is the next.
    waiting = Field(U32)
    expected = Field(U32)  # A number of warps, or 0 for all that still run.
    ayes = Field(U32)  # Predicates, for bar.red.
    noes = Field(U32)
    clock = ArrayField(U32, CLOCK_ENTRIES)


class Block(Record):
    """One host thread's block. It is reused for each block of the grid that this host thread claims."""

    code = Link(Step)
    regions = Link(Region)
    barriers = Link(Barrier)
    warps = Field(U64)
    next_index = Field(U64)  # The address of the counter that hands out blocks.
    index = Field(U64)
    grid = ArrayField(U64, 3)
    region_count = Field(U32)
    threads = Field(U32)
    has_requests = Field(U32)

    running = Field(U32)  # A mask of warps, as is the next.
    asleep = Field(U32)
    turn = Field(U32)
    backwards = Field(U32)  # Whether warps take their turns from the last to the first.

    # The memory access under way, lane by lane.
    addresses = ArrayField(U64, WARP_SIZE)
    hosts = ArrayField(U64, WARP_SIZE)
    lane_regions = ArrayField(U64, WARP_SIZE)

    # Where execution stopped, and for a fault or a request, the details.
    pc = Field(U32)
    mask = Field(U32)
    fault_thread = Field(U32)
    fault_width = Field(U32)
    fault_touch = Field(U32)
    fault_address = Field(U64)
    fault_stamp = Field(U64)
    request = ArrayField(U64, REQUEST_VALUES * WARP_SIZE)

    # The sanitizer's time advances with every memory instruction of the launch.
    now = Field(U32)
    started = Field(U32)
    published = Field(U32)  # When a block last ran a fence that other blocks can see.
    acquired = Field(U32)  # What this block knows of that.
    start_times = Field(U64)  # The address of `started` for the first blocks.
    fence_clock = ArrayField(U32, CLOCK_ENTRIES)

    waited = Field(U32)  # Whether any warp of the launch has waited for the kernel before.
    released_early = Field(U32)  # Whether any let the next kernel start, and had not.

    instructions = Field(U64)
    tensor_flops = Field(U64)
    global_bytes_read = Field(U64)
    global_bytes_written = Field(U64)
    global_sectors_read = Field(U64)
    global_sectors_written = Field(U64)
    missed_sectors = Field(U64)
    shared_accesses = Field(U64)
    bank_conflicts = Field(U64)
    cached_sectors = ArrayField(U32, CACHED_SECTORS)

    @property
    def sanitizing(self) -> Value:
        return self.start_times != 0


class Copy(Record):
    """A cp.async of one thread that has not landed."""

    source = Field(U64)  # A host address.
    destination = Field(U64)  # A generic address.
    size = Field(U32)
    source_size = Field(U32)
    group = Field(U32)
    pc = Field(U32)


class MatrixRead(Record):
    """Rows of shared memory that a wgmma in flight may still read."""

    rows = ArrayField(U64, WARP_SIZE)
    mask = Field(U32)
    group = Field(U32)
    issued = Field(U32)
    pc = Field(U32)


class RegisterUse(Record):
    group = Field(U32)  # The last wgmma group that uses it, counting from 1.
    fences = Field(U32)  # How many wgmma.fence had run when another instruction last used it.


QUEUE_LENGTH = 256  # Of copies for each thread and matrix reads for each warp. The oldest completes to make room.


class Warp(Record):
    block = Link(Block)
    registers = Field(U64)
    index = Field(U32)

    pcs = ArrayField(U32, WARP_SIZE)
    alive = Field(U32)  # A mask of lanes, as are the next three.
    active = Field(U32)
    parked = Field(U32)
    favoured = Field(U32)
    last_favoured = Field(U32)

    at_barrier = Field(U32)
    ayes = Field(U32)
    noes = Field(U32)
    clock = ArrayField(U32, CLOCK_ENTRIES)

    copies = Link(Copy)
    copies_issued = ArrayField(U32, WARP_SIZE)
    copies_landed = ArrayField(U32, WARP_SIZE)
    copy_groups = ArrayField(U32, WARP_SIZE)

    register_uses = Link(RegisterUse)
    matrix_reads = Link(MatrixRead)
    reads_issued = Field(U32)
    reads_ended = Field(U32)
    wgmma_fences = Field(U32)
    wgmma_groups = Field(U32)
    wgmma_groups_ended = Field(U32)

    def thread(self, lane: Value) -> Value:
        return self.index * WARP_SIZE + lane


HANDLER = (Warp, Step, U32)  # The parameters of an instruction's code. The last is the mask of lanes that run it.
TIMED_BLOCKS = 1 << 20


def shared_region(block: Block) -> Region:
    return block.regions[0]


def lanes_of(mask: Value) -> Value:
    return mask.view(BOOL)


def mask_of(lanes: Value) -> Value:
    return lanes.view(U32)


def bit(position: Value) -> Value:
    return U32(1) << position


def fault_if(condition: Value, status: Status, block: Block, **details: Number) -> None:
    """Stop the launch. `details` are for the block's `fault_` fields."""
    with when(condition):
        for name, value in details.items():
            setattr(block, f"fault_{name}", value)
        leave(status)
