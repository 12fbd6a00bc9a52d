"""Forgets where another compiler had placed things: layouts, copies, sharding domains and control dependencies."""

import re
from collections.abc import Hashable
from functools import cache

from hlocc.ir.graph import Computation, Instruction, Module
from hlocc.ir.ops import Op
from hlocc.ir.rewrite import map_computations, with_shared_callees
from hlocc.ir.shapes import Shape
from hlocc.options import Options
from hlocc.passes.legalise.driver import converted
from hlocc.passes.manager import Pass

_DROPPED = (Op.COPY, Op.DOMAIN)
_LAUNCH_COUNT = re.compile(r'\blaunches="\d+",|,?\blaunches="\d+"')  # Here, every launch is one instruction.
_STALE_HEADER = ("entry_computation_layout", "is_scheduled")


def drop_layouts(module: Module, options: Options) -> Module:
    row_major = cache(Shape.without_layout)
    reducers: dict[Hashable, Computation] = {}  # Dumps have thousands of twins, and each later pass would visit all.

    def drop(computation: Computation) -> Computation:
        new: dict[Instruction, Instruction] = {}
        for node in computation.instructions:
            operands, shape = tuple([new[operand] for operand in node.operands]), row_major(node.shape)
            plain = _without_launch_count(node) if node.extras else node
            if node.op is Op.REDUCE:
                plain = with_shared_callees(plain, reducers)
            if node.op in _DROPPED:
                new[node] = converted(operands[0], shape)
            elif operands == node.operands and shape == node.shape and not node.after:
                new[node] = plain
            else:
                new[node] = plain.replace(operands=operands, shape=shape, after=())
        if all(old is node for old, node in new.items()):
            return computation
        parameters, effects = (map(new.__getitem__, nodes) for nodes in (computation.parameters, computation.effects))
        return Computation.of(computation.name, list(parameters), new[computation.root], effects)

    dropped = map_computations(module, drop)
    header = tuple(pair for pair in module.extras if pair[0] not in _STALE_HEADER)
    return dropped if header == module.extras else dropped.replace(extras=header)


def _without_launch_count(node: Instruction) -> Instruction:
    marks = node.extra("frontend_attributes") or ""
    return node.with_extra("frontend_attributes", _LAUNCH_COUNT.sub("", marks)) if "launches=" in marks else node


DROP_LAYOUTS = Pass(
    "drop-layouts", drop_layouts, "Makes all arrays row-major; removes copies, control dependencies and twin reducers."
)
