"""The order of the dimensions of an array that a loop updates slice by slice."""

from collections.abc import Mapping

from hlocc.ir import build
from hlocc.ir.attrs import Dims, Ints, TupleIndex
from hlocc.ir.dimensions import inverse, is_rising
from hlocc.ir.graph import Computation, Instruction
from hlocc.ir.ops import Op
from hlocc.ir.queries import without_reshapes
from hlocc.ir.rewrite import rebuild_from_originals, relinked
from hlocc.ir.shapes import Shape
from hlocc.passes.loops.sinking import SHORTEST_RUN_BYTES, run_bytes, sliced_axis, window_shape
from hlocc.passes.loops.state import WhileLoop
from hlocc.passes.manager import note_fired
from hlocc.passes.simplify.updates import updates_since

SMALLEST_STATE_BYTES = 2**20  # In a smaller array, a strided slice costs less than a launch to transpose it.


def choose_layouts(computation: Computation) -> Computation:
    if Op.WHILE not in computation.ops:
        return computation

    def laid_out(original: Instruction, current: Instruction) -> Instruction | None:
        if original.op is not Op.WHILE or not original.shape.is_tuple or not (loop := WhileLoop.of(original)):
            return None
        users = computation.users
        if original is computation.root or any(user.op is not Op.GET_TUPLE_ELEMENT for user in users[original]):
            return None
        later: dict[int, list[Instruction | None]] = {}  # What uses each element of the result. None is the caller.
        for result in users[original]:
            takers = [*users[result], *[None] * (result is computation.root)]
            later.setdefault(result.attrs_as(TupleIndex).index, []).extend(takers)
        orders = {index: order for index in loop.varying() if (order := _best_order(loop, index, later.get(index, [])))}
        return _with_layouts(current, orders) if orders else None

    return rebuild_from_originals(computation, laid_out)


def _best_order(loop: WhileLoop, index: int, later: list[Instruction | None]) -> Ints | None:
    reads = [read for read, own in loop.reads.items() if own == index and read in loop.body.position]
    steps = updates_since(reads[0], loop.updates[index]) if len(reads) == 1 else []
    axes = set(map(sliced_axis, steps))
    if len(axes) != 1 or (axis := axes.pop()) is None:
        return None
    initial, window = loop.initial[index], window_shape(steps[0])

    def is_contiguous(order: Ints) -> bool:
        shape = _permuted(initial.shape, order)
        return run_bytes(shape, order.index(axis), window.dims[axis]) >= SHORTEST_RUN_BYTES

    match later:
        case [Instruction(Op.TRANSPOSE, _, Dims(order))] if is_contiguous(order):
            is_free = initial.op is Op.BROADCAST or (
                initial.op is Op.TRANSPOSE and initial.attrs == Dims(inverse(order))
            )
            if is_free and is_rising([d for d in order if window.dims[d] != 1]):
                return order  # As it is wanted after the loop.
    own = tuple(range(window.rank))
    axis_first = (axis, *own[:axis], *own[axis + 1 :])
    # Transposes before and after the loop must have a kernel to fuse into.
    is_private = all(user and user.op is not Op.TUPLE for user in later)
    is_private &= without_reshapes(initial).op not in (Op.PARAMETER, Op.GET_TUPLE_ELEMENT)
    is_better = is_contiguous(axis_first) and not is_contiguous(own)
    return axis_first if is_better and is_private and initial.shape.bytes >= SMALLEST_STATE_BYTES else None


def _permuted(shape: Shape, order: Ints) -> Shape:
    return shape.with_dims(shape.dims[d] for d in order)


def _with_layouts(node: Instruction, orders: Mapping[int, Ints]) -> Instruction:
    """The result of a loop that carries some elements transposed."""

    def converted(state: Instruction) -> Instruction:
        parts = enumerate(build.elements(state))
        return build.tuple_(build.transpose(x, orders[i]) if i in orders else x for i, x in parts)

    def restored(state: Instruction) -> Instruction:
        parts = enumerate(build.elements(state))
        return build.tuple_(build.transpose(x, inverse(orders[i])) if i in orders else x for i, x in parts)

    def taking(old: Computation, is_body: bool) -> Computation:
        parameter = build.parameter(0, start.shape, old.parameters[0].name)
        state = restored(parameter)
        views = {state.operands[i]: order for i, order in orders.items()}
        new = {old.parameters[0]: state}
        for inner in old.instructions:
            if inner not in new:
                new[inner] = build.inherit(_through(relinked(inner, new), views), inner)
        root = build.inherit(converted(new[old.root]), old.root) if is_body else new[old.root]
        return Computation.of(old.name, [parameter], root, [new[effect] for effect in old.effects])

    note_fired("lay_out_state")
    start = converted(node.operands[0])
    calls = taking(node.calls[0], is_body=False), taking(node.calls[1], is_body=True)
    return build.inherit(restored(node.replace(operands=(start,), calls=calls, shape=start.shape)), node)


def _through(node: Instruction, views: dict[Instruction, Ints]) -> Instruction:
    """`views` are the transposes that restore such elements. Slices, updates and inner loops work on what is behind."""
    match node:
        case Instruction(Op.GET_TUPLE_ELEMENT, [Instruction(Op.TUPLE, parts)], TupleIndex(index)):
            return parts[index]
        case Instruction(Op.DYNAMIC_SLICE, [view, *starts]) if view in views and len(starts) == node.shape.rank:
            order = views[view]
            taken = build.dynamic_slice(view.operands[0], [starts[d] for d in order], _permuted(node.shape, order).dims)
            return build.transpose(taken, inverse(order))
        case Instruction(Op.DYNAMIC_UPDATE_SLICE, [view, x, *starts]) if view in views and len(starts) == x.shape.rank:
            order = views[view]
            behind = build.dynamic_update_slice(view.operands[0], build.transpose(x, order), [starts[d] for d in order])
            views[updated := build.transpose(behind, inverse(order))] = order
            return updated
        case Instruction(Op.WHILE, [Instruction(Op.TUPLE, parts)]) if not node.has_effect:
            if orders := {i: views[part] for i, part in enumerate(parts) if part in views}:
                return _with_layouts(node, orders)
    return node
