"""The steps of a kernel. docs/internals/kernel-language.md goes through an example.

Steps say only what crosses threads or reaches memory. Any other element is computed on demand, by the thread that needs
it, and is then known until the enclosing loop trip or branch ends.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Literal, TypeVar

from hlocc.hardware.atoms import STORE, CopyAtom
from hlocc.index.expr import ZERO, Digit, Expr, Index, Level, Within
from hlocc.index.folds import Axis, fold_needs, initial_values
from hlocc.index.moves import Access
from hlocc.ir.graph import Instruction
from hlocc.kernel.layouts import ArrayLayout, RegisterLayout
from hlocc.kernel.storage import Accumulator, Buffer, Fragments, Local, Ring, SharedTile, Total
from hlocc.support.frozen import frozen

S = TypeVar("S", bound="Step")
Steps = tuple["Step", ...]


class Step:
    """Each kind has a case in `hlocc.codegen.steps`."""

    __slots__ = ()

    @property
    def inner(self) -> Steps:
        return ()

    @property
    def needs(self) -> Sequence[Access]:
        """The elements that it asks its thread for."""
        return ()

    @property
    def gives(self) -> Sequence[Access]:
        """The elements that are known after it, with no need to compute them."""
        return ()

    @property
    def loads(self) -> Sequence[Buffer]:
        return ()

    @property
    def stores(self) -> Sequence[Buffer]:
        return ()


# Control.


@frozen
class Loop(Step):
    digit: Digit
    steps: Steps
    first: Expr = ZERO
    end: Expr | None = None  # If it is not the digit's size.

    @property
    def inner(self) -> Steps:
        return self.steps

    @property
    def stop(self) -> Expr:
        return ZERO + self.digit.size if self.end is None else self.end


@frozen
class Persist(Step):
    """Only `grid` blocks are launched. Each takes the steps for every so-manyth of the schedule's blocks."""

    grid: int
    steps: Steps

    @property
    def inner(self) -> Steps:
        return self.steps


@frozen
class Let(Step):
    """Give a loop digit the least or the greatest of some values, clamped to its range."""

    digit: Digit
    pick: Literal["min", "max"]
    values: tuple[Expr, ...]


@frozen
class When(Step):
    """Take the steps if no margin is negative, and else the others. Both leave the results, zero where guards fail.

    If it has other steps or results, it is a fast path: the other branch would be right whatever the margins are.
    """

    margins: tuple[Expr, ...]
    steps: Steps
    otherwise: Steps = ()
    results: tuple[Access, ...] = ()

    @property
    def inner(self) -> Steps:
        return self.steps + self.otherwise

    @property
    def needs(self) -> Sequence[Access]:
        return [result.element for result in self.results]


@frozen
class While(Step):
    """Take the test and, for as long as the condition then holds, the steps and the test again.

    If they have a barrier, all threads of the block must agree on the condition. So too for an `If`.
    """

    test: Steps
    condition: Access
    steps: Steps

    @property
    def inner(self) -> Steps:
        return self.test + self.steps


@frozen
class If(Step):
    condition: Access
    steps: Steps
    otherwise: Steps

    @property
    def inner(self) -> Steps:
        return self.steps + self.otherwise


@frozen
class Role(Step):
    """What some warpgroups do. The roles of a kernel come last in it, and take its threads in their order."""

    name: str
    threads: int
    steps: Steps
    registers: int | None = None  # For each thread, if the roles trade them.
    elects: bool = False  # Whether one thread does it all.

    @property
    def inner(self) -> Steps:
        return self.steps


# Values.


@frozen
class Compute(Step):
    """Compute or load these now, and not where they are first needed."""

    values: tuple[Access, ...]
    buffers: tuple[Buffer, ...] = ()  # That keep arrays which they come from.

    @property
    def needs(self) -> Sequence[Access]:
        return self.values

    @property
    def loads(self) -> Sequence[Buffer]:
        return self.buffers


@frozen
class Keep(Step):
    """From here on, any element of the node is read from this storage."""

    node: Instruction
    storage: Buffer | Local
    layout: ArrayLayout


@frozen
class Assign(Step):
    """The slot varies only with register digits."""

    value: Access
    local: Local
    slot: Expr

    @property
    def needs(self) -> Sequence[Access]:
        return [self.value]


@frozen
class Assume(Step):
    """What the margins of the enclosing `When` prove."""

    guards: tuple[Within, ...]
    outcomes: tuple[tuple[Access, bool], ...]  # Of comparisons.

    @property
    def gives(self) -> Sequence[Access]:
        return [comparison for comparison, _ in self.outcomes]


@frozen
class Write(Step):
    """Store an element where its guards hold. Of consecutive writes, all values are computed before any is stored."""

    output: int
    value: Access
    offset: Expr

    @property
    def needs(self) -> Sequence[Access]:
        return [self.value.element, *(Access(lookup.node, lookup.at) for lookup in self.offset.lookups)]


