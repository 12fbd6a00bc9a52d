"""Finds attention however it is spelt, and gives it kernels that never write the scores."""

from collections.abc import Collection, Mapping

from hlocc.ir.graph import Computation, Instruction, Module, post_order
from hlocc.ir.rewrite import map_computations, relinked, runs_launches
from hlocc.options import Options
from hlocc.passes.attention.axes import Mismatch, TooCoarse, fresh, joined
from hlocc.passes.attention.logsumexp import online_logsumexp
from hlocc.passes.attention.rewrite import Rewriter
from hlocc.passes.attention.scores import Scores, derived_from_dots, is_maximum
from hlocc.passes.manager import Pass, note_fired


def fuse_attention(module: Module, options: Options) -> Module:
    """It keeps scores in f32, normalises last, and takes the backward pass's row sums from the output."""

    def fused(computation: Computation) -> Computation:
        derived = derived_from_dots(computation)
        replacements: dict[Instruction, Instruction] = {}
        for node in computation.instructions:
            if not (is_maximum(node) and node.operands[0] in derived):
                continue
            if found := _rewrite(computation, derived, node, options):
                note_fired("attention")
            elif found := online_logsumexp(computation, node):
                note_fired("logsumexp")
            replacements |= found
        return _substituted(computation, replacements) if replacements else computation

    return map_computations(module, fused, runs_launches)


def _rewrite(
    computation: Computation, derived: Collection[Instruction], maximum: Instruction, options: Options
) -> dict[Instruction, Instruction]:
    order = fresh(*maximum.operands[0].shape.dims)
    while True:
        try:
            return Rewriter(Scores(computation, derived, maximum, order), options).rewrite()
        except Mismatch:
            return {}
        except TooCoarse as cut:
            if cut.axis not in order:
                return {}
            order = joined(fresh(cut.outer, x.size // cut.outer) if x is cut.axis else (x,) for x in order)


def _substituted(computation: Computation, replacements: Mapping[Instruction, Instruction]) -> Computation:
    def needs(node: Instruction) -> tuple[Instruction, ...]:
        return (replacements[node],) if node in replacements else node.operands + node.after

    new: dict[Instruction, Instruction] = {}
    for node in post_order([*computation.effects, computation.root], needs):
        if not all(need in new for need in needs(node)):
            return computation  # Two attentions feed each other, so their sinks cannot share kernels.
        new[node] = new[replacements[node]] if node in replacements else relinked(node, new)
    effects = [new[effect] for effect in computation.effects]
    return computation.ending_in(new[computation.root], effects)


ATTENTION = Pass("attention", fuse_attention, "Give attention, forward and backward, kernels that keep no scores")
