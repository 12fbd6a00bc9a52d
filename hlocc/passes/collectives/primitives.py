"""Rewrites each collective into those that NCCL has: on one array, cut along its first dimension, groups written out.

A reduction that NCCL lacks moves the bytes and combines them locally, in the order of the group.
"""

from dataclasses import replace
from functools import partial

from hlocc.diagnostics import CompileError
from hlocc.ir import attrs, build
from hlocc.ir.dtypes import NCCL_FLOATS, NCCL_INTEGERS, DType
from hlocc.ir.graph import Computation, Instruction, Module
from hlocc.ir.ops import Op
from hlocc.ir.queries import reducer_op
from hlocc.ir.ranks import Groups, Ranks
from hlocc.ir.term import Term
from hlocc.options import Options
from hlocc.passes.legalise.collectives import copy_runs_of_rows
from hlocc.passes.legalise.driver import expand, packed_like, zeros
from hlocc.passes.legalise.mapping import map_elements
from hlocc.passes.manager import Pass
from hlocc.support.frozen import frozen

MOST_GATHERED_BYTES = 2**18  # Past this, each rank reduces a share: a second exchange, but far fewer bytes.


@frozen
class _RankGroup:
    """The groups of one instruction. A stack is an array whose first dimension counts the members of a group."""

    node: Instruction
    ranks: Ranks
    groups: Groups
    options: Options

    @property
    def size(self) -> int:
        if len(sizes := {len(group) for group in self.groups}) > 1:
            raise CompileError(self.node.span, f"'{self.node.name}' needs groups of one size, but has {sorted(sizes)}")
        return sizes.pop()

    def make(self, op: Op, operands: list[Instruction], rows: int | None = None) -> Instruction:
        """`rows` is the result's first dimension, if the operation is along that."""
        record = self.ranks.spelling(op, self.groups, self.node.attrs_as(attrs.Collective).channel_id or 1)
        like = operands[0].shape
        if rows is not None:
            record, like = replace(record, dimensions=(0,)), like.with_dims((rows, *like.dims[1:]))
        calls = self.node.calls if op.value.calls else ()
        return build.make(op, operands, record, calls=calls, like=like)

    def gather(self, x: Instruction) -> Instruction:
        """The stack of every member's array."""
        return self.make(Op.ALL_GATHER, [build.reshape(x, (1, *x.shape.dims))], self.size)

    def exchange(self, stack: Instruction) -> Instruction:
        """The stack of what every member's stack holds for this one."""
        return self.make(Op.ALL_TO_ALL, [stack], self.size)

    def reduce_scatter(self, stack: Instruction) -> Instruction:
        if self._nccl_reduces(stack.shape.dtype):
            return build.reshape(self.make(Op.REDUCE_SCATTER, [stack], 1), stack.shape.dims[1:])
        return _folded(self.exchange(stack), self.node.calls[0])

    def all_reduce(self, x: Instruction) -> Instruction:
        if self._nccl_reduces(x.shape.dtype):
            return self.make(Op.ALL_REDUCE, [x])
        if x.shape.bytes * self.size <= MOST_GATHERED_BYTES:
            return _folded(self.gather(x), self.node.calls[0])
        count, share = x.shape.size, -(-x.shape.size // self.size)
        filler = build.constant(0, x.shape.dtype)
        padded = build.pad_along(build.reshape(x, [count]), filler, 0, high=share * self.size - count)
        shares = self.gather(self.reduce_scatter(build.reshape(padded, [self.size, share])))
        return build.reshape(build.slice_along(build.reshape(shares, padded.shape.dims), 0, 0, count), x.shape.dims)

    def cut(self, x: Instruction, axis: int) -> Instruction:
        """The stack of equal pieces of an array."""
        dims = x.shape.dims
        if dims[axis] % self.size:
            raise CompileError(self.node.span, f"'{self.node.name}' cannot cut {x.shape} among {self.size} ranks")
        pieces = build.reshape(x, (*dims[:axis], self.size, dims[axis] // self.size, *dims[axis + 1 :]))
        return build.transpose(pieces, (axis, *range(axis), *range(axis + 1, len(dims) + 1)))

    def _nccl_reduces(self, dtype: DType) -> bool:
        """On floats its order depends on the machine, and its minimum and maximum can lose a NaN."""
        op = reducer_op(self.node.calls[0]) if self.node.calls[0].root.shape.dtype is dtype else None
        if op in (Op.ADD, Op.MULTIPLY):
            return dtype in NCCL_INTEGERS or (dtype in NCCL_FLOATS and not self.options.deterministic)
        floats = self.options.fast_math and not self.options.deterministic
        return op in (Op.MINIMUM, Op.MAXIMUM) and (dtype in NCCL_INTEGERS or (dtype in NCCL_FLOATS and floats))


def _joined(stack: Instruction, axis: int) -> Instruction:
    """The arrays of a stack, concatenated."""
    count, *dims = stack.shape.dims
    pieces = build.transpose(stack, (*range(1, axis + 1), 0, *range(axis + 1, len(dims) + 1)))
    return build.reshape(pieces, (*dims[:axis], count * dims[axis], *dims[axis + 1 :]))


def _folded(stack: Instruction, reducer: Computation) -> Instruction:
    """Neighbours pair up, so the reducer needs no identity and need not commute."""
    dtype = stack.shape.dtype
    if reducer_op(reducer) is Op.ADD and dtype.is_float and dtype.bits < 32:
        reducer = build.reducer(Op.ADD, DType.F32)
    stack = build.convert(stack, reducer.root.shape.dtype)
    while (count := stack.shape.dims[0]) > 1:
        paired = count - count % 2
        (merged,) = map_elements(reducer, [build.slice_along(stack, 0, first, paired, 2) for first in (0, 1)])
        stack = build.concatenate([merged, build.slice_along(stack, 0, paired, count)], 0) if count % 2 else merged
    return build.convert(build.reshape(stack, stack.shape.dims[1:]), dtype)


def _one_array(team: _RankGroup, x: Instruction) -> Instruction:
    node = team.node
    axis = next(iter(node.attrs_as(attrs.Collective).dimensions), 0)
    match node.op:
        case Op.ALL_REDUCE:
            return team.all_reduce(x)
        case Op.ALL_GATHER:
            return _joined(team.gather(x), axis)
        case Op.REDUCE_SCATTER:
            return team.reduce_scatter(team.cut(x, axis))
        case Op.ALL_TO_ALL:
            return _joined(team.exchange(team.cut(x, axis)), axis)
        case Op.COLLECTIVE_BROADCAST:
            return team.make(node.op, [x])
    return build.make(node.op, [x], node.attrs, like=x.shape)


def _ragged(team: _RankGroup) -> Instruction:
    """Sizes are known only on the device, so every member gets all the rows, and picks its own."""
    source, output, *tables = team.node.operands
    if not (source.shape.size and output.shape.size and tables[0].shape.size):
        return output
    stacks = [team.exchange(team.cut(build.reshape(table, [table.shape.size]), 0)) for table in tables[:3]]
    read, count, written = (Term(stack).to(DType.S64) for stack in stacks)
    read += Term.iota(read.dims, 0, DType.S64) * source.shape.dims[0]
    local = _joined(team.gather(source), 0), output, read.node, count.node, written.node
    return copy_runs_of_rows(team.node.replace(operands=local))


def _rewritten(ranks: Ranks, options: Options, node: Instruction) -> Instruction | None:
    team = _RankGroup(node, ranks, ranks.groups(node), options)
    members = {rank for group in team.groups for rank in group}
    if node.op not in (Op.COLLECTIVE_PERMUTE, Op.COLLECTIVE_BROADCAST) and len(members) < ranks.count:
        left_out = next(rank for rank in range(ranks.count) if rank not in members)
        raise CompileError(node.span, f"rank {left_out} is in none of the replica_groups of '{node.name}'")
    if node.op is Op.RAGGED_ALL_TO_ALL:
        return _ragged(team)
    if node.op is Op.ALL_TO_ALL and not node.attrs_as(attrs.Collective).dimensions:
        if len(node.operands) != team.size or len({x.shape for x in node.operands}) > 1:
            raise CompileError(node.span, f"'{node.name}' needs an operand for each of {team.size} ranks, all alike")
        return packed_like(node.shape, build.elements(team.make(node.op, list(node.operands))))
    results = []
    for x, declared in zip(node.operands, node.shape.arrays()):
        results.append(_one_array(team, x) if x.shape.size else zeros(declared))
        if results[-1].shape.dims != declared.dims:
            given = f"{results[-1].shape} among {team.size} ranks"
            raise CompileError(node.span, f"'{node.op}' gives {given}, but '{node.name}' is declared as {declared}")
    return packed_like(node.shape, results)


def to_primitives(module: Module, options: Options) -> Module:
    rewrite = partial(_rewritten, Ranks.of(module), options)
    return expand(module, {op: rewrite for op in Op if op.value.attrs_type is attrs.Collective})


FIT_COLLECTIVES = Pass("fit-collectives", to_primitives, "Rewrites collectives into those that NCCL has.")
