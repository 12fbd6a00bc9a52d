"""Scatter, in place, with a thread for each element of the updates."""

import math
from collections.abc import Sequence
from enum import Enum, auto

from hlocc.index.digits import ceil_div, hardware_digits, loop_digit, register_digit
from hlocc.index.expr import Digit, Index, Level, delinearize, guards_of
from hlocc.index.folds import Axis
from hlocc.index.moves import Access
from hlocc.index.scatters import ScatterOperands, scattered_index, window_sizes
from hlocc.ir.attrs import Scatter, TupleIndex
from hlocc.ir.dtypes import DType
from hlocc.ir.graph import Instruction
from hlocc.ir.ops import Op
from hlocc.ir.queries import reducer_op
from hlocc.kernel.steps import Custom, Step, Write
from hlocc.kernel.storage import VECTOR_BYTES
from hlocc.options import Options
from hlocc.support.frozen import frozen
from hlocc.tiling.loops import THREADS
from hlocc.tiling.region import Piece, Region
from hlocc.tiling.schedule import Part, Refusal
from hlocc.tiling.trace import trace

ATOMICS = {Op.ADD: "add", Op.MINIMUM: "min", Op.MAXIMUM: "max", Op.AND: "and", Op.OR: "or", Op.XOR: "xor"}


class Method(Enum):
    UNIQUE = auto()  # No two updates meet.
    ATOMIC = auto()
    RUNS = auto()  # Updates that meet are neighbours. The thread of the first applies them all, in order.


@frozen
class Update(Custom):
    node: Instruction
    method: Method
    at: Index  # In the updates.
    writes: dict[int, Write]  # By the position of the array among the scatter's results.
    later: Digit  # For RUNS: how many rows past its own a thread has got.

    @property
    def title(self) -> str:
        return f"scatter {self.node.name}, {self.method.name.lower()}"

    @property
    def inner(self) -> tuple[Step, ...]:
        return tuple(self.writes.values())

    @property
    def later_at(self) -> Index:
        return (self.at[0] + self.later.expr).within(self.later.size), *self.at[1:]


def scatter_behind(node: Instruction) -> tuple[Instruction, int] | None:
    """The scatter of which the node is a result, and which one."""
    if isinstance(node.attrs, TupleIndex):
        return (node.operands[0], node.attrs.index) if node.operands[0].op is Op.SCATTER else None
    return (node, 0) if node.op is Op.SCATTER else None


def unsorted_method(node: Instruction, options: Options) -> Method | None:
    """How to run a scatter without sorting its indices, if there is a way."""
    numbers, dtype = node.attrs_as(Scatter), node.operands[0].shape.dtype
    not_choices = (numbers.index_vector_dim, *numbers.scatter_indices_batching_dims)
    choices = math.prod(n for d, n in enumerate(ScatterOperands.of(node).indices.shape.dims) if d not in not_choices)
    if numbers.unique_indices or choices == 1:
        return Method.UNIQUE
    op = reducer_op(node.calls[0])
    if dtype.is_integer:
        atomic = dtype.bits >= 32 and op in ATOMICS
    else:
        has_add = options.target.capability >= 90 if dtype is DType.BF16 else dtype.real.bits >= 16
        atomic = has_add and op is Op.ADD and not options.deterministic
    return Method.ATOMIC if atomic else None


def _is_in_runs(node: Instruction) -> bool:
    """Whether it has the form that the pass for scatters gives it: sorted rows of indices, with windows apart."""
    numbers, sizes = node.attrs_as(Scatter), window_sizes(node)
    rows = ScatterOperands.of(node).indices.shape.rank == 2 and numbers.index_vector_dim == 1
    apart = all(sizes[d] == 1 for d in numbers.scatter_dims_to_operand_dims)
    return numbers.indices_are_sorted and rows and apart and 0 not in numbers.update_window_dims


def plan_scatter(region: Region, pieces: Sequence[Piece], options: Options) -> Part | None:
    results = {piece: found for piece in pieces if piece.node in region and (found := scatter_behind(piece.node))}
    if not results:
        return None
    node, _ = next(iter(results.values()))
    operands = ScatterOperands.of(node)
    method = unsorted_method(node, options) or (Method.RUNS if _is_in_runs(node) else None)
    if method is None:
        raise Refusal(f"the indices of '{node.name}' must be sorted first")
    sources = [region.input_behind(target) for target in operands.targets]
    others = [x for x in region.outputs if not (found := scatter_behind(x)) or found[0] is not node]
    if None in sources or not set(sources).isdisjoint(region.behind([operands.indices, *operands.updates, *others])):
        raise Refusal(f"'{node.name}' updates its operand in place, so that must be complete and otherwise unused")

    shape, numbers = operands.updates[0].shape, node.attrs_as(Scatter)
    along_window = method is not Method.ATOMIC and shape.rank - 1 in numbers.update_window_dims
    vector = math.gcd(VECTOR_BYTES // shape.dtype.bytes, shape.dims[-1]) if along_window else 1
    unroll = 4 if method is Method.ATOMIC and shape.size >= 16 * THREADS * options.target.multiprocessors else 1
    (block,) = hardware_digits(Level.BLOCK, block=ceil_div(shape.size, unroll * THREADS * vector))
    (thread,) = hardware_digits(Level.THREAD, thread=THREADS)
    axis = Axis((block, register_digit("unroll", unroll), thread, register_digit("vector", vector)), shape.size)
    at = delinearize(axis.position, shape.dims)
    destination = scattered_index(node, at)
    guards = guards_of([axis.position, *destination])
    writes = {}
    for piece, (scatter, position) in results.items():
        if scatter is node:
            value = Access(piece.node, destination, guards)
            writes[position] = Write(piece.output, value, value.offset)
    step = Update(node, method, at, writes, loop_digit("later", shape.dims[0] if method is Method.RUNS else 1))
    reads = [Access(x, at) for x in operands.updates] + [Access(x, destination) for x in operands.targets]
    return Part("scatter", block.size, THREADS, (step,), trace(region, reads))
