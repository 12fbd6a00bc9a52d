"""Comparisons of positions and of integers that hold for a whole block, as inequalities on indices."""

import math
from functools import cache

from hlocc.index.expr import ZERO, Expr, Level, Lookup, digits_of, unguarded
from hlocc.index.moves import Access, alternatives
from hlocc.ir.attrs import Comparison, Iota
from hlocc.ir.graph import Instruction
from hlocc.ir.ops import Kind, Op
from hlocc.ir.queries import constant_of
from hlocc.support.frozen import frozen
from hlocc.tiling.region import Region


@frozen
class Inequality:
    """A comparison of integers can have the given outcome only where the margin is not negative."""

    comparison: Access
    outcome: bool
    margin: Expr
    exact: bool  # Whether this comparison has that outcome everywhere else. It need not, if its sums can overflow.


def _limits(node: Instruction) -> tuple[int, int]:
    dtype = node.shape.dtype
    lowest = -(1 << dtype.bits - 1) if dtype.is_signed else 0
    return lowest, lowest + (1 << dtype.bits) - 1


class Comparisons:
    def __init__(self, region: Region) -> None:
        self.region, self.integer = region, cache(self._integer)

    def operation(self, access: Access) -> tuple[Op | None, Access, list[Access]]:
        """The operation behind any views, with its operands if it is elementwise. An input has no operation."""
        while access.node in self.region and access.node.op.kind is Kind.REINDEX:
            (access,) = alternatives(access.node, access.at)
        if access.node not in self.region:
            return None, access, []
        operands = access.node.operands if access.node.op.kind is Kind.ELEMENTWISE else ()
        return access.node.op, access, [Access(operand, access.at) for operand in operands]

    def constant(self, access: Access) -> float:
        """NaN if it is not one."""
        op, access, _ = self.operation(access)
        value = constant_of(access.node) if op is Op.CONSTANT else None
        return math.nan if value is None else value

    def inequality(self, comparison: Access, a: Access, b: Access, *, outcome: bool) -> Inequality | None:
        direction = comparison.node.attrs_as(Comparison).direction
        if direction in ("EQ", "NE"):
            return None
        small, large = map(self.integer, (a, b) if (direction[0] == "L") == outcome else (b, a))
        if small is None or large is None:
            return None
        # A sum that overflows can only fail a test that it should pass, if it is on the right side.
        lowest, highest = _limits(a.node)
        if small.hi > highest or large.lo < lowest:
            return None
        is_strict = (direction[1] == "T") == outcome
        is_exact = small.lo >= lowest and large.hi <= highest
        return Inequality(comparison, outcome, large - small - is_strict, is_exact)

    def _integer(self, access: Access) -> Expr | None:
        """An integer element as an index expression, which is right but for overflow."""
        op, access, operands = self.operation(access)
        node, at, _ = access
        if not node.shape.dtype.is_integer:
            return None
        lowest, highest = _limits(node)
        if op is Op.CONSTANT:
            return ZERO + int(value) if abs(value := self.constant(access)) <= 2**32 else None
        if op is Op.IOTA:
            return unguarded(at[node.attrs_as(Iota).iota_dimension])
        match op, [self.integer(operand) for operand in operands]:
            case Op.ADD, [Expr() as a, Expr() as b]:
                return a + b
            case Op.SUBTRACT, [Expr() as a, Expr() as b]:
                return a - b
            case Op.NEGATE, [Expr() as a]:
                return a * -1
            case Op.MULTIPLY, [Expr() as a, Expr() as b] if not b.terms and abs(b.constant) * (a.hi - a.lo) < 2**40:
                return a * b.constant
            case Op.CONVERT, [Expr() as a] if (inner := _limits(node.operands[0]))[0] <= a.lo and a.hi <= inner[1]:
                return a
        at = tuple(i if all(x.level is Level.BLOCK for x in i.digits) else unguarded(i) for i in at)
        is_uniform = all(digit.level is Level.BLOCK for digit in digits_of(at))
        return Lookup.of(node, at, lowest, highest).expr if is_uniform and node.shape.dtype.bits <= 32 else None
