"""`hlocc check` follows each NaN and infinity to the results, element by element."""

import inspect
import re
from pathlib import Path

import numpy as np
import pytest

from hlocc.ir import build
from hlocc.ir.graph import Instruction
from hlocc.ir.ops import Op
from hlocc.ir.rewrite import instantiate
from hlocc.tools.arrays import read_in_order
from hlocc.tools.check.cases import Case
from hlocc.tools.check.nonfinite import nonfinite_findings
from tests.cli.test_check import REDUCERS, inject, written
from tests.support import SHARED, graph_of, needs_shared

# Both are f32[2,3]. `first` has an infinity at [0,0], and `second` one at [1,2].
TWO_MAKERS = """x = f32[2,3] parameter(0)  y = f32[2,3] parameter(1)
  first = f32[2,3] rsqrt(x)  second = f32[2,3] rsqrt(y)  both = f32[2,3] add(first, second)
  zero = f32[] constant(0)  one = s32[] constant(1)"""
X, Y = np.float32([[0, 1, 1], [1, 1, 1]]), np.float32([[1, 1, 1], [1, 1, 0]])
SCATTER = "update_window_dims={1}, inserted_window_dims={0}, scatter_dims_to_operand_dims={0}, index_vector_dim=1"
SET = "set { a = f32[] parameter(0)  ROOT b = f32[] parameter(1) }"
LAST_ROW = "ROOT r = f32[1,3] slice(t), slice={[1:2], [0:3]}"


@pytest.mark.parametrize(
    ("tail", "reaching"),
    [
        ("ROOT t = f32[2,3] negate(both)", ["first", "second"]),
        ("ROOT t = f32[2,3] tanh(both)", []),
        (f"t = f32[2,3] reverse(both), dimensions={{0}}  {LAST_ROW}", ["first"]),
        ("ROOT t = f32[1,2] dynamic-slice(both, one, one), dynamic_slice_sizes={1,2}", ["second"]),
        (
            "u = f32[1,2] slice(x), slice={[0:1], [0:2]}  ROOT t = f32[2,3] dynamic-update-slice(both, u, one, one)",
            ["first"],
        ),
        ("ROOT t = f32[2,3] pad(both, zero), padding=0_0x-1_1", ["second"]),
        (f"t = f32[4,3] concatenate(second, first), dimensions={{0}}  {LAST_ROW}", ["second"]),
        (
            """i = s32[1] constant({1})  ROOT t = f32[1,3] gather(both, i), offset_dims={1}, collapsed_slice_dims={0},
              start_index_map={0}, index_vector_dim=1, slice_sizes={1,3}""",
            ["second"],
        ),
        ("p = pred[2,3] compare(x, y), direction=GT  ROOT t = f32[2,3] select(p, both, x)", ["second"]),
        (
            "s = f32[3] reduce(both, zero), dimensions={0}, to_apply=sum  ROOT t = f32[2] slice(s), slice={[1:3]}",
            ["second"],
        ),
        (
            """low = f32[2,3] negate(first)  m = f32[2,3] add(low, second)
              ROOT t = f32[] reduce(m, zero), dimensions={0,1}, to_apply=max""",
            ["second"],
        ),
        (
            f"t = f32[2,3] reduce-window(both, zero), window={{size=1x3 pad=0_0x1_1}}, to_apply=sum  {LAST_ROW}",
            ["second"],
        ),
        (
            f"w = f32[3,3] iota(), iota_dimension=0  t = f32[2,3] dot(both, w), lhs_contracting_dims={{1}}, "
            f"rhs_contracting_dims={{0}}  {LAST_ROW}",
            ["second"],
        ),
        (
            f"t = f32[3,3] dot(x, both), lhs_contracting_dims={{0}}, rhs_contracting_dims={{0}}  {LAST_ROW}",
            ["first", "second"],
        ),
        (
            f"w = f32[3,3] iota(), iota_dimension=0  "
            f"t = f32[2,3] convolution(both, w), dim_labels=bf_io->bf  {LAST_ROW}",
            ["second"],
        ),
        (f"i = s32[2] constant({{1, 7}})  ROOT t = f32[2,3] scatter(x, i, both), {SCATTER}, to_apply=sum", ["first"]),
        (f"i = s32[2] constant({{0, 0}})  ROOT t = f32[2,3] scatter(both, i, x), {SCATTER}, to_apply=set", ["second"]),
        (f"t = f32[2,3] sort(both), dimensions={{1}}  {LAST_ROW}", ["second"]),
    ],
)
def test_only_the_elements_that_get_there_count(tail, reaching):
    module = graph_of(f"HloModule m\n{REDUCERS}{SET}\nENTRY e {{ {TWO_MAKERS}\n{tail} }}")
    found = [(finding.site.node.name, finding.is_harmless) for finding in nonfinite_findings(Case(module, [X, Y]))]
    harmless = [name for name in ("first", "second") if name not in reaching]
    assert found == [(name, False) for name in reaching] + [(name, True) for name in harmless]


