"""Recognises attention in the one spelling that the attention pass gives it.

Scores are [batch, row, column]. They come from dots, go through elementwise operations, and end in totals over the
columns: further dots, sums and perhaps a maximum. The forward pass and each half of the backward pass have this form.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from hlocc.ir.attrs import Dims, Dot
from hlocc.ir.dtypes import DType
from hlocc.ir.graph import Instruction
from hlocc.ir.ops import Kind, Op
from hlocc.ir.queries import reducer_op, scalar_constant
from hlocc.support.frozen import frozen
from hlocc.tiling.region import Region
from hlocc.tiling.schedule import Refusal

SCORING = Dot((0,), (2,), (0,), (2,))  # [batch, row, depth] by [batch, column, depth]
MIXING = Dot((0,), (2,), (0,), (1,))  # [batch, row, column] by [batch, column, width]
COLUMNS = Dims((2,))


@frozen
class Softmax:
    """`exp(logits - maximum)`, to which all totals are proportional. So they can follow a running maximum."""

    maximum: Instruction
    exp: Instruction
    lowest: float  # Where the maximum starts.

    @property
    def logits(self) -> Instruction:
        return self.maximum.operands[0]


@frozen
class Chain:
    scores: tuple[Instruction, ...]
    weights: tuple[Instruction, ...]  # All that is computed from the scores, element by element.
    products: tuple[Instruction, ...]
    sums: tuple[Instruction, ...]
    softmax: Softmax | None

    @property
    def dims(self) -> tuple[int, ...]:
        return self.scores[0].shape.dims

    @property
    def statistics(self) -> tuple[Instruction, ...]:
        return (self.softmax.maximum, *self.sums) if self.softmax else self.sums

    @property
    def totals(self) -> tuple[Instruction, ...]:
        return *self.products, *self.statistics


def constant_of(node: Instruction) -> float | None:
    value = scalar_constant(node)
    return None if value is None or node.shape.dtype.is_complex else float(value)


def find_chain(region: Region, roots: Sequence[Instruction]) -> Chain | None:
    """The first one that the roots need."""
    if not any(node.op is Op.EXP for node in region.nodes):
        return None
    origins: dict[Instruction, frozenset[Instruction]] = {}  # The dots that each array of scores comes from.
    totals = []
    for node in region.behind(roots):
        if node not in region:
            continue
        if _is_dot(node, SCORING):
            origins[node] = frozenset([node])
        elif node.op.kind is Kind.ELEMENTWISE and node.any_operand(origins.__contains__):
            origins[node] = frozenset().union(*(origins.get(operand, ()) for operand in node.operands))
        elif (_is_dot(node, MIXING) or _folds_columns(node)) and node.operands[0] in origins:
            totals.append(node)
    if not totals:
        return None
    dots = origins[totals[0].operands[0]]
    for total in totals * 2:  # One may link two others.
        if dots & origins[total.operands[0]]:
            dots |= origins[total.operands[0]]
    totals = [total for total in totals if origins[total.operands[0]] <= dots]
    weights = tuple(node for node in origins if origins[node] <= dots and node not in dots)
    if not any(node.op is Op.EXP for node in weights):
        return None
    products = tuple(total for total in totals if total.op is Op.DOT)
    sums = tuple(total for total in totals if total.op is Op.REDUCE and reducer_op(total.calls[0]) is Op.ADD)
    chain = Chain(tuple(node for node in origins if node in dots), weights, products, sums, None)
    maxima = [total for total in totals if total not in chain.totals]
    if maxima:
        chain = replace(chain, softmax=_softmax(chain, maxima[0]))
    _check_independence(region, chain, totals)
    return chain


def _is_dot(node: Instruction, numbers: Dot) -> bool:
    if node.op is not Op.DOT or node.shape.dtype is not DType.F32 or node.any_operand(lambda x: x.shape.rank != 3):
        return False
    return replace(node.attrs_as(Dot), operand_precision=(), algorithm="") == numbers


def _folds_columns(node: Instruction) -> bool:
    if node.op is not Op.REDUCE or node.attrs != COLUMNS or node.shape.dtype is not DType.F32:
        return False
    op, start = reducer_op(node.calls[0]), constant_of(node.operands[1])
    return start is not None and (start == 0 if op is Op.ADD else op is Op.MAXIMUM and math.isfinite(start))


def _softmax(chain: Chain, maximum: Instruction) -> Softmax:
    def is_shifted(node: Instruction) -> bool:
        if node.op is not Op.SUBTRACT or node.operands[0] is not maximum.operands[0]:
            return False
        shift = node.operands[1]
        return shift.op is Op.BROADCAST and shift.operands[0] is maximum and shift.attrs == Dims((0, 1))

    exp = next((node for node in chain.weights if node.op is Op.EXP and is_shifted(node.operands[0])), None)
    if exp is None:
        raise Refusal(f"'{maximum.name}' is not the maximum of a softmax")
    return Softmax(maximum, exp, float(constant_of(maximum.operands[1]) or 0))


def _check_independence(region: Region, chain: Chain, totals: Sequence[Instruction]) -> None:
    """No term may need a finished total, but for the factor that a running maximum changes."""
    late = set(totals)
    proportional = {chain.softmax.exp} if chain.softmax else set()
    for node in region.behind(totals):
        needs = [i for i, operand in enumerate(node.operands) if operand in late and node in region]
        if needs:
            late.add(node)
        scales = node.op in (Op.CONVERT, Op.MULTIPLY) or (node.op is Op.DIVIDE and needs == [0])
        if scales and len(needs) == 1 and node.operands[needs[0]] in proportional:
            proportional.add(node)
    for total in totals:
        term, other = total.operands
        is_summed = chain.softmax and total is not chain.softmax.maximum
        if other in late or (term not in proportional if is_summed else term in late):
            raise Refusal(f"'{total.name}' needs a whole row of scores before it can start")
