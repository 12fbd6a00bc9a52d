"""A kernel as data: the steps that each block takes, at symbolic indices.

Steps say only what crosses threads or reaches memory. Everything else is computed on demand by the thread that needs
it, so any schedule gives right answers, and a poor one is merely slow.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property

from hlocc.index.expr import Expr
from hlocc.index.folds import Axis
from hlocc.index.moves import Access
from hlocc.ir.graph import Instruction
from hlocc.support.frozen import frozen

Reads = dict[Access, list[Access]]  # Each element that a thread computes or loads, and those it needs for that.


class Refusal(Exception):
    """Why some instructions cannot be one kernel, in words that a user can act on."""


class Step:
    """Each kind of step has an emitter in `hlocc.codegen`."""

    __slots__ = ()

    @property
    def inner(self) -> tuple["Step", ...]:
        """The steps that it takes on its way."""
        return ()


@frozen
class Write(Step):
    """Store an element where its guards hold. Of consecutive writes, all values are computed before any is stored."""

    output: int
    value: Access
    offset: Expr


@frozen
class Sweep(Step):
    """Go along an axis, taking some steps and folding some reductions, whose results are known from then on."""

    axis: Axis
    steps: tuple[Step, ...]
    folds: tuple[Access, ...] = ()
    scratch: int = 0  # Where in shared memory the warps meet.

    @property
    def inner(self) -> tuple[Step, ...]:
        return self.steps


@frozen
class Stash(Step):
    """Put an element in shared memory, `slot` elements past the byte address `base`."""

    value: Access
    base: int
    slot: Expr


@frozen
class Fetch(Step):
    """Take an element from shared memory, so that it is known from then on."""

    value: Access
    base: int
    slot: Expr


@frozen
class Barrier(Step):
    """Wait for all threads of the block."""


@frozen(eq=False)
class Part:
    """Blocks that compute some of a kernel's outputs. A kernel's parts run side by side."""

    kind: str  # For people: "loop", "row reduction", ...
    blocks: int
    threads: int
    steps: tuple[Step, ...]
    reads: Reads
    shared_bytes: int = 0
    tensor_us: float = 0  # How long one block keeps a multiprocessor's tensor cores busy.
    pipelined: bool = False  # Whether its loops load ahead.
    instructions: int = 0  # What each thread executes that `reads` does not show.
    resident: int | None = None  # If given, at most so many blocks are launched, and its steps loop over the rest.
    finishers: int = 0  # If any, these threads alone do what `reads` shows, while others feed the tensor cores.

    @property
    def grid(self) -> int:
        return min(self.blocks, self.resident or self.blocks)


@frozen(slots=False)
class Schedule:
    parts: tuple[Part, ...]
    in_place: dict[int, Instruction]  # The outputs that must have an input's buffer, since only a part is written.

    @property
    def blocks(self) -> int:
        return sum(part.grid for part in self.parts)

    @property
    def threads(self) -> int:
        return self.parts[0].threads

    @property
    def shared_bytes(self) -> int:
        return max(part.shared_bytes for part in self.parts)

    @cached_property
    def readers(self) -> dict[Instruction, list[tuple[Part, Access]]]:
        readers = defaultdict(list)
        for part in self.parts:
            for access in part.reads:
                readers[access.node].append((part, access))
        return readers

    @cached_property
    def writers(self) -> dict[int, list[tuple[Part, Write]]]:
        """By output."""
        writers = defaultdict(list)
        for part in self.parts:
            for write in writes_of(part):
                writers[write.output].append((part, write))
        return writers


def flattened(steps: Iterable[Step]) -> Iterator[Step]:
    """The steps in the order in which they finish."""
    for step in steps:
        yield from flattened(step.inner)
        yield step


def writes_of(part: Part) -> list[Write]:
    return [step for step in flattened(part.steps) if isinstance(step, Write)]
