"""Sort and top-k, as sorts that fit in shared memory, and gathers at the positions that those find."""

import math
from collections.abc import Sequence
from functools import partial

from hlocc.index.digits import ceil_div, power_of_two_above
from hlocc.ir import attrs, build
from hlocc.ir.dtypes import DType
from hlocc.ir.graph import Computation, Instruction, Module
from hlocc.ir.ops import Op
from hlocc.ir.queries import marked
from hlocc.ir.shapes import Shape
from hlocc.ir.term import Term, concatenate
from hlocc.options import Options
from hlocc.passes.algorithms.orders import Entry, Order, key_of, order_of
from hlocc.passes.legalise.driver import expand, packed_like
from hlocc.passes.manager import Pass
from hlocc.target import Target
from hlocc.tiling.lines import Lines, power_of_two_below
from hlocc.tiling.radix import POSITION, SHORTEST_RADIX_SORT, longest_radix_sort
from hlocc.tiling.sorts import BITONIC, DISTINCT, longest_sort

ROW_TILE = 4096  # What one block takes of a line that is too long for it.
COLUMN_TILE = 256  # Leaves room for enough lines side by side to read whole sectors.
SMALLEST_GROUP = 4


def fit_sorts(module: Module, options: Options) -> Module:
    target = options.target
    return expand(module, {Op.SORT: partial(sort, target=target), Op.TOPK: partial(top_k, target=target)})


def sort(node: Instruction, target: Target) -> Instruction:
    """Only the operands that the comparator looks at go through the sort."""
    lines, comparator = Lines.of(node), node.calls[0]
    if lines.length <= 1 or 0 in lines.dims:
        return packed_like(node.shape, list(node.operands))
    pairs = list(zip(comparator.parameters[::2], comparator.parameters[1::2]))
    compared = [i for i, pair in enumerate(pairs) if any(comparator.users[p] or p is comparator.root for p in pair)]
    compared = compared or [0]
    on_keys = build.extracted(comparator.name, [p for i in compared for p in pairs[i]], comparator.root)
    arrays = [Term(x).reshape((lines.outer, lines.length, lines.inner)) for x in node.operands]
    positions = _positions(on_keys, [arrays[i] for i in compared], target)
    return packed_like(node.shape, [_take(x, positions).reshape(lines.dims).node for x in arrays])


def top_k(node: Instruction, target: Target) -> Instruction:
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
        best = _positions(comparator, [x], target).slice(1, 0, k)
    else:
        winners = _winners(order, _padded(x, size * groups), groups)
        chosen = _first(order, winners, k, target) % groups
        members = chosen.repeat(1, size) + Term.iota((lines.outer, size, k, 1), 1) * groups
        members = members.reshape((lines.outer, size * k, 1))
        best = _first(order, order.entry([_take(x, members)], members), k, target)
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


def _first(order: Order, entries: Entry, count: int, target: Target) -> Term:
    """The positions of the first entries of each line, in an order that is known to be one."""
    return order.position([part.slice(1, 0, count) for part in _sorted(order, entries, target, DISTINCT)])


def _positions(comparator: Computation, arrays: Sequence[Term], target: Target) -> Term:
    """Those that put each line in order. All arrays from here on are [outer, length, inner]."""
    outer, length, inner = arrays[0].dims
    order, key = order_of(comparator, length), key_of(comparator)
    if key is None or length < SHORTEST_RADIX_SORT:
        return order.position(_sorted(order, order.entry(arrays, Term.iota(arrays[0].dims, 1)), target, None))
    if inner > 1:
        rows = [x.transpose((0, 2, 1)).reshape((outer * inner, length, 1)) for x in arrays]
        return _positions(comparator, rows, target).reshape((outer, inner, length)).transpose((0, 2, 1))
    ranks = key.rank(arrays, key.bits)
    if length <= (longest := longest_radix_sort(ranks.dtype, target)):
        return _by_radix(ranks)
    count, run = _runs(length, longest)
    local = _by_radix(_as_lines(_padded(ranks, count * run, ranks.lift(2**key.bits - 1)), run, 1))
    by_run = local.reshape((outer, count, run))
    positions = (by_run + Term.iota(by_run.dims, 1) * run).reshape((outer, count * run, 1))
    runs = [_as_lines(part, run, 1) for part in order.entry([_take(x, positions) for x in arrays], positions)]
    return order.position(_merged_runs(order, runs, count, target)).slice(1, 0, length)