# Shared memory.


@frozen
class View:
    """A strided part of an array, which a tensor map describes. It counts in elements, innermost dimension first."""

    node: Instruction
    start: int
    dims: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]
    output: int | None = None  # The number of the output that the node is. Else it is an input.


@frozen
class Box:
    """A copy for each panel of a tile: `corner` and `slot` vary with a register digit. Outside the view lie zeros."""

    view: View
    corner: Index
    slot: Expr


@frozen
class Stage(Step):
    """Put an element in shared memory, or zero where the element's own guards fail."""

    value: Access
    buffer: Buffer
    slot: Expr
    guards: tuple[Within, ...] = ()  # Whether the thread has anything to put.
    copy: CopyAtom = STORE
    vector: int = 1  # Elements that move together.
    sources: tuple[Access, ...] = ()  # For cp.async, the inputs' elements of which at most one is there.
    boxes: tuple[Box, ...] = ()  # For TMA, which needs no slot.
    layout: RegisterLayout | None = None  # For stmatrix, whose slot is that of a lane's matrix row,
    transposed: bool = False  # and whether that runs down the accumulator.
    inputs: tuple[Access, ...] = ()  # For a computed element, what can be loaded well before.
    rounds: bool = False  # To TF32.
    lag: int = 0  # 1 for the ring's stage before the current one.

    @property
    def needs(self) -> Sequence[Access]:
        return [self.value.element]

    @property
    def stores(self) -> Sequence[Buffer]:
        return [self.buffer]


@frozen
class WriteBoxes(Write):
    """One thread of each warpgroup has TMA write its part of a buffer, as far as that lies inside the view.

    The value and the offset run over the box, and say only what goes where: no thread computes them.
    """

    buffer: Buffer
    box: Box

    @property
    def needs(self) -> Sequence[Access]:
        return ()

    @property
    def loads(self) -> Sequence[Buffer]:
        return [self.buffer]


@frozen
class Round(Step):
    """Round to TF32, in place, what this thread's cp.async has brought."""

    stage: Stage

    @property
    def stores(self) -> Sequence[Buffer]:
        return [self.stage.buffer]


@frozen
class Fetch(Step):
    value: Access
    buffer: Buffer
    slot: Expr

    @property
    def gives(self) -> Sequence[Access]:
        return [self.value]

    @property
    def loads(self) -> Sequence[Buffer]:
        return [self.buffer]


@frozen
class Advance(Step):
    """Go on to the ring's next stage."""

    ring: Ring


# Products and reductions.


@frozen
class Clear(Step):
    registers: Accumulator | Total

    @property
    def needs(self) -> Sequence[Access]:
        if isinstance(self.registers, Accumulator):
            return ()
        return [Access(initial, ()) for initial in initial_values(self.registers.fold.node)]


@frozen
class Pack(Step):
    """Make a left operand of an element that lies as an accumulator does. It is zero where the guards fail."""

    value: Access
    fragments: Fragments
    piece: int = 0  # It takes what is left of an f32 once so many bf16 pieces have been cut off,
    is_cut: bool = False  # and cuts off one more if a further piece will take the rest.
    is_rounded: bool = False  # Whether it is TF32 already.

    @property
    def needs(self) -> Sequence[Access]:
        return [self.value.element]


@frozen
class Mma(Step):
    accumulator: Accumulator
    left: SharedTile | Fragments
    right: SharedTile
    depth: int  # How much of the tiles' k it takes.
    adds: bool = True  # Else it replaces what the accumulator held.

    @property
    def tiles(self) -> list[SharedTile]:
        return [tile for tile in (self.left, self.right) if isinstance(tile, SharedTile)]

    @property
    def loads(self) -> Sequence[Buffer]:
        return [tile.buffer for tile in self.tiles]


@frozen
class PingPong(Step):
    """Marks a loop whose two warpgroups are to take turns at its products. `ping_pong.py` replaces it."""

    ring: Ring


@frozen
class Accumulate(Step):
    """Fold in the positions of an axis that this thread holds in this trip."""

    total: Total
    axis: Axis
    buffers: tuple[Buffer, ...] = ()  # As for `Compute`.

    @property
    def loads(self) -> Sequence[Buffer]:
        return self.buffers

    @property
    def needs(self) -> Sequence[Access]:
        return [need.element for need in fold_needs(self.total.fold, self.axis)]


@frozen
class Share(Step):
    """Put each thread's total in shared memory, a buffer for each of its arrays."""

    total: Total
    buffers: tuple[Buffer, ...]

    @property
    def stores(self) -> Sequence[Buffer]:
        return self.buffers


