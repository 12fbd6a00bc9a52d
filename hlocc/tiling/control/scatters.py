"""A scatter of a few windows, as selects: each element of the result asks whether a window covers it."""

import math

from hlocc.index.scatters import ScatterOperands, window_dims, window_sizes
from hlocc.ir import build
from hlocc.ir.attrs import Scatter
from hlocc.ir.dtypes import DType
from hlocc.ir.graph import Instruction
from hlocc.ir.ops import Kind, Op
from hlocc.ir.term import Term

MOST_WINDOWS = 8


def scatter_obstacle(node: Instruction) -> str | None:
    if node.shape.is_tuple:
        return f"'{node.name}' scatters into several arrays"
    if (windows := math.prod(_window_counts(node).values())) > MOST_WINDOWS:
        return f"'{node.name}' scatters {windows} windows, which may overlap"
    if any(1 < size < whole for size, whole in zip(window_sizes(node), node.shape.dims)):
        return f"'{node.name}' scatters parts of rows"
    if any(x.op.kind is not Kind.ELEMENTWISE and x.operands for x in node.calls[0].instructions):
        return f"'{node.name}' combines by more than elementwise operations"
    return None


def _window_counts(node: Instruction) -> dict[int, int]:
    """The dimensions of the indices that tell apart the windows of one batch, with their sizes."""
    numbers, dims = node.attrs_as(Scatter), node.operands[1].shape.dims
    others = (numbers.index_vector_dim, *numbers.scatter_indices_batching_dims)
    return {d: size for d, size in enumerate(dims) if d not in others}


def scatter_as_selects(node: Instruction) -> Instruction:
    numbers, counts = node.attrs_as(Scatter), _window_counts(node)
    (target,), indices, (updates,) = ScatterOperands.of(node)
    of_indices = [d for d in range(indices.shape.rank) if d != numbers.index_vector_dim]
    of_updates = dict(zip(of_indices, (d for d in range(updates.shape.rank) if d not in numbers.update_window_dims)))
    # Where dimensions of the indices and of the updates go in the result.
    batches = dict(zip(numbers.scatter_indices_batching_dims, numbers.input_batching_dims))
    spread = {of_updates[d]: to for d, to in batches.items()} | {d: to for to, d in window_dims(node).items()}
    result, dims = Term(target), node.shape.dims
    for window in range(math.prod(counts.values())):
        place = {}
        for d, count in reversed(counts.items()):
            window, place[d] = divmod(window, count)
        covered = Term.constant(True, DType.PRED).broadcast(dims)
        for d, size in enumerate(window_sizes(node)):
            if d in numbers.scatter_dims_to_operand_dims:
                component = {numbers.index_vector_dim: numbers.scatter_dims_to_operand_dims.index(d)}
                start = _spread(Term(indices), place | component, batches, dims)
                start = start if start.dtype.bits >= 32 else start.to(DType.S32)
                covered &= start.equals(0 if size == dims[d] else Term.iota(dims, d, start.dtype))
            elif size < dims[d] and d not in numbers.input_batching_dims:
                covered &= Term.iota(dims, d).equals(0)
        update = _spread(Term(updates), {of_updates[d]: i for d, i in place.items()}, spread, dims)
        result = _combined(node, result, update).where(covered, result)
    return result.node


def _spread(x: Term, fixed: dict[int, int], moves: dict[int, int], dims: tuple[int, ...]) -> Term:
    """One position of some dimensions, with the others moved to their places among `dims`."""
    for d, position in fixed.items():
        x = x.slice(d, position, position + 1) if d < x.rank else x
    kept = [d for d in range(x.rank) if x.dims[d] > 1]
    order = sorted(range(len(kept)), key=lambda i: moves[kept[i]])
    return x.reshape(x.dims[d] for d in kept).transpose(order).broadcast(dims, sorted(moves[d] for d in kept))


def _combined(node: Instruction, old: Term, update: Term) -> Term:
    (combiner,) = node.calls
    new = dict(zip(combiner.parameters, (old.node, update.node)))
    for inner in combiner.instructions:
        if inner.op is Op.CONSTANT:
            new[inner] = build.broadcast(inner, old.dims, ())
        elif inner not in new:
            shape = old.node.shape.with_dtype(inner.shape.dtype)
            new[inner] = inner.replace(operands=tuple(new[x] for x in inner.operands), shape=shape)
    return Term(new[combiner.root])
