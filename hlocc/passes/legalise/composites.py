"""Operations that are written in terms of others."""

from functools import partial

from hlocc.ir import attrs
from hlocc.ir.graph import Instruction, Module
from hlocc.ir.ops import Op
from hlocc.ir.rewrite import Rewrite
from hlocc.options import Options
from hlocc.passes.legalise import batch_norms, dots, pooling, random_numbers
from hlocc.passes.legalise.driver import expand, zeros
from hlocc.passes.legalise.empty import holds_nothing
from hlocc.passes.legalise.linear_algebra.calls import expand_cholesky, expand_triangular_solve
from hlocc.passes.legalise.linear_algebra.solver import Solver
from hlocc.passes.legalise.ragged import ragged_dot
from hlocc.passes.legalise.scans import scan_as_loop
from hlocc.passes.manager import Pass


def _scan(node: Instruction) -> Instruction | None:
    """An associative scan is left for a parallel algorithm, unless some of its arrays are empty."""
    is_full = all(shape.size for x in (node, *node.operands) for shape in x.shape.arrays())
    return None if node.attrs_as(attrs.Scan).is_associative and is_full else scan_as_loop(node)


_EXPANSIONS: dict[Op, Rewrite] = {
    Op.BATCH_NORM_GRAD: batch_norms.gradient,
    Op.BATCH_NORM_INFERENCE: batch_norms.inference,
    Op.BATCH_NORM_TRAINING: batch_norms.training,
    Op.RNG: random_numbers.rng,
    Op.RNG_BIT_GENERATOR: random_numbers.bit_generator,
    Op.SCALED_DOT: dots.scaled_dot,
    Op.SCAN: _scan,
    Op.SELECT_AND_SCATTER: pooling.select_and_scatter,
    Op.TRIANGULAR_SOLVE: expand_triangular_solve,
}


def _expanded(expansion: Rewrite, node: Instruction) -> Instruction | None:
    return zeros(node.shape) if holds_nothing(node.shape) and not node.has_effect else expansion(node)


def expand_composites(module: Module, options: Options) -> Module:
    expansions = _EXPANSIONS | {
        Op.CHOLESKY: partial(expand_cholesky, Solver(options)),
        Op.RAGGED_DOT: partial(ragged_dot, options),
    }
    return expand(module, {op: partial(_expanded, expansion) for op, expansion in expansions.items()})


EXPAND_COMPOSITES = Pass(
    "expand-composites",
    expand_composites,
    "Expands batch norms, linear algebra, random numbers, select-and-scatter, special dots and sequential scans.",
)
