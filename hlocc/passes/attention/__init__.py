"""Finds attention however it is spelt, and gives it kernels that never write the scores."""

from collections.abc import Collection, Hashable, Mapping

from hlocc.index.folds import fold_size
from hlocc.ir.attrs import Dot
from hlocc.ir.graph import Computation, Instruction, Module, post_order
from hlocc.ir.ops import Op
from hlocc.ir.queries import operation_key, with_reason_outside
from hlocc.ir.rewrite import map_computations, relinked, runs_launches
from hlocc.options import Options
from hlocc.passes.attention.axes import Mismatch, TooCoarse, fresh, joined
from hlocc.passes.attention.extra_logits import split_off_extra_logits
from hlocc.passes.attention.logsumexp import online_logsumexp
from hlocc.passes.attention.plain_products import as_multiplications
from hlocc.passes.attention.rewrite import Rewriter
from hlocc.passes.attention.scores import Scores, derived_from_dots, is_maximum
from hlocc.passes.manager import Pass, note_fired


def fuse_attention(module: Module, options: Options) -> Module:
    """It keeps scores in f32, normalises last, and takes the backward pass's row sums from the output."""

    def fused(computation: Computation) -> Computation:
        derived = derived_from_dots(computation)
        result, count = _fused(computation, derived, options)
        respelt = computation
        for respell in (as_multiplications, split_off_extra_logits):
            if replacements := respell(respelt, derived):
                respelt = _substituted(respelt, replacements)
                derived = derived_from_dots(respelt)
        if respelt is not computation:
            other, more = _fused(respelt, derived, options)
            return other if more > count else result  # Only fused attention is free to round so.
        return result

    return map_computations(module, fused, runs_launches)


def _fused(computation: Computation, derived: Collection[Instruction], options: Options) -> tuple[Computation, int]:
    """And how many softmaxes were."""
    replacements: dict[Instruction, Instruction] = {}
    count = 0
    for node in computation.instructions:
        if not (is_maximum(node) and node.operands[0] in derived):
            continue
        try:
            replacements |= _rewrite(computation, derived, node, options)
            note_fired("attention")
            count += 1
        except Mismatch as mismatch:
            if found := online_logsumexp(computation, node):
                note_fired("logsumexp")
            elif _looks_like_attention(computation, derived, node):
                found = {node: with_reason_outside(node, str(mismatch))}
            replacements |= found
    return _substituted(computation, replacements) if replacements else computation, count


def _looks_like_attention(computation: Computation, derived: Collection[Instruction], maximum: Instruction) -> bool:
    """Whether its logits go on to a product that folds as many of them as it does."""

    def users(node: Instruction) -> list[Instruction]:
        is_passed_on = node is maximum.operands[0] or node.op is not Op.DOT
        return [user for user in computation.users[node] if user in derived] if is_passed_on else []

    later = post_order(maximum.operands[:1], users)[:-1]
    has_heads = [node for node in later if node.op is Op.DOT and node.attrs_as(Dot).lhs_batch_dims]
    return any(node.op is Op.EXP for node in later) and fold_size(maximum) in map(fold_size, has_heads)


def _rewrite(
    computation: Computation, derived: Collection[Instruction], maximum: Instruction, options: Options
) -> dict[Instruction, Instruction]:
    order = fresh(*maximum.operands[0].shape.dims)
    while True:
        try:
            return Rewriter(Scores(computation, derived, maximum, order), options).rewrite()
        except TooCoarse as cut:
            if cut.axis not in order:
                raise Mismatch("a reshape mixes its axes") from None
            order = joined(fresh(cut.outer, x.size // cut.outer) if x is cut.axis else (x,) for x in order)


def _substituted(computation: Computation, replacements: Mapping[Instruction, Instruction]) -> Computation:
    def needs(node: Instruction) -> tuple[Instruction, ...]:
        return (replacements[node],) if node in replacements else node.operands + node.after

    new: dict[Instruction, Instruction] = {}
    made: dict[Hashable, Instruction] = {}  # Kernels and layers that share a mask share what is worked out from it.
    for node in post_order([*computation.effects, computation.root], needs):
        if not all(need in new for need in needs(node)):
            return computation  # Two attentions feed each other, so their sinks cannot share kernels.
        new[node] = new[replacements[node]] if node in replacements else relinked(node, new)
        if node not in computation.position and node.op is not Op.FUSION:
            new[node] = made.setdefault((operation_key(node), new[node].operands), new[node])
    effects = [new[effect] for effect in computation.effects]
    return computation.ending_in(new[computation.root], effects)


ATTENTION = Pass("attention", fuse_attention, "Give attention, forward and backward, kernels that keep no scores")
