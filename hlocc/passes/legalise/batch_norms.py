"""Batch normalisation, computed in at least f32."""

import math

from hlocc.ir import attrs, build
from hlocc.ir.graph import Instruction
from hlocc.ir.ops import Op
from hlocc.ir.term import Term
from hlocc.passes.legalise.types import working_type
from hlocc.support.frozen import frozen


@frozen
class _Features:
    """Goes between whole arrays and vectors with one value for each feature."""

    dims: attrs.Ints
    axis: int
    epsilon: float

    def spread(self, vector: Term) -> Term:
        return vector.broadcast(self.dims, [self.axis])

    def total(self, x: Term) -> Term:
        return x.sum(d for d in range(x.rank) if d != self.axis)

    def average(self, total: Term) -> Term:
        return total / math.prod(size for d, size in enumerate(self.dims) if d != self.axis)

    def inverse_deviation(self, variance: Term) -> Term:
        return (variance + self.epsilon).apply(Op.RSQRT)

    def normalised(self, x: Term, scale: Term, offset: Term, mean: Term, variance: Term) -> Term:
        return (x - self.spread(mean)) * self.spread(scale * self.inverse_deviation(variance)) + self.spread(offset)


def _read(node: Instruction) -> tuple[_Features, list[Term]]:
    a, dtype = node.attrs_as(attrs.BatchNorm), working_type(*(x.shape.dtype for x in node.operands))
    features = _Features(node.operands[0].shape.dims, a.feature_index, a.epsilon)
    return features, [Term(x).to(dtype) for x in node.operands]


def inference(node: Instruction) -> Instruction:
    features, operands = _read(node)
    return features.normalised(*operands).node


def training(node: Instruction) -> Instruction:
    features, (x, scale, offset) = _read(node)
    mean = features.average(features.total(x))
    centred = x - features.spread(mean)
    variance = features.average(features.total(centred * centred))
    return build.tuple_([features.normalised(x, scale, offset, mean, variance).node, mean.node, variance.node])


def gradient(node: Instruction) -> Instruction:
    features, (x, scale, mean, variance, dy) = _read(node)
    spread, average = features.spread, features.average
    inverse = features.inverse_deviation(variance)
    standard = (x - spread(mean)) * spread(inverse)
    d_scale, d_offset = features.total(dy * standard), features.total(dy)
    dx = spread(scale * inverse) * (dy - spread(average(d_offset)) - standard * spread(average(d_scale)))
    return build.tuple_([dx.node, d_scale.node, d_offset.node])