def _by_radix(ranks: Term) -> Term:
    scalars = [Shape(dtype) for dtype in (ranks.dtype, ranks.dtype, POSITION, POSITION)]
    by_rank = build.computation("by_rank", scalars, lambda a, b, *_: build.compare("LT", a, b))
    node = build.sort([ranks.node, Term.iota(ranks.dims, 1, POSITION).node], 1, by_rank)
    return Term(build.element(node, 1)).to(DType.S32)


def _take(x: Term, positions: Term) -> Term:
    numbers = attrs.Gather(
        (), (1,), (1,), 3, (1, 1, 1), operand_batching_dims=(0, 2), start_indices_batching_dims=(0, 2)
    )
    return Term(build.gather(x.node, positions.node, numbers))


def _padded(x: Term, length: int, fill: Term | None = None) -> Term:
    return Term(build.pad_along(x.node, (fill or x.lift(0)).node, 1, high=length - x.dims[1]))


def _sorted(order: Order, entries: Entry, target: Target, mark: str | None) -> Entry:
    """By networks. A line that is too long for one is sorted in runs, which are then merged."""
    (_, length, inner), longest = entries[0].dims, longest_sort([part.node for part in entries], target)
    if length <= longest:
        return _in_blocks(_comparator(order, entries), entries, length, inner, mark)
    count, run = _runs(length, min(longest, ROW_TILE))
    padded = [_padded(part, count * run, fill) for part, fill in zip(entries, order.last(entries))]
    runs = _in_blocks(_comparator(order, entries), padded, run, inner)
    return [part.slice(1, 0, length) for part in _merged_runs(order, runs, count, target)]


def _runs(length: int, longest: int) -> tuple[int, int]:
    """How many, which is a power of two, and how long, which has a large one as a factor."""
    count = power_of_two_above(ceil_div(length, longest))
    unit = max(power_of_two_below(length // count) // 8, 1)
    return count, ceil_div(length, count * unit) * unit


def _merged_runs(order: Order, entries: Entry, count: int, target: Target) -> Entry:
    """Each `count` sorted lines become one, pair by pair."""
    (_, run, inner), comparator = entries[0].dims, _comparator(order, entries)
    for length in (run << level for level in range(1, count.bit_length())):
        pairs = [_as_lines(part, length, inner) for part in entries]
        halves = [(part.slice(1, 0, length // 2), part.slice(1, length // 2, length)) for part in pairs]
        bitonic = [concatenate([first.reverse(1), second], 1) for first, second in halves]
        entries = _merged(comparator, bitonic, length, inner, target)
    return [_as_lines(part, count * run, inner) for part in entries]


def _merged(comparator: Computation, entries: Entry, length: int, inner: int, target: Target) -> Entry:
    """A bitonic line, folded into rows of a power of two, is sorted by merging the columns and then the rows."""
    tile = min(longest_sort([part.node for part in entries], target), ROW_TILE if inner == 1 else COLUMN_TILE)
    if length > tile and (row := math.gcd(length, tile)) > 1:
        entries, length = _merged(comparator, entries, length // row, row * inner, target), row
    return _in_blocks(comparator, entries, length, inner, BITONIC)


def _in_blocks(comparator: Computation, entries: Entry, length: int, inner: int, mark: str | None = None) -> Entry:
    node = build.sort([_as_lines(part, length, inner).node for part in entries], 1, comparator, stable=False)
    return [Term(part) for part in build.elements(marked(node, mark) if mark else node)]


def _as_lines(x: Term, length: int, inner: int) -> Term:
    return x.reshape((math.prod(x.dims) // (length * inner), length, inner))


def _comparator(order: Order, entries: Entry) -> Computation:
    def precedes(*scalars: Instruction) -> Instruction:
        return order.precedes([Term(x) for x in scalars[::2]], [Term(x) for x in scalars[1::2]]).node

    return build.computation("precedes", [Shape(part.dtype) for part in entries for _ in range(2)], precedes)


FIT_SORTS = Pass("fit-sorts", fit_sorts, "Turns sort and top-k into sorts that a block can hold, and gathers.")
