"""A least-significant-digit radix sort. Each warp has a stretch of the line, and goes through it 32 keys at a time.

In a pass, a key's place is the count of keys with a smaller digit, of those with its digit in earlier warps, and of
those earlier in its own warp.
"""

from itertools import accumulate

from hlocc.codegen.atomics import count_off
from hlocc.codegen.builder import NEWLINE, Value
from hlocc.codegen.folds import shuffle
from hlocc.codegen.kernel import Kernel
from hlocc.codegen.memory import Address, barrier, load, load_vector, store
from hlocc.codegen.residents import Place, SharedLine
from hlocc.codegen.tile import Tile
from hlocc.index.digits import number, register_digit
from hlocc.ir.dtypes import DType
from hlocc.target import WARP_SIZE
from hlocc.tiling.lines import Lines
from hlocc.tiling.radix import COUNTS, DIGIT_BITS, RadixSort

DIGIT_MASK = (1 << DIGIT_BITS) - 1
OWN_COUNTS = register_digit("count", 2**DIGIT_BITS // WARP_SIZE)  # That each thread scans.


def emit_radix_sort(k: Kernel, step: RadixSort) -> None:
    sorter = _RadixSorter(k, step)
    sorter.line.fill()
    sorter.pad()
    sorter.clear_counts()
    barrier(k.builder)
    with k.builder.loop(step.node.operands[0].shape.dtype.bits // DIGIT_BITS) as turn:
        sorter.sort_by_digit(turn * DIGIT_BITS)


def _digit(key: Value, shift: Value) -> Value:
    word = key if key.dtype.bits >= 32 else key.resize(DType.U32)
    return (word >> shift.resize(word.dtype)).resize(DType.S32) & DIGIT_MASK


def _peers(digit: Value) -> Value:
    """The lanes that have the same digit, by a vote on each bit. `match.any` takes a turn for each distinct value."""
    lines = ["{", ".reg .pred set;", ".reg .b32 alike;", "mov.b32 $0, -1;"]
    for bit in range(DIGIT_BITS):
        lines += [f"and.b32 alike, $1, {1 << bit};", "setp.ne.b32 set, alike, 0;"]
        lines += ["vote.sync.ballot.b32 alike, set, -1;", "@!set not.b32 alike, alike;", "and.b32 $0, $0, alike;"]
    return digit.builder.asm(NEWLINE.join([*lines, "}"]), [DType.S32], digit, ordered=True)[0]


class _RadixSorter:
    def __init__(self, k: Kernel, step: RadixSort) -> None:
        self.k, self.step, self.line = k, step, SharedLine(k, step)
        self.counts, self.totals = k.shared.buffer(step.counts), k.shared.buffer(step.totals)
        member, self.warps = step.team.lane.expr, step.team.lane.size // WARP_SIZE
        self.warp, self.lane, self.first_warp = member // WARP_SIZE, member % WARP_SIZE, step.team.row.expr * self.warps
        # The scan takes the counts digit by digit, and within a digit warp by warp.
        order = number(step.team.lane, OWN_COUNTS)
        self.scanned = (self.first_warp + order % self.warps) * COUNTS + order // self.warps

    def pad(self) -> None:
        """With the greatest key. Since each pass is stable, these stay at the end."""
        step = self.step
        end = step.held * step.team.lane.size
        position = (step.team.lane.expr + Lines.of(step.node).length).within(end)
        filler = tuple(self.k.builder.constant(-1, x.shape.dtype) for x in step.node.operands)
        self.line.store(self.line.place(position, {}), filler, self.k.indices.holds(position.guards, {}))

    def clear_counts(self) -> None:
        store(self.k.indices, self.counts, self.scanned, Tile((), [self.k.builder.constant(0, DType.S32)]))

    def sort_by_digit(self, shift: Value) -> None:
        """What goes with the keys moves after them, so that a thread never holds both."""
        builder, step = self.k.builder, self.step
        held = register_digit("held", step.held)
        position = (self.warp * step.held + held.expr) * WARP_SIZE + self.lane
        sources = [self.line.place(position, {held: i}) for i in range(step.held)]
        keys = [self.line.load(source, True, slice(1))[0] for source in sources]
        tags = [self._tag(_digit(key, shift)) for key in keys]
        barrier(builder)
        self._scan_counts()
        barrier(builder)
        places = [self._place(tag) for tag in tags]
        for place, key in zip(places, keys):
            self.line.store(place, (key,), True, slice(1))
        others = [self.line.load(source, True, slice(1, None)) for source in sources]
        barrier(builder)
        for place, values in zip(places, others):
            self.line.store(place, values, True, slice(1, None))
        self.clear_counts()
        barrier(builder)

    def _count(self, digit: Value) -> Address:
        first = self.counts.address(self.k.indices, (self.first_warp + self.warp) * COUNTS, {})
        return Address(first.register + digit * DType.S32.bytes, first.immediate)

    def _tag(self, digit: Value) -> Value:
        """The rank above the digit. Left to themselves, the optimisers hold three registers for these, and spill."""
        text = f"mad.lo.s32 $0, $1, {2**DIGIT_BITS}, $2;"
        return digit.builder.asm(text, [DType.S32], self._rank_in_warp(digit), digit, ordered=True)[0]

    def _place(self, tag: Value) -> Place:
        (start,) = load_vector(True, "shared", self._count(tag & DIGIT_MASK), DType.S32, 1)
        return Place(start + (tag >> DIGIT_BITS))

    def _rank_in_warp(self, digit: Value) -> Value:
        """The last of the peers counts them all."""
        builder, lane, peers = digit.builder, self.k.indices.value(self.lane, {}), _peers(digit)
        earlier = builder.call("llvm.ctpop.i32", DType.S32, peers & (lane.like(1) << lane) - 1)
        (last,) = builder.asm("bfind.u32 $0, $1;", [DType.S32], peers)
        return shuffle(count_off(last.eq(lane), self._count(digit), earlier + 1), "idx", last) + earlier

    def _scan_counts(self) -> None:
        """Each count becomes the sum of those before it."""
        indices, lane = self.k.indices, self.k.indices.value(self.lane, {})
        counts = load(indices, self.counts, self.scanned).values
        *before, own = accumulate(counts, initial=lane.like(0))
        total = own
        for level in range(WARP_SIZE.bit_length() - 1):
            total = (lane >= 2**level).select(total + shuffle(total, "up", 2**level), total)
        start = total - own
        if self.warps > 1:
            is_last = (self.lane - (WARP_SIZE - 1)).within(1).guards
            store(indices, self.totals, self.first_warp + self.warp, Tile((), [total]), is_last)
            barrier(lane.builder)
            is_earlier = (self.warp - self.lane - 1).within(self.warps).guards
            (theirs,) = load(indices, self.totals, self.first_warp + self.lane, is_earlier).values
            start += lane.builder.asm("redux.sync.add.s32 $0, $1, -1;", [DType.S32], theirs, ordered=True)[0]
        store(indices, self.counts, self.scanned, Tile((OWN_COUNTS,), [start + count for count in before]))
