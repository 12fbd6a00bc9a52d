"""Start and done pairs made synchronous, and what collectives mean for a lone participant."""

from hlocc.ir import attrs, build
from hlocc.ir.dtypes import DType
from hlocc.ir.graph import Instruction, Module
from hlocc.ir.ops import Op
from hlocc.ir.ranks import Ranks, with_rank_counts
from hlocc.ir.term import Term
from hlocc.options import Options
from hlocc.passes.legalise.driver import Expansions, expand, expanding, packed_like, zeros
from hlocc.passes.manager import Pass

synchronous = Expansions()
alone = Expansions()

_WHOLE = {Op.ALL_GATHER_START: Op.ALL_GATHER, Op.COLLECTIVE_PERMUTE_START: Op.COLLECTIVE_PERMUTE}


@synchronous.of(Op.COPY_START, *_WHOLE)
def start(node: Instruction) -> Instruction:
    """The work is done at once. The handle, which may travel through loops, is a tuple that holds the result."""
    sent, received, *context = node.shape.elements
    data = node.operands[0] if node.op is Op.COPY_START else packed_like(sent, list(node.operands))
    result = node.replace(op=_WHOLE[node.op], shape=received) if node.op in _WHOLE else data
    return build.tuple_([data, result, *map(zeros, context)])


@synchronous.of(Op.COPY_DONE, Op.ALL_GATHER_DONE, Op.COLLECTIVE_PERMUTE_DONE)
def done(node: Instruction) -> Instruction:
    return build.element(node.operands[0], 0 if node.op is Op.COPY_DONE else 1)


@synchronous.of(Op.ALL_REDUCE_START, Op.ALL_REDUCE_DONE)
def all_reduce(node: Instruction) -> Instruction:
    return node.replace(op=Op.ALL_REDUCE) if node.op is Op.ALL_REDUCE_START else node.operands[0]


@alone.of(Op.ALL_GATHER, Op.ALL_REDUCE, Op.ALL_TO_ALL, Op.COLLECTIVE_BROADCAST, Op.REDUCE_SCATTER)
def own_data(node: Instruction) -> Instruction:
    return packed_like(node.shape, list(node.operands))


@alone.of(Op.COLLECTIVE_PERMUTE)
def permute(node: Instruction) -> Instruction:
    """A rank to which nothing is sent gets zeros."""
    is_sent = node.attrs_as(attrs.Collective).source_target_pairs
    return packed_like(node.shape, list(node.operands)) if is_sent else zeros(node.shape)


@alone.of(Op.PARTITION_ID, Op.REPLICA_ID)
def first_rank(node: Instruction) -> Instruction:
    return zeros(node.shape)


def copy_runs_of_rows(node: Instruction) -> Instruction:
    source, output, *tables = node.operands
    if not (source.shape.size and output.shape.size and tables[0].shape.size):
        return output

    def step(*state: Instruction) -> list[Instruction]:
        i, result, rows, *columns = map(Term, state)
        read, count, written = (column.at(0, i) for column in columns)
        place = Term.iota(result.dims[:1], 0, DType.S64) - written
        inside = ((place >= 0) & (place < count)).broadcast(result.dims, [0])
        return [Term(build.take(rows.node, (place + read).node, 0)).where(inside, result).node, *state[2:]]

    runs = tables[0].shape.size
    columns = [Term(table).reshape([runs]).to(DType.S64).node for table in tables[:3]]
    return build.for_loop("ragged_all_to_all", runs, [output, source, *columns], step)[0]


alone[Op.RAGGED_ALL_TO_ALL] = copy_runs_of_rows


def localise_collectives(module: Module, options: Options) -> Module:
    return expand(module, alone) if Ranks.of(module).count == 1 else module


COUNT_RANKS = Pass(
    "count-ranks", lambda module, options: with_rank_counts(module), "Settles how many devices the module runs on."
)
MAKE_SYNCHRONOUS = expanding("make-synchronous", synchronous, "Joins each start and its done into one operation.")
LOCALISE_COLLECTIVES = Pass(
    "localise-collectives", localise_collectives, "With one rank, turns collectives into what they mean for it."
)