def test_the_harmless_come_last_and_can_be_left_out(hlocc):
    tail = "kept = f32[1,3] slice(both), slice={[1:2], [0:3]}  ROOT t = (f32[2,3], f32[1,3]) tuple(x, kept)"
    words = written(f"{TWO_MAKERS}\n{tail}", X, Y)
    done = hlocc(*words, "--reproducer", "bug", status=1)
    assert re.findall(r"(error|harmless): rsqrt '(\w+)'", done.stdout) == [("error", "second"), ("harmless", "first")]
    assert re.findall(r"reaches +(.*)", done.stdout) == ["result 1", "no result"]
    assert "second" in Path("bug/repro.hlo").read_text() and "debug_info=True" in done.stderr
    assert "harmless" not in hlocc(*words, "--results-only", status=1).stdout


def test_the_iteration_is_the_one_that_reaches_a_result(hlocc):
    text = """
    more { s = (s32[], f32[]) parameter(0)  i = s32[] get-tuple-element(s), index=0  n = s32[] constant(5)
      ROOT m = pred[] compare(i, n), direction=LT }
    step { s = (s32[], f32[]) parameter(0)  i = s32[] get-tuple-element(s), index=0  one = s32[] constant(1)
      f = f32[] convert(i)  g = f32[] negate(f)  l = f32[] log(g)  j = s32[] add(i, one)
      ROOT r = (s32[], f32[]) tuple(j, l) }
    ENTRY e { x = f32[] parameter(0)  zero = s32[] constant(0)  s = (s32[], f32[]) tuple(zero, x)
      ROOT w = (s32[], f32[]) while(s), condition=more, body=step }"""
    shown = hlocc(*written(text, 1), status=1).stdout
    assert "iteration 4\n" in shown and "harmless" not in shown


@pytest.fixture(scope="module")
def jax():
    return pytest.importorskip("jax")


def exported(jax, function, *arrays):
    return written(jax.jit(function).lower(*arrays).as_text(dialect="hlo", debug_info=True).partition("\n")[2], *arrays)


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return f"{Path(__file__).name}:{first + next(i for i, line in enumerate(lines) if text in line)}"


def kl_divergence(log_predictions, targets):
    import jax.numpy as jnp

    return (targets * (jnp.where(targets == 0, 0, jnp.log(targets)) - log_predictions)).sum(axis=-1)


P = np.float32([[0, 0.25, 0.75], [0.5, 0.5, 0]])
GUARDED = {
    "xlogy": lambda special, p: special.xlogy(p, p),
    "entr": lambda special, p: special.entr(p),
    "log_ndtr": lambda special, p: special.log_ndtr(-100 * p),
    "kl_divergence": lambda special, p: kl_divergence(p - 1, p),
}


@pytest.mark.parametrize("name", GUARDED)
def test_a_guarded_logarithm_is_harmless(hlocc, jax, name):
    words = exported(jax, lambda p: GUARDED[name](jax.scipy.special, p), P)
    shown = hlocc(*words, status=1).stdout
    assert ": harmless: " in shown and ": error: " not in shown
    assert "harmless" not in hlocc(*words, "--results-only").stdout


