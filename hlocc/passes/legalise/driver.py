"""Applying a table of expansions to every instruction of a module, once."""

from collections.abc import Mapping

import numpy as np

from hlocc.ir import build
from hlocc.ir.graph import Computation, Instruction, Module
from hlocc.ir.ops import Op, OpTable
from hlocc.ir.rewrite import Rewrite, map_computations, rebuild
from hlocc.ir.shapes import Shape
from hlocc.passes.manager import Pass, note_fired

Expansions = OpTable[Rewrite]


def expanding(name: str, expansions: Mapping[Op, Rewrite], summary: str) -> Pass:
    return Pass(name, lambda module, options: expand(module, expansions), summary)


def expand(module: Module, expansions: Mapping[Op, Rewrite]) -> Module:
    """An expansion may work in any type: its result is converted to the declared one, and takes the old labels."""

    def rewrite(node: Instruction) -> Instruction | None:
        expansion = expansions.get(node.op)
        if expansion is None or (replacement := expansion(node)) is None:
            return None
        note_fired(str(node.op))
        return build.inherit(converted(replacement, node.shape), node)

    def expanded(computation: Computation) -> Computation:
        return computation if computation.ops.isdisjoint(expansions) else rebuild(computation, rewrite)

    return map_computations(module, expanded)


def converted(value: Instruction, shape: Shape) -> Instruction:
    """The value with the shape's element types."""
    if value.shape.compatible(shape):
        return value
    if shape.is_tuple:
        return build.tuple_(map(converted, build.elements(value), shape.elements))
    return build.convert(value, shape.dtype)


def zeros(shape: Shape) -> Instruction:
    """Zeros of any shape, with a fresh token for each token."""
    if shape.is_tuple:
        return build.tuple_(map(zeros, shape.elements))
    if not shape.is_array:
        return build.token()
    return build.full(0, shape) if shape.size else build.constant(np.empty(shape.dims), shape.dtype)


def packed_like(shape: Shape, parts: list[Instruction]) -> Instruction:
    """The parts as a tuple if the shape is one, else the only part."""
    return build.tuple_(parts) if shape.is_tuple else parts[0]
