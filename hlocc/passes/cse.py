"""Common subexpression elimination."""

from collections.abc import Hashable

from hlocc.ir.graph import Computation, Instruction, Module
from hlocc.ir.ops import Kind, Op
from hlocc.ir.queries import operation_key
from hlocc.ir.rewrite import map_computations, rebuild, with_shared_callees
from hlocc.options import Options
from hlocc.passes.manager import Pass, note_fired
from hlocc.passes.safety import is_pure

_SYMMETRIC = (Op.ADD, Op.MULTIPLY, Op.AND, Op.OR, Op.XOR)
_APPLYING_TO_SCALARS = (Kind.REDUCTION, Kind.ALGORITHM)


def eliminate_common(module: Module, options: Options) -> Module:
    reducers: dict[Hashable, Computation] = {}

    def deduplicate(computation: Computation) -> Computation:
        first: dict[Hashable, Instruction] = {}

        def earlier_twin(node: Instruction) -> Instruction | None:
            # Two barriers on one value are there to keep two computations of the same thing apart.
            if node.after or node.op is Op.OPT_BARRIER or not is_pure(node):
                return None
            if node.calls and node.op.kind in _APPLYING_TO_SCALARS:
                node = with_shared_callees(node, reducers)
            operands = frozenset(node.operands) if node.op in _SYMMETRIC else node.operands
            twin = first.setdefault((operation_key(node), operands), node)
            if twin is not node:
                note_fired(str(node.op))
            return twin

        return rebuild(computation, earlier_twin)

    return map_computations(module, deduplicate)


CSE = Pass("cse", eliminate_common, "Computes equal values once, and shares equal reducers.")
