"""What the optimising passes must leave alone."""

from weakref import WeakKeyDictionary

from hlocc.ir.graph import Computation, Instruction
from hlocc.ir.ops import Kind, Op, ops_of

_CONVERSIONS = {Op.CONVERT, Op.BITCAST_CONVERT, Op.STOCHASTIC_CONVERT}
_KEEPING_PRECISION = (ops_of(Kind.ELEMENTWISE, Kind.REINDEX, Kind.MOVE) | {Op.REDUCE}) - _CONVERSIONS
_UNREPEATABLE = (ops_of(Kind.EFFECT, Kind.COLLECTIVE, Kind.ASYNC) | {Op.RNG}) - {Op.REPLICA_ID, Op.PARTITION_ID}

_regular: WeakKeyDictionary[Computation, bool] = WeakKeyDictionary()
_pure: WeakKeyDictionary[Computation, bool] = WeakKeyDictionary()


def is_regular(computation: Computation) -> bool:
    """Whether it has neither dynamic dimensions nor implicit changes of precision. Legalisation removes both."""
    if computation not in _regular:
        _regular[computation] = not any(map(_is_irregular, computation.instructions))
    return _regular[computation]


def is_pure(node: Instruction) -> bool:
    """Whether running it once, twice or at another time gives the same."""
    if node.op in _UNREPEATABLE or node.has_effect:
        return False
    return not node.calls or all(map(_is_pure_computation, node.calls))


def _is_pure_computation(computation: Computation) -> bool:
    if computation not in _pure:
        _pure[computation] = all(map(is_pure, computation.instructions))
    return _pure[computation]


def _is_irregular(node: Instruction) -> bool:
    if node.shape.elements:
        return any(leaf.dynamic for leaf in node.shape.arrays())
    if node.shape.dynamic or node.op not in _KEEPING_PRECISION:
        return bool(node.shape.dynamic)
    dtypes = {node.shape.dtype}
    for other in (*node.operands, node.calls[0].root) if node.calls else node.operands:
        dtypes.add(other.shape.dtype)
    return len(dtypes) > 1 and sum(dtype.is_float for dtype in dtypes) > 1
