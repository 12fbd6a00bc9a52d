"""What steps keep their data in. Shared memory gets its addresses later, from `allocate`."""

from hlocc.hardware.atoms import MatrixAtom
from hlocc.index.moves import Access
from hlocc.ir.dtypes import DType
from hlocc.kernel.layouts import SWIZZLE_PERIOD, RegisterLayout, TileLayout
from hlocc.support.frozen import frozen

VECTOR_BYTES = 16  # The widest access.
MBARRIER_BYTES = 8


@frozen(eq=False)
class Ring:
    """Stages that are filled and emptied in turn. Each thread keeps its own place in it."""

    name: str
    stages: int
    has_mbarriers: bool = False  # Then one role fills it and another empties it.

    @property
    def mbarrier_bytes(self) -> int:
        """A stage has one for being full and one for being empty."""
        return 2 * self.stages * MBARRIER_BYTES if self.has_mbarriers else 0


@frozen(eq=False)
class Buffer:
    """An array in shared memory. In a ring, it exists once for each stage."""

    name: str
    dtype: DType
    size: int
    ring: Ring | None = None
    swizzle: tuple[int, int] | None = None  # As `TileLayout.swizzle`.
    team: int | None = None  # If given, each run of so many threads keeps to a part of its own.

    @property
    def bytes(self) -> int:
        return self.size * self.dtype.bytes

    @property
    def alignment(self) -> int:
        return SWIZZLE_PERIOD if self.swizzle else VECTOR_BYTES


@frozen(eq=False)
class Local:
    """An array in each thread's own registers."""

    name: str
    dtype: DType
    size: int


@frozen
class SharedTile:
    """A buffer as an operand. Two products may see one buffer with its sides exchanged."""

    buffer: Buffer
    layout: TileLayout
    rounds: bool = False  # Whether its elements are rounded to TF32 as they are loaded.
    lag: int = 0  # 1 for the ring's stage before the current one.


@frozen(eq=False)
class Fragments:
    """A left operand in registers."""

    name: str
    dtype: DType
    layout: RegisterLayout


@frozen(eq=False)
class Accumulator:
    """The registers that a matrix atom adds to."""

    name: str
    dtype: DType
    layout: RegisterLayout
    atom: MatrixAtom
    width: int  # The columns that one asynchronous instruction takes.


@frozen
class Total:
    """The registers in which a thread folds its share of a reduction."""

    fold: Access
    starts_at_initial: bool  # Else threads start from the identity, so that the initial value counts once.
