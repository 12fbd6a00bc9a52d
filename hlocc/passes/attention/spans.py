"""What a mask of data lets through, summed up at run time, so that kernels can skip the tiles outside it.

One pass over the mask finds each row's first and last column with any weight. A row that is masked throughout has
weights everywhere, equal or NaN, and so spans all columns. Each kernel then gets bounds for every 128 of its rows. It
compares positions with them, which changes no value, and from which the mask analysis takes the bounds of its loop.
"""

import math

from hlocc.index.digits import ceil_div
from hlocc.ir import build
from hlocc.ir.dtypes import DType
from hlocc.ir.graph import Instruction, post_order
from hlocc.ir.ops import Op
from hlocc.ir.queries import constant_of
from hlocc.ir.term import Term
from hlocc.passes.attention.axes import Labelled, Order, among, size_of, without
from hlocc.passes.attention.dropout import POINTWISE
from hlocc.passes.attention.kernels import MOST_ROWS, KernelWriter, Roles
from hlocc.passes.attention.scores import Scores, unconverted
from hlocc.support.frozen import frozen
from hlocc.target import Target
from hlocc.tiling.cost import LAUNCH_US
from hlocc.tiling.products.prover import MASKING_FILL

FEWEST_TILES = 4  # Along the columns. With fewer, little can be skipped.
LEAST_SHARING = 4  # Scores for each element of a large mask. With fewer, the pass over it costs what it saves.
MASKING = (Op.SELECT, Op.ADD, Op.SUBTRACT)


@frozen
class Spans:
    first: Labelled
    end: Labelled
    columns: Order
    is_provable: bool  # Whether the softmax's own kernel finds as much without them.

    def inside(self, writer: KernelWriter) -> Term | None:
        """A pred at each of a kernel's scores, which is set wherever one has any weight."""
        roles = writer.roles
        order, rows = among(roles.batch, self.first.order), size_of(roles.rows)
        if set(roles.parts + roles.columns) == set(self.columns):
            along, (first, end) = self.columns, self._of_queries(roles)
        elif roles.rows and roles.rows == self.columns[-len(roles.rows) :]:
            along, order = among(roles.columns, self.first.order), order + without(self.columns, roles.rows)
            first, end = self._of_keys(roles, along)
        else:
            return None

        def at_scores(bound: Term) -> Term:
            batch, runs = bound.dims
            if runs == 1:
                return Term(writer.side(Labelled(bound.node, order)))
            spread = bound.repeat(2, MOST_ROWS).reshape((batch, runs * MOST_ROWS)).slice(1, 0, rows)
            return Term(writer.side(Labelled(spread.node, order + roles.rows)))

        position = Term(writer.side(Labelled(Term.iota([size_of(along)], 0).node, along)))
        return (position >= at_scores(first)) & (position < at_scores(end))

    def _of_queries(self, roles: Roles) -> list[Term]:
        """Bounds on the keys, for each batch and run of queries."""
        rows = roles.rows if among(roles.rows, self.first.order) else ()
        runs, bounds = ceil_div(size_of(rows), MOST_ROWS), []
        for array, op, neutral in ((self.first, Op.MINIMUM, size_of(self.columns)), (self.end, Op.MAXIMUM, 0)):
            each = Term(array.arranged(among(roles.batch, array.order), rows))
            if rows:
                padded = build.pad_along(each.node, each.lift(neutral).node, 1, high=runs * MOST_ROWS - size_of(rows))
                each = Term(padded).reshape((each.dims[0], runs, MOST_ROWS)).reduce(op, neutral, [2])
            bounds.append(each)
        return bounds

    def _of_keys(self, roles: Roles, queries: Order) -> list[Term]:
        """Bounds on the queries, for each batch and run of keys."""
        batch, length = among(roles.batch, self.first.order), size_of(roles.rows)
        parts, runs = size_of(self.columns) // length, ceil_div(length, MOST_ROWS)  # Keys may be split for the batch.
        dims = size_of(batch), parts, runs, size_of(queries)
        first, end = (Term(x.arranged(batch, queries)).broadcast(dims, (0, 3)) for x in (self.first, self.end))
        start = Term.iota(dims, 1) * length + Term.iota(dims, 2) * MOST_ROWS
        return [x.reshape((dims[0] * parts, runs)) for x in _span((first < start + MOST_ROWS) & (end > start), 3)]


