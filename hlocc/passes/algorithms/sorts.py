"""Sort and top-k, as unstable sorts that fit in shared memory, and gathers at the positions that those find."""

import math
from collections.abc import Sequence

from hlocc.index.digits import ceil_div, power_of_two_above
from hlocc.ir import attrs, build
from hlocc.ir.graph import Computation, Instruction
from hlocc.ir.ops import Op
from hlocc.ir.queries import marked
from hlocc.ir.shapes import Shape
from hlocc.ir.term import Term, concatenate
from hlocc.passes.algorithms.orders import Entry, Order, order_of
from hlocc.passes.legalise.driver import Expansions, expanding, packed_like
from hlocc.tiling.lines import Lines
from hlocc.tiling.sorts import BITONIC, longest_sort

ROW_TILE = 4096  # What one block takes of a line that is too long for it.
COLUMN_TILE = 256  # Leaves room for enough lines side by side to read whole sectors.
SMALLEST_GROUP = 4

expansions = Expansions()


@expansions.of(Op.SORT)
def sort(node: Instruction) -> Instruction:
    """Only the operands that the comparator looks at go through the sort."""
    lines, comparator = Lines.of(node), node.calls[0]
    if lines.length <= 1 or 0 in lines.dims:
        return packed_like(node.shape, list(node.operands))
    pairs = list(zip(comparator.parameters[::2], comparator.parameters[1::2]))
    compared = [i for i, pair in enumerate(pairs) if any(comparator.users[p] or p is comparator.root for p in pair)]
    compared = compared or [0]
    on_keys = build.extracted(comparator.name, [p for i in compared for p in pairs[i]], comparator.root)
    order = order_of(on_keys, lines.length)
    arrays = [Term(x).reshape((lines.outer, lines.length, lines.inner)) for x in node.operands]
    positions = _first(order, [arrays[i] for i in compared], Term.iota(arrays[0].dims, 1), lines.length)
    return packed_like(node.shape, [_take(x, positions).reshape(lines.dims).node for x in arrays])


@expansions.of(Op.TOPK)
def top_k(node: Instruction) -> Instruction:
    """Deal a line into groups. Its k best are in the k groups that have the best winners, so only those are sorted."""
    lines, k, dtype = Lines.of(node), node.attrs_as(attrs.TopK).k, node.operands[0].shape.dtype
    direction = "GT" if node.attrs_as(attrs.TopK).largest else "LT"
    comparator = build.computation(
        "better", [Shape(dtype)] * 2, lambda a, b: build.compare(direction, a, b, total_order=dtype.is_float)
    )
    order, x = order_of(comparator, lines.length), Term(node.operands[0]).reshape((lines.outer, lines.length, 1))
    groups = power_of_two_above(math.isqrt(lines.length * k) * 2 // 3 + 1)
    size = ceil_div(lines.length, groups)
    if size < SMALLEST_GROUP:
        best = _first(order, [x], Term.iota(x.dims, 1), k)
    else:
        winners = _winners(order, _padded(x, size * groups), groups)
        chosen = order.position([part.slice(1, 0, k) for part in _sorted(order, winners)]) % groups
        members = chosen.repeat(1, size) + Term.iota((lines.outer, size, k, 1), 1) * groups
        members = members.reshape((lines.outer, size * k, 1))
        best = _first(order, [_take(x, members)], members, k)
    return build.tuple_(result.reshape((*lines.dims[:-1], k)).node for result in (_take(x, best), best))


def _winners(order: Order, x: Term, groups: int) -> Entry:
    """The first entry among the positions that are equal modulo `groups`."""
    entries = [
        part.reshape((x.dims[0], x.dims[1] // groups, groups, 1)) for part in order.entry([x], Term.iota(x.dims, 1))
    ]

    def first_of(*scalars: Instruction) -> Instruction:
        a, b = [Term(x) for x in scalars[: len(entries)]], [Term(x) for x in scalars[len(entries) :]]
        wins = order.precedes(a, b)
        return build.one_or_tuple([ours.where(wins, theirs).node for ours, theirs in zip(a, b)])

    reducer = build.computation("first_of", [Shape(part.dtype) for part in entries] * 2, first_of)
    initial = [part.node for part in order.last(entries)]
    return [Term(part) for part in build.elements(build.reduce([part.node for part in entries], initial, [1], reducer))]


def _first(order: Order, keys: Sequence[Term], positions: Term, count: int) -> Term:
    """The positions of the first entries of each line. All arrays from here on are [outer, length, inner]."""
    return order.position(_sorted(order, order.entry(keys, positions))).slice(1, 0, count)


def _take(x: Term, positions: Term) -> Term:
    numbers = attrs.Gather(
        (), (1,), (1,), 3, (1, 1, 1), operand_batching_dims=(0, 2), start_indices_batching_dims=(0, 2)
    )
    return Term(build.gather(x.node, positions.node, numbers))


def _padded(x: Term, length: int, fill: Term | None = None) -> Term:
    return Term(build.pad_along(x.node, (fill or x.lift(0)).node, 1, high=length - x.dims[1]))


def _sorted(order: Order, entries: Entry) -> Entry:
    """A line that is too long is padded to a power of two, sorted in tiles, and merged level by level."""
    (outer, length, inner), longest = entries[0].dims, longest_sort([part.node for part in entries])
    comparator = _comparator(order, entries)
    if length <= longest:
        return _in_blocks(comparator, entries, length, inner)
    run, whole = min(longest, ROW_TILE), power_of_two_above(length)
    entries = [_padded(part, whole, fill) for part, fill in zip(entries, order.last(entries))]
    entries = _in_blocks(comparator, entries, run, inner)
    while run < whole:
        halves = [[_as_lines(part, 2 * run, inner).slice(1, i, i + run) for i in (0, run)] for part in entries]
        bitonic = [concatenate([rising, Term(build.reverse(falling.node, [1]))], 1) for rising, falling in halves]
        run *= 2
        entries = _merged(comparator, bitonic, run, inner)
    return [part.reshape((outer, whole, inner)).slice(1, 0, length) for part in entries]


def _merged(comparator: Computation, entries: Entry, length: int, inner: int) -> Entry:
    """A bitonic line, folded into rows, is sorted by merging the columns and then the rows."""
    tile = min(longest_sort([part.node for part in entries]), ROW_TILE if inner == 1 else COLUMN_TILE)
    if length > tile:
        entries = _merged(comparator, entries, length // tile, tile * inner)
    return _in_blocks(comparator, entries, min(length, tile), inner, is_bitonic=True)


def _in_blocks(comparator: Computation, entries: Entry, length: int, inner: int, is_bitonic: bool = False) -> Entry:
    node = build.sort([_as_lines(part, length, inner).node for part in entries], 1, comparator, stable=False)
    return [Term(part) for part in build.elements(marked(node, BITONIC) if is_bitonic else node)]


def _as_lines(x: Term, length: int, inner: int) -> Term:
    return x.reshape((math.prod(x.dims) // (length * inner), length, inner))


def _comparator(order: Order, entries: Entry) -> Computation:
    def precedes(*scalars: Instruction) -> Instruction:
        return order.precedes([Term(x) for x in scalars[::2]], [Term(x) for x in scalars[1::2]]).node

    return build.computation("precedes", [Shape(part.dtype) for part in entries for _ in range(2)], precedes)


FIT_SORTS = expanding("fit-sorts", expansions, "Turns sort and top-k into sorts that a block can hold, and gathers.")