@frozen
class Reduce(Step):
    """Fold over a thread digit: over the lanes of a warp by shuffles or, given a `Share`'s buffers, over the warps."""

    total: Total
    digit: Digit
    buffers: tuple[Buffer, ...] = ()

    @property
    def loads(self) -> Sequence[Buffer]:
        return self.buffers


@frozen
class Take(Step):
    """The registers now hold this element."""

    registers: Accumulator | Total
    value: Access

    @property
    def gives(self) -> Sequence[Access]:
        return [self.value]


@frozen
class PeekMaximum(Step):
    """Work out what a running maximum of `scale * scores` will be, and set `flag` if it is moderate in all the warp."""

    maximum: Total
    scores: Access
    scale: float
    axis: Axis
    flag: Digit

    @property
    def needs(self) -> Sequence[Access]:
        return [self.scores]


@frozen
class Renew(Step):
    """Take a running maximum (flash attention's m) as it stands, and note for `Rescale` how far it has risen.

    After a peek that found it moderate, it is the peek's, and one FMA gives the argument of `exp`.
    """

    maximum: Total
    peek: PeekMaximum | None = None
    exp: Access | None = None

    @property
    def gives(self) -> Sequence[Access]:
        return [self.maximum.fold, self.exp] if self.exp else [self.maximum.fold]


@frozen
class Rescale(Step):
    """Multiply by `exp(old maximum - new maximum)`: flash attention's alpha."""

    registers: Accumulator | Total
    maximum: Total


class Custom(Step):
    """A sort, an FFT, a scan or a scatter. It alone uses the buffers that it `stores`, and orders its own accesses."""

    __slots__ = ()

    @property
    def title(self) -> str:
        raise NotImplementedError


# Synchronisation. The passes add these, but for a barrier that orders global memory.


class Sync(Step):
    __slots__ = ()


@frozen
class Barrier(Sync):
    threads: int  # Each run of so many meets.


@frozen
class CommitCopies(Sync):
    """End a group of cp.async."""


@frozen
class WaitCopies(Sync):
    pending: int  # The latest groups, which may stay in flight.


@frozen
class WaitMma(Sync):
    pending: int  # The latest `Mma`s, which may stay in flight.


@frozen
class WaitWrites(Sync):
    pending: int  # The latest `WriteBoxes`, which may go on reading their buffers.
    buffers: tuple[Buffer, ...] = ()  # That were read until now, and so need a barrier before they are stored to.

    @property
    def loads(self) -> Sequence[Buffer]:
        return self.buffers


@frozen
class ProxyFence(Sync):
    """Order the thread's stores before what asynchronous atoms read after the next barrier."""


State = Literal["full", "empty"]


@frozen
class InitRing(Sync):
    """The first thread makes the ring's mbarriers, which wait for so many arrivals."""

    ring: Ring
    full: int
    empty: int


@frozen
class Wait(Sync):
    """Until the current stage is full or empty. At the start, all are empty."""

    ring: Ring
    state: State


@frozen
class Signal(Sync):
    ring: Ring
    state: State
    threads: int = 1  # One arrival speaks for so many.
    bytes: int = 0  # That TMA is still to bring.
    lag: int = 0
    guards: tuple[Within, ...] = ()


@frozen
class TakeTurn(Sync):
    """The first warpgroup waits until the ring's stage is empty, and the second until it is full."""

    ring: Ring


@frozen
class PassTurn(Sync):
    """Each warp of the first warpgroup signals that it is full, and each of the second that it is empty."""

    ring: Ring


def flattened(steps: Iterable[Step]) -> Iterator[Step]:
    """The steps in the order in which they finish."""
    for step in steps:
        yield from flattened(step.inner)
        yield step


def steps_of(kind: type[S], steps: Iterable[Step]) -> list[S]:
    return [step for step in flattened(steps) if isinstance(step, kind)]


def with_bodies(step: Step, rewrite: Callable[[Steps], Iterable[Step]]) -> Step:
    """The step, with each list of steps directly inside it rewritten."""
    match step:
        case Loop() | Persist() | Role():
            return replace(step, steps=tuple(rewrite(step.steps)))
        case When() | If():
            return replace(step, steps=tuple(rewrite(step.steps)), otherwise=tuple(rewrite(step.otherwise)))
        case While():
            return replace(step, test=tuple(rewrite(step.test)), steps=tuple(rewrite(step.steps)))
    return step


def looped(digit: Digit, steps: Iterable[Step]) -> Steps:
    """A single trip needs no loop, and what it computes stays known."""
    return (Loop(digit, tuple(steps)),) if digit.size > 1 else tuple(steps)


def along(axis: Axis, steps: Iterable[Step]) -> Steps:
    """In a loop over the axis's loop digit, if it has one."""
    digits = axis.at_level(Level.LOOP)
    return looped(digits[0], steps) if digits else tuple(steps)