def find_spans(scores: Scores, roles: Roles, target: Target) -> Spans | None:
    """None unless the mask depends on data, and a summary may pay. The roles are those of the softmax's kernel."""
    chain, columns = _masking_chain(scores), among(scores.order, scores.maximum.columns)
    sides = [side for node in chain for side in scores.sides(node)]
    order = among(scores.order, (axis for side in sides for axis in side.order))
    recipe = post_order((side.node for side in sides), lambda x: x.operands if x.op.kind in POINTWISE else ())
    data = [x for x in recipe if x.op.kind not in POINTWISE and x.op not in (Op.IOTA, Op.CONSTANT)]
    tables = [x for x in recipe if x.op is Op.CONSTANT and x.shape.size >= size_of(columns)]
    if not (data or tables) or not set(columns) <= set(order) or not _may_pay(scores, roles, order, target):
        return None

    rows = without(order, columns)
    masks = _masks(scores, chain, rows, columns)
    first, end = _span(~(masks <= MASKING_FILL), 1)
    # It takes a logit far above the level of the fill to leave the masked ones no weight.
    is_empty = ~(masks.reduce(Op.MAXIMUM, -math.inf, [1]) > MASKING_FILL / 2)
    first, end = first.where(~is_empty, 0), end.where(~is_empty, size_of(columns))
    is_uniform = not tables and all(x.shape.size <= size_of(roles.batch) for x in data)
    is_infinite = all(x.op is Op.SELECT and -math.inf in map(constant_of, x.operands) for x in chain if x.op in MASKING)
    named = [Labelled(build.inherit(x.node, scores.maximum.node), rows) for x in (first, end)]
    return Spans(named[0], named[1], columns, is_uniform and is_infinite)


def _may_pay(scores: Scores, roles: Roles, order: Order, target: Target) -> bool:
    slight = target.bytes_per_us * LAUNCH_US
    if size_of(scores.maximum.columns) < FEWEST_TILES * MOST_ROWS:
        return False
    if size_of(roles.rows) < MOST_ROWS:  # In decoding, all that can be saved is the reading of the cache.
        return sum(x.shape.bytes for dot in scores.dots for x in dot.operands) > slight
    return size_of(order) <= max(size_of(scores.order) // LEAST_SHARING, slight)


def _masking_chain(scores: Scores) -> list[Instruction]:
    """What fills, shifts and scales the scores on their way to being logits, from the first that can mask."""
    node, chain = unconverted(scores.maximum.term), []
    while node not in scores.dots:
        own = [i for i, operand in enumerate(node.operands) if operand in scores.arrays]
        is_constant = all(constant_of(side.node) is not None for side in scores.sides(node))
        is_scaling = node.op in (Op.MULTIPLY, Op.MAXIMUM, Op.MINIMUM) or (node.op is Op.DIVIDE and own == [0])
        is_masking = node.op in MASKING and not (node.op is Op.SELECT and own == [0])
        if len(own) != 1 or not (is_masking or (is_scaling and is_constant)):
            break
        chain.append(node)
        node = unconverted(node.operands[own[0]])
    if any(x.op in MASKING for x in scores.behind([node])):
        return []  # It may mask what the chain lets through.
    while chain and chain[-1].op not in MASKING:
        chain.pop()
    return chain[::-1]


def _masks(scores: Scores, chain: list[Instruction], rows: Order, columns: Order) -> Term:
    """The logits that scores of zero would give."""
    value = Term.constant(0, DType.F32).broadcast((size_of(rows), size_of(columns)))
    for node in chain:
        sides = [Term(side.arranged(rows, columns)) for side in scores.sides(node)]
        sides = [side.to(DType.F32) if side.dtype.is_float else side for side in sides]
        first, *others = (value if operand in scores.arrays else sides.pop(0) for operand in node.operands)
        value = first.apply(node.op, *others)
    return value


def _span(is_set: Term, axis: int) -> list[Term]:
    """The first position that is set, and the one after the last."""
    position, length = Term.iota(is_set.dims, axis), is_set.dims[axis]
    first = position.where(is_set, length).reduce(Op.MINIMUM, length, [axis])
    return [first, (position + 1).where(is_set, 0).reduce(Op.MAXIMUM, 0, [axis])]
