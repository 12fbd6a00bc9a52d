"""A few dozen random modules, and the checks that the fuzzer can fail."""

import ml_dtypes
import numpy as np
import pytest

from hlocc.ir.ops import Op
from hlocc.ir.printer import format_module
from hlocc.ir.rewrite import map_computations, rebuild
from hlocc.options import Options
from hlocc.passes import pipeline
from hlocc.passes.manager import Pass
from tests.fuzz.generator import Case, generate
from tests.fuzz.modules import allowed_results, check, options_for, product_trial, report, tightness
from tests.reference.support import module_of, normal, reducer
from tests.support import graph_of

SEEDS = range(30)


@pytest.mark.parametrize("seed", SEEDS)
def test_random_module(seed):
    case, options = generate(seed), options_for(seed)
    finding = check(case, options)
    assert finding is None, report(seed, case, options, finding)


@pytest.mark.parametrize("seed", range(16))
def test_random_composition_of_products(seed):
    case, options = product_trial(seed)
    finding = check(case, options)
    assert finding is None, report(seed, case, options, finding)


def test_a_seed_gives_one_case():
    first, second = generate(3), generate(3)
    assert format_module(first.module) == format_module(second.module)
    assert [x.tobytes() for x in first.arrays] == [x.tobytes() for x in second.arrays]


def test_most_elements_must_be_exact():
    first, *rest = (tightness(generate(seed)) for seed in SEEDS)
    counts = sum(rest, first)
    assert counts["exact"] > 0.6 * counts.total()
    assert counts["free"] < 0.02 * counts.total()


def allowed(body, *arrays):
    (result,) = allowed_results(Case(module_of(body, arrays, reducer("sum", "f32", "add")), arrays))
    return result


SUM = "z = f32[] constant(0)\n r = f32[] reduce(p0, z), dimensions={0}, to_apply=sum"
DOT = "r = f32[] dot(p0, p0), lhs_contracting_dims={0}, rhs_contracting_dims={0}"


def test_a_sum_may_run_in_any_order_and_no_further():
    x = normal(100)
    result = allowed(SUM, x)
    assert all(result.allows(np.cumsum(order)[-1]) for order in (x, x[::-1], np.sort(x)))
    assert not result.allows(x[1:].sum())
    assert allowed(SUM, np.float32([3, -1, 4])).known


def test_tf32_is_allowed_only_at_default_precision():
    x, rounded = np.float32([1 + 2**-12]), np.float32(1)
    assert allowed(DOT, x).allows(rounded)
    assert not allowed(DOT + ", operand_precision={highest,highest}", x).allows(rounded)


def test_excess_precision_is_not_allowed():
    x = np.array([1, 2**-9], ml_dtypes.bfloat16)
    result = allowed("a = bf16[2] reverse(p0), dimensions={0}\n b = bf16[2] add(p0, a)\n r = f32[2] convert(b)", x)
    assert result.allows(np.float32([1, 1 + 2**-9])).tolist() == [True, False]


def test_a_comparison_that_could_go_either_way_is_free():
    result = allowed(
        "e = f32[2] exponential(p0)\n r = pred[2] compare(e, p1), direction=LT", *np.float32([[1, 1], [np.e, 3]])
    )
    assert result.free.tolist() == [True, False]


def test_a_shrunk_case_may_have_a_tuple_as_input():
    module = graph_of("t = (s32[2], (s32[])) parameter(0)\n r = (s32[]) get-tuple-element(t), index=1")
    (result,) = allowed_results(Case(module, [np.int32([1, 2]), np.int32(3)]))
    assert result.known and result.low == 3


def test_a_wrong_pass_is_found_and_shrunk(monkeypatch):
    def swap(node):
        return node.replace(operands=node.operands[::-1]) if node.op is Op.SUBTRACT else None

    wrong = Pass("wrong", lambda module, _: map_computations(module, lambda c: rebuild(c, swap)), "")
    monkeypatch.setattr(pipeline, "OPTIMISING", (wrong,))
    body = "a = s32[3] multiply(p0, p0)\n b = s32[3] subtract(a, p0)\n c = s32[3] add(b, a)\n r = s32[3] negate(c)"
    arrays = [np.int32([2, 3, 4])]
    case = Case(module_of(body, arrays), arrays)
    finding = check(case, Options())
    assert finding.kind == "optimised: wrong result"
    text = report(7, case, Options(), finding)
    assert text.startswith("seed 7 ")
    assert [op for op in ("multiply(", "subtract(", "add(", "negate(") if op in text] == ["subtract("]
