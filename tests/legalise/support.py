"""What core HLO is, and that legalising keeps a module's meaning."""

import numpy as np

from hlocc.ir.dtypes import DType
from hlocc.ir.ops import Kind, Op
from hlocc.ir.queries import SEED, is_marked
from hlocc.ir.verifier import verify
from hlocc.options import Options
from hlocc.passes.legalise import LEGALISING
from hlocc.passes.legalise.linear_algebra import matrices
from hlocc.passes.manager import run_passes
from hlocc.reference.evaluator import evaluate
from hlocc.syntax.parser import parse_module

GONE = {Op.BITCAST, Op.CALL, Op.COPY, Op.DOMAIN, Op.FUSION}
GONE |= {op for op in Op if op.kind in (Kind.COMPOSITE, Kind.ASYNC)}
GONE |= {op for op in Op if op.kind is Kind.COLLECTIVE and op.spelling.endswith(("-start", "-done"))}
CONVERSIONS = (Op.BITCAST_CONVERT, Op.CONVERT, Op.STOCHASTIC_CONVERT)
TYPE_CHANGING = (*CONVERSIONS, Op.ABS, Op.COMPARE, Op.COMPLEX, Op.IMAG, Op.IS_FINITE, Op.REAL)

REDUCERS = """
add { a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT r = f32[] add(a, b) }
max { a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT r = f32[] maximum(a, b) }
ge { a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT r = pred[] compare(a, b), direction=GE }
lt { a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT r = pred[] compare(a, b), direction=LT }
"""


def nodes(module):
    return [node for computation in module.computations for node in computation.instructions]


def check_core(module):
    for node in nodes(module):
        assert (node.op not in GONE or is_marked(node, SEED)) and not node.after, node
        for leaf in node.shape.arrays():
            assert leaf.layout is None and not leaf.dynamic, node
        if node.shape.is_array and not node.has_effect:
            assert node.shape.size or node.op in (Op.PARAMETER, Op.CONSTANT), node
        if node.op.kind in (Kind.MOVE, Kind.REDUCTION, Kind.CONTRACTION):
            assert all(operand.shape.size for operand in node.operands), node
        if node.op is Op.CONSTANT:
            assert node.shape.is_array, node
        if node.op.kind is Kind.ELEMENTWISE:
            check_elementwise(node)
        if node.op.kind in (Kind.REINDEX, Kind.MOVE):
            assert node.shape.dtype is node.operands[0].shape.dtype, node
        if node.op.kind is Kind.CONTRACTION:
            assert node.operands[0].shape.dtype is node.operands[1].shape.dtype, node
        if node.op is Op.SCAN:
            assert node.attrs.is_associative, node
        if node.op in (Op.REDUCE, Op.REDUCE_WINDOW, Op.SCATTER, Op.SORT):
            check_scalar_code(node)


def check_elementwise(node):
    assert all(operand.shape.dims == node.shape.dims for operand in node.operands), node
    dtypes = {operand.shape.dtype for operand in node.operands[node.op is Op.SELECT :]}
    if node.op is Op.BITCAST_CONVERT:
        assert node.shape.dtype.bits == node.operands[0].shape.dtype.bits, node
    elif node.op not in CONVERSIONS:
        assert len(dtypes if node.op in TYPE_CHANGING else dtypes | {node.shape.dtype}) == 1, node


def check_scalar_code(node):
    (callee,) = node.calls
    for inner in callee.instructions:
        scalar = inner.op.kind in (Kind.SOURCE, Kind.ELEMENTWISE) and inner.shape.is_scalar()
        assert scalar or (inner is callee.root and inner.op is Op.TUPLE), inner
    dtypes = [leaf.dtype for leaf in node.shape.arrays()]
    assert [operand.shape.dtype for operand in node.operands[: len(dtypes)]] == dtypes, node
    taken = [parameter.shape.dtype for parameter in callee.parameters]
    assert taken == ([dtype for dtype in dtypes for _ in range(2)] if node.op is Op.SORT else dtypes * 2), node


def module_of(entry, computations="", header=""):
    module = parse_module(f"HloModule test{header}\n{REDUCERS}\n{computations}\nENTRY main {{\n{entry}\n}}")
    verify(module)
    return module


def legalised(module):
    result = run_passes(module, LEGALISING, Options(), verify_each=True)
    check_core(result)
    assert result.entry.root.shape.compatible(module.entry.root.shape)
    return result


def random_array(shape, generator):
    if shape.dtype is DType.PRED or shape.dtype.is_integer:
        return np.asarray(generator.integers(0, 256, shape.dims) % (2 if shape.dtype is DType.PRED else 256))
    values = generator.uniform(0.25, 2, shape.dims) * generator.choice([-1, 1], shape.dims)
    return np.asarray(values + 1j * generator.normal(size=shape.dims) if shape.dtype.is_complex else values)


def inputs_for(module, given=None):
    """Seeded arrays for the parameters, but for those that `given` holds by name."""
    generator, given = np.random.default_rng(0), given or {}
    return [
        np.asarray(given[p.name] if p.name in given else random_array(leaf, generator)).astype(leaf.dtype.numpy)
        for p in module.entry.parameters
        for leaf in p.shape.arrays()
    ]


def assert_close(got, want, tolerance=0.0):
    assert len(got) == len(want)
    for ours, theirs in zip(got, want):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        if tolerance and ours.dtype.kind not in "biu":
            np.testing.assert_allclose(ours.astype(complex), theirs.astype(complex), rtol=tolerance, atol=tolerance)
        else:
            assert ours.tobytes() == theirs.tobytes(), f"{ours} is not {theirs}"


def assert_legalises(entry, computations="", *, tolerance=0.0, **given):
    """Core HLO comes out, which computes what the reference says that the text does."""
    module = module_of(entry, computations)
    after, inputs = legalised(module), inputs_for(module, given)
    assert_close(evaluate(after, inputs), evaluate(module, inputs), tolerance)
    return after


def shrink_blocks(monkeypatch, block_bytes):
    """So that small matrices take several blocks, panels of two levels and several stages."""
    monkeypatch.setattr(matrices, "BLOCK_BYTES", block_bytes)
    monkeypatch.setattr(matrices, "MIN_PANEL_WIDTH", 2)
    monkeypatch.setattr(matrices, "MIN_STAGE_BLOCKS", 2)
