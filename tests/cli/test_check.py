"""`hlocc check`, with faults put into a pass, a kernel and the schedule on purpose."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from hlocc.codegen.scalar import elementwise as scalar
from hlocc.ir.ops import Op
from hlocc.ir.rewrite import map_computations, rebuild
from hlocc.lowering import emit
from hlocc.passes import pipeline
from hlocc.passes.manager import Pass
from hlocc.program import thunks
from hlocc.tools.check.cases import Case
from hlocc.tools.check.shrinking import shrink
from tests.support import ROOT, SHARED, graph_of, needs_shared

SCAN = ROOT / "samples" / "goes_negative" / "model.hlo"
SMALL = SHARED / "workloads" / "small"
REDUCERS = """
sum { a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT c = f32[] add(a, b) }
max { a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT c = f32[] maximum(a, b) }
"""
# In iteration i it takes the absolute value of 2.5 - i, which first changes something in iteration 3.
LOOP = """
more { s = (s32[], f32[], f32[]) parameter(0)  i = s32[] get-tuple-element(s), index=0  n = s32[] constant(40)
  ROOT m = pred[] compare(i, n), direction=LT }
step { s = (s32[], f32[], f32[]) parameter(0)  i = s32[] get-tuple-element(s), index=0  one = s32[] constant(1)
  x = f32[] get-tuple-element(s), index=1  total = f32[] get-tuple-element(s), index=2
  f = f32[] convert(i)  d = f32[] subtract(x, f)
  size = f32[] abs(d), metadata={source_file="/a/model.py" source_line=12}
  t = f32[] add(total, size)  j = s32[] add(i, one)  ROOT r = (s32[], f32[], f32[]) tuple(j, x, t) }
ENTRY e { x = f32[] parameter(0)  zero = s32[] constant(0)  s = (s32[], f32[], f32[]) tuple(zero, x, x)
  ROOT w = (s32[], f32[], f32[]) while(s), condition=more, body=step }