@pytest.mark.parametrize("name", GUARDED)
def test_the_norm_of_a_zero_row_is_named_first(hlocc, jax, name):
    def penalty(w):
        return jax.numpy.linalg.norm(w, axis=1).sum()

    def loss(w, p):
        fit = (GUARDED[name](jax.scipy.special, p) * w.mean()).sum()
        return fit + penalty(w)

    words = exported(jax, jax.value_and_grad(loss), np.float32([[1, 2], [0, 0]]), P)
    shown = hlocc(*words, "--reproducer", "bug", status=1).stdout
    first, _, rest = shown.partition(": harmless: ")
    assert first.count(": error: ") == 1 and "reaches    result 1\n" in first and rest
    assert f"source     {line_of(penalty, 'norm')}, " in first and "(norm)" in first
    assert f"called by  {line_of(loss, 'penalty(w)')} in " in first
    assert line_of(penalty, "norm") in hlocc("check", "bug/repro.hlo", "-i", "bug/repro.in.npz", status=1).stdout


def test_each_call_of_a_shared_function_has_its_own_line(hlocc, jax):
    def spreads(a, b):
        fine = jax.numpy.var(a)
        return fine, jax.numpy.var(b)

    words = exported(jax, spreads, np.float32([1, 2]), np.float32([-1e30, 1e30]))
    assert f"source     {line_of(spreads, 'var(b)')}, " in hlocc(*words, status=1).stdout
    words = exported(jax, spreads, np.float32([1, 1]), np.float32([1, 2]))
    assert "match the reference" in hlocc(*words).stdout


def test_an_index_out_of_range_is_found_where_jax_fills_in_a_nan(hlocc, jax):
    def picked(scores, labels):
        return jax.numpy.take_along_axis(scores, labels[:, None], axis=1).mean()

    shown = hlocc(*exported(jax, picked, P, np.int32([2, 3])), "--results-only", status=1).stdout
    assert "a NaN that is written" in shown and "nan at [1" in shown and line_of(picked, "take_along_axis") in shown
    hlocc(*exported(jax, picked, P, np.int32([2, 0])))


def with_infinities(module, generator):
    """Each parameter of floats is divided by zero in a few places."""
    entry, spoilt = module.entry, []
    for parameter in entry.parameters:
        shape = parameter.shape
        if shape.is_array and shape.dtype.is_float and shape.dtype.bits >= 16 and not shape.dynamic:
            divisor = build.constant(generator.random(shape.dims) > 0.05, shape.dtype)
            parameter = Instruction(Op.DIVIDE, (parameter, divisor), shape=shape)
        spoilt.append(parameter)
    return module.replace(entry=entry.ending_in(instantiate(entry, spoilt)[entry.root], ()))


def check_that_nothing_is_wrongly_harmless(path):
    def is_finite(arrays):
        return all(np.isfinite(array).all() for array in arrays)

    case = Case(graph_of(path.read_text()), read_in_order(path.with_suffix(".in.npz")))
    spoilt = case._replace(module=with_infinities(case.module, np.random.default_rng(0)))
    if not is_finite(case.evaluate()):
        return 0
    is_reached = not is_finite(spoilt.evaluate())
    assert any(not finding.is_harmless for finding in nonfinite_findings(spoilt)) == is_reached, path
    return is_reached


@needs_shared
def test_a_result_that_is_not_finite_always_has_a_culprit():
    paths = sorted((SHARED / "conformance" / "stablehlo").glob("*_float32*.hlo"))[::6]
    assert sum(map(check_that_nothing_is_wrongly_harmless, paths)) > 20


def test_a_departure_in_a_library_function_has_the_users_line(hlocc, jax, monkeypatch):
    def lengths(x):
        return jax.numpy.linalg.norm(x, axis=1)

    inject(monkeypatch, lambda node: node.replace(op=Op.CBRT) if node.op is Op.SQRT else None)
    shown = hlocc(*exported(jax, lengths, P), status=1).stdout
    assert "departs from the reference" in shown and f"source     {line_of(lengths, 'norm')}, " in shown
