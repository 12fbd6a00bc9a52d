"""Merges dots where the cost model gains by it: those whose time goes into launching and into filling the GPU.

The concatenations that this makes fuse into the dot's loads.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise

from hlocc.ir import build
from hlocc.ir.attrs import Dot
from hlocc.ir.graph import Computation, Instruction, Module, post_order
from hlocc.ir.ops import Op
from hlocc.ir.queries import parts_along
from hlocc.ir.rewrite import map_computations, runs_launches
from hlocc.options import Options
from hlocc.passes.dots import Side, dot_of, sides
from hlocc.passes.driver import Context, apply_rules, rule_in_context
from hlocc.passes.manager import Pass, note_fired
from hlocc.passes.relink import relink
from hlocc.passes.safety import is_regular
from hlocc.tiling.products.pricing import product_us

MAX_PARTS = 8  # Each is a branch in the kernel's loads.


def merge_dots(module: Module, options: Options) -> Module:
    module = apply_rules(module, [sum_of_dots], options)
    for shared in (0, 1):
        module = map_computations(module, partial(_merge_siblings, shared=shared, options=options), runs_launches)
    return module


@rule_in_context(Op.ADD)
def sum_of_dots(node: Instruction, context: Context) -> Instruction | None:
    """`a @ b + c @ d` is one longer sum. Narrow results are left, as each of their dots rounds more than a sum does."""
    first, second = node.operands
    if node.shape.dtype.bits < 32 or first.attrs != second.attrs or first.shape.dims != second.shape.dims:
        return None
    if not all(_is_plain_dot(x) and context.has_one_use(x) for x in node.operands):
        return None
    joined = []
    for a, b in zip(sides(first), sides(second)):
        if not a.contracting or _outline(a, a.contracting[0]) != _outline(b, b.contracting[0]):
            return None
        axis = a.contracting[0]
        parts = [*parts_along(a.operand, axis), *parts_along(b.operand, axis)]
        if len(parts) > MAX_PARTS:
            return None
        joined.append(replace(a, operand=build.concatenate(parts, axis)))
    whole = dot_of(joined[0], joined[1], like=first)
    return whole if _saving_us(node.operands, whole, context.options) > 0 else None


def _merge_siblings(computation: Computation, shared: int, options: Options) -> Computation:
    """Merge the dots whose operand number `shared` is the same."""
    groups = {dot: group for group in _siblings(computation, shared, options) for dot in group}
    if not groups or not is_regular(computation):
        return computation

    def inputs(node: Instruction) -> list[Instruction]:
        return [x for member in groups.get(node, [node]) for x in member.operands + member.after]

    new: dict[Instruction, Instruction] = {}
    for node in post_order([*computation.effects, computation.root], inputs):
        if node not in groups:
            new[node] = relink(node, new)
        elif node not in new:
            new.update(zip(groups[node], _merged([relink(dot, new) for dot in groups[node]], shared)))
            note_fired("dots_sharing_an_operand")
    effects = [new[node] for node in computation.effects]
    return computation.ending_in(new[computation.root], effects)


def _siblings(computation: Computation, shared: int, options: Options) -> list[list[Instruction]]:
    """Groups of dots that can be one.

    A dot's depth is the most dots on any path to it, with a step for each effect too. Dots of one depth do not depend
    on each other, and merging them makes no cycle and reorders no effects.
    """
    dots = {node for node in computation.instructions if node.op is Op.DOT}
    plain = set(filter(_is_plain_dot, dots))
    if len({dot.operands[shared] for dot in plain}) == len(plain):
        return []
    depths: dict[Instruction, int] = {}
    deepest = 0
    candidates: dict[Hashable, list[Instruction]] = defaultdict(list)
    for node in computation.instructions:
        depth = max(map(depths.__getitem__, node.operands + node.after), default=0) + (node in dots)
        depths[node] = deepest + 1 if computation.effects and node.has_effect else depth
        deepest = max(deepest, depths[node])
        if node in plain and (other := sides(node)[1 - shared]).free:
            key = node.operands[shared], node.attrs, node.shape.dtype, _outline(other, other.free[0]), depth
            candidates[key].append(node)
    groups = (like[i : i + MAX_PARTS] for like in candidates.values() for i in range(0, len(like), MAX_PARTS))
    return [group for group in groups if len(group) > 1 and _are_worth_merging(group, shared, options)]


def _are_worth_merging(dots: Sequence[Instruction], shared: int, options: Options) -> bool:
    """A merged result may have to go through memory, where each part would have had an epilogue."""
    whole = _whole(dots, shared)
    return _saving_us(dots, whole, options) > 2 * whole.shape.bytes / options.target.bytes_per_us


def _saving_us(dots: Sequence[Instruction], whole: Instruction, options: Options) -> float:
    return sum(product_us(dot, options) for dot in dots) - product_us(whole, options)


def _whole(dots: Sequence[Instruction], shared: int) -> Instruction:
    halves = list(sides(dots[0]))
    other = halves[1 - shared]
    joined = build.concatenate([dot.operands[1 - shared] for dot in dots], other.free[0])
    halves[1 - shared] = replace(other, operand=joined)
    return dot_of(halves[0], halves[1], like=dots[0])


def _merged(dots: Sequence[Instruction], shared: int) -> list[Instruction]:
    """The results of the dots, as slices of one."""
    whole, axis = _whole(dots, shared), len(sides(dots[0])[0].free) if shared == 0 else 0
    ends = [0, *accumulate(dot.shape.dims[axis] for dot in dots)]
    return [build.inherit(build.slice_along(whole, axis, *span), dot) for dot, span in zip(dots, pairwise(ends))]


def _outline(side: Side, axis: int) -> Hashable:
    """Equal for operands that can be concatenated along an axis."""
    shape = side.operand.shape
    return shape.dtype, shape.dims[:axis], shape.dims[axis + 1 :]


def _is_plain_dot(node: Instruction) -> bool:
    """Batched dots are left: they fill the GPU, and attention is made of them."""
    return node.op is Op.DOT and not node.attrs_as(Dot).lhs_batch_dims and all(x.shape.size for x in node.operands)


MERGE_DOTS = Pass("merge-dots", merge_dots, "Makes one dot of small dots that share an operand or are added together.")