"""


def written(text, *arrays):
    """The words of a command that checks this module."""
    Path("m.hlo").write_text(
        f"HloModule m\n{text}" if "ENTRY" in text else f"HloModule m\n{REDUCERS}ENTRY e {{{text}}}"
    )
    np.savez("in.npz", *(np.asarray(x, getattr(x, "dtype", np.float32)) for x in arrays))
    return "check", "m.hlo", "-i", "in.npz"


def reproduced(hlocc, *flags):
    """What the reproducer shows, and how many instructions it has."""
    shown = hlocc("check", "bug/repro.hlo", "-i", "bug/repro.in.npz", *flags, status=1).stdout
    return shown, sum(len(c.instructions) for c in graph_of(Path("bug/repro.hlo").read_text()).computations)


def inject(monkeypatch, rewrite, position=7):
    def run(module, options):
        return map_computations(module, lambda computation: rebuild(computation, rewrite))

    passes = list(pipeline.OPTIMISING)
    passes.insert(position, Pass("wishful", run, "A wrong rewrite"))
    monkeypatch.setattr(pipeline, "OPTIMISING", tuple(passes))


def test_the_log_of_a_scan_that_goes_negative(hlocc):
    line = 1 + next(i for i, text in enumerate(SCAN.with_suffix(".py").read_text().split("\n")) if "jnp.log" in text)
    shown = hlocc("check", SCAN, "--reproducer", "bug", status=1).stdout
    again, size = reproduced(hlocc)
    assert "iteration 7\n" in shown and size <= 5
    for text in (shown, again):
        assert "log 'log.1' makes a NaN from finite operands" in text
        assert f"model.py:{line}," in text and "f32[] -0.5" in text and "to blame" not in text


@pytest.mark.parametrize(
    ("body", "x", "wanted"),
    [
        ("ROOT y = f32[3] exponential(x)", [1, 100, 200], ["an infinity", "at [1], the first of 2", "100 there"]),
        ("ROOT y = f32[3] sqrt(x)", [np.nan, 1, -2], ["a NaN from finite", "at [2]", "-2 there"]),
        ("ROOT y = f16[3] convert(x)", [1, 1e5, 2], ["convert 'y' makes an infinity"]),
        ("z = f32[] constant(0) ROOT y = f32[] reduce(x, z), dimensions={0}, to_apply=sum", [3e38] * 3, ["reduce 'y'"]),
        ("ROOT y = f32[3] subtract(x, x)", [1, -np.inf, 2], ["a NaN from infinite operands", "-inf there"]),
    ],
)
def test_what_makes_a_nan_or_an_infinity(hlocc, body, x, wanted):
    shown = hlocc(*written(f"x = f32[3] parameter(0) {body}", x), "--reproducer", "bug", status=1).stdout
    again, _ = reproduced(hlocc)
    assert all(part in shown and part in again for part in wanted), shown


def test_written_and_given_infinities_are_no_finding(hlocc):
    body = """x = f32[3] parameter(0)  low = f32[] constant(-inf)  mask = f32[3] constant({0, -inf, 0})
      s = f32[3] add(x, mask)  m = f32[] reduce(s, low), dimensions={0}, to_apply=max
      bits = u32[] constant(2139095040)  high = f32[] bitcast-convert(bits)  e = f32[3] exponential(s)
      ROOT t = (f32[], f32[], f32[3]) tuple(m, high, e)"""
    assert "match the reference" in hlocc(*written(body, [1, 2, np.inf]), "--reproducer", "bug").stdout
    assert list(Path("bug").iterdir()) == []


@needs_shared
@pytest.mark.parametrize("name", ["lstm", "attention", "fft_filter", "argmax", "gpt2_forward", "train_step"])
def test_no_false_alarm(hlocc, name):
    assert "match the reference" in hlocc("check", SMALL / f"{name}.hlo", "-i", SMALL / f"{name}.in.npz").stdout


@needs_shared
def test_a_wrong_rewrite_of_gpt2_is_named_and_shrunk(hlocc, monkeypatch):
    right, wrong = Op.TANH, Op.LOGISTIC
    inject(monkeypatch, lambda node: node.replace(op=wrong) if node.op is right else None)
    case = SMALL / "gpt2_forward"
    shown = hlocc("check", f"{case}.hlo", "-i", f"{case}.in.npz", "--reproducer", "bug", status=1).stdout
    again, size = reproduced(hlocc)
    first = re.search(rf"(\S+) = \S+ {right}\(", Path(f"{case}.hlo").read_text())[1]
    assert size <= 10
    assert all("the pass 'wishful'" in text and f"{right} '{first}' departs" in text for text in (shown, again))


def test_a_wrong_rewrite_of_a_pattern_keeps_the_pattern(hlocc, monkeypatch):
    """It takes (a - b) + b for a, which is wrong only by rounding: no tolerance may hide that in exact operations."""

    def cancel(node):
        fits = node.op is Op.ADD and node.operands[0].op is Op.SUBTRACT
        return node.operands[0].operands[0] if fits else None

    inject(monkeypatch, cancel)
    body = """x = f32[3] parameter(0)  y = f32[3] parameter(1)  a = f32[3] multiply(x, x)  b = f32[3] multiply(y, y)
      d = f32[3] subtract(a, b)  back = f32[3] add(d, b)  ROOT n = f32[3] negate(back)"""
    words = written(body, [1.1, 1.2, 1.3], [10, 11, 12])
    assert "add 'back' departs" in hlocc(*words, "--reproducer", "bug", status=1).stdout
    assert reproduced(hlocc)[1] == 4
    hlocc(*words, "--rtol", "1e-3")
    hlocc(*words, "--rtol", "0", "--atol", "1e-3")


def test_a_wrong_rewrite_in_a_loop(hlocc, monkeypatch):
    inject(monkeypatch, lambda node: node.operands[0] if node.op is Op.ABS else None, position=0)
    shown = hlocc(*written(LOOP, 2.5), "--reproducer", "bug", status=1).stdout
    assert all(part in shown for part in ["abs 'size' departs", "model.py:12", "iteration 3\n", "-0.5", "'wishful'"])
    assert reproduced(hlocc)[1] == 2


def test_a_wrong_kernel(hlocc, monkeypatch):
    right = scalar.elementwise
    wrong = lambda node, operands: operands[0] if node.op is Op.ABS else right(node, operands)  # noqa: E731
    monkeypatch.setattr("hlocc.codegen.kernel.elementwise", wrong)
    flags = "--no-cache", "--disable-pass", "pair-trips"
    shown = hlocc(*written(LOOP, 2.5), *flags, "--reproducer", "bug", status=1).stdout
    assert all(part in shown for part in ["abs 'size' departs", "model.py:12", "iteration 3\n", "the kernel of"]), shown
    again, size = reproduced(hlocc, *flags)
    assert "abs 'size' departs" in again and "the kernel of" in again and size == 2


def test_a_wrong_schedule(hlocc, monkeypatch):
    right = emit._Emitter._loop

    def one_trip_short(self, node, label):
        loop = right(self, node, label)
        assert isinstance(loop, thunks.Repeat)
        return replace(loop, trips=loop.trips - 1)

    monkeypatch.setattr(emit._Emitter, "_loop", one_trip_short)
    monkeypatch.setattr("hlocc.tools.check.locating.RUNS_TRIED", 4)
    shown = hlocc(*written(LOOP, 2.5), "--disable-pass", "fuse-loops", status=1).stdout
    assert "while 'w' departs" in shown and "the schedule" in shown


def test_tf32_is_tolerated_only_where_it_is_allowed(hlocc, monkeypatch):
    def with_tf32(record):
        return replace(record, algorithm="dot_tf32_tf32_f32")

    body = """a = f32[64,64] parameter(0)  b = f32[64,64] parameter(1)
      ROOT d = f32[64,64] dot(a, b), lhs_contracting_dims={1}, rhs_contracting_dims={1}"""
    words = written(body, *np.random.default_rng(0).standard_normal((2, 64, 64), np.float32))
    hlocc(*words)
    hlocc(*words, "--no-tf32")
    assert "dot 'd' departs" in hlocc(*words, "--rtol", "1e-5", status=1).stdout
    inject(monkeypatch, lambda node: node.replace(attrs=with_tf32(node.attrs)) if node.op is Op.DOT else None)
    assert "dot 'd' departs" in hlocc(*words, "--no-tf32", status=1).stdout


def test_feeds_and_random_numbers(hlocc):
    body = """t = token[] after-all()  i = (f32[2], token[]) infeed(t)  x = f32[2] get-tuple-element(i), index=0
      a = f32[] constant(1)  b = f32[] constant(2)  r = f32[2] rng(a, b), distribution=rng_uniform
      s = f32[2] multiply(x, r)  l = f32[2] log(s)  ROOT o = token[] outfeed(l, t), outfeed_shape=f32[2]"""
    for fed, status in (([1, 2], 0), ([1, -2], 1)):
        np.savez("fed.npz", np.float32(fed))
        hlocc(*written(body)[:2], "--infeed", "fed.npz", "--seed", 5, status=status)


def test_shrinking_passes_over_a_loop_that_would_not_end():
    text = """HloModule m
    more { x = f32[] parameter(0)  top = f32[] constant(100)  ROOT m = pred[] compare(x, top), direction=LT }
    twice { x = f32[] parameter(0)  ROOT y = f32[] add(x, x) }
    ENTRY e { x = f32[] parameter(0)  a = f32[] abs(x)  ROOT w = f32[] while(a), condition=more, body=twice }"""
    case = Case(graph_of(text), [np.float32(-3)])
    assert shrink(case, lambda smaller: smaller.evaluate() == [192] and smaller.arrays == case.arrays) is case


def test_refusals(hlocc):
    Path("taken").write_text("")
    assert "cannot make the folder" in hlocc("check", SCAN, "--reproducer", "taken", status=2).stderr
    Path("two.hlo").write_text("HloModule m, replica_count=2\nENTRY e { ROOT r = u32[] replica-id() }")
    assert "2 devices" in hlocc("check", "two.hlo", status=2).stderr
