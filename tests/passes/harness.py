"""Reads and checks pass tests that are HLO files, with directives in comments.

    // PASSES: a,b          The passes to run. The module is verified after each.
    // OPTIONS: fast_math   Options to switch on.
    // FIRES: rule, rule    These rules must apply.
    // UNCHANGED            The passes must change nothing, as on a near miss. Without it they must change something.
    // CHECK: text          The result has this text, after that of the previous CHECK. `...` is anything within a line.
    // CHECK-NOT: text      The result has it nowhere.
    // CHECK-COUNT: 2 text  The result has it so many times.
    // TOLERANCE: 1e-6      Results may differ by this fraction of the largest.

The reference evaluator then runs the module before and after on random inputs. Without a tolerance the inputs include
NaN, infinities and both zeros, and results and outfeeds must agree exactly. test_random_graphs.py asks the same of
random graphs, with the passes in random order.
"""

import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import ml_dtypes
import numpy as np

from hlocc.ir.printer import format_module
from hlocc.ir.verifier import verify
from hlocc.options import Options
from hlocc.passes.manager import run_passes
from hlocc.passes.pipeline import optimising
from hlocc.reference.evaluator import evaluate
from hlocc.syntax.parser import parse_module

CASES = Path(__file__).parent / "cases"
DIRECTIVES = {"PASSES", "OPTIONS", "FIRES", "UNCHANGED", "CHECK", "CHECK-NOT", "CHECK-COUNT", "TOLERANCE"}
SPECIAL_VALUES = [-0.0, 0.0, np.inf, -np.inf, np.nan]


@dataclass(frozen=True)
class Case:
    path: Path
    directives: list

    def all(self, directive):
        return [text for name, text in self.directives if name == directive]

    def names(self, directive):
        return [name for text in self.all(directive) for name in text.replace(",", " ").split()]

    def check(self):
        before = parse_module(self.path.read_text(), str(self.path))
        verify(before)
        options = Options(passes=tuple(self.names("PASSES")), **dict.fromkeys(self.names("OPTIONS"), True))
        steps = []
        after = run_passes(before, optimising(options), options, verify_each=True, observe=steps.append)
        assert (after is before) == bool(self.all("UNCHANGED")), after
        assert set(self.names("FIRES")) <= set(sum((step.fired for step in steps), Counter())), after
        self.check_form(format_module(after))
        assert_same_meaning(before, after, max(map(float, self.all("TOLERANCE")), default=0))

    def check_form(self, text):
        position = 0
        for pattern in self.all("CHECK"):
            found = _compiled(pattern).search(text, position)
            assert found, f"no '{pattern}' after what matched before it, in\n{text}"
            position = found.end()
        for pattern in self.all("CHECK-NOT"):
            assert not _compiled(pattern).search(text), f"'{pattern}' is in\n{text}"
        for count, pattern in (line.split(" ", 1) for line in self.all("CHECK-COUNT")):
            assert len(_compiled(pattern).findall(text)) == int(count), f"'{pattern}' is not {count} times in\n{text}"


def read_case(path):
    directives = re.findall(r"^\s*// ([A-Z-]{4,})(?::|$) *(.*)", path.read_text(), re.MULTILINE)
    assert {name for name, _ in directives} <= DIRECTIVES, f"{path} has a misspelt directive"
    return Case(path, directives)


def _compiled(pattern):
    """Text is literal, but for `...`, which is anything within a line."""
    return re.compile(".*?".join(map(re.escape, pattern.split("..."))))


def random_inputs(module, seed, special):
    generator = np.random.default_rng(seed)

    def draw(shape):
        dtype = shape.dtype
        if dtype.is_complex:
            return generator.normal(size=shape.dims) + 1j * generator.normal(size=shape.dims)
        if dtype.is_float:
            odd = generator.random(shape.dims) < (0.4 if special else 0)
            return np.where(odd, generator.choice(SPECIAL_VALUES, shape.dims), generator.normal(size=shape.dims))
        if not dtype.is_integer:
            return generator.integers(2, size=shape.dims)
        # Scalars are indices and loop bounds, so they stay small.
        if special and shape.dims:
            info = ml_dtypes.iinfo(dtype.numpy)
            return generator.integers(max(info.min, -(2**62)), min(info.max, 2**62), shape.dims, endpoint=True)
        return generator.integers(-2 * dtype.is_signed, 6, shape.dims)

    shapes = [shape for parameter in module.entry.parameters for shape in parameter.shape.arrays()]
    return [np.asarray(draw(shape)).astype(shape.dtype.numpy) for shape in shapes]


def assert_same_meaning(before, after, tolerance=0):
    """Results and outfeeds agree. With no tolerance they do so exactly, on infinities, NaN and signed zeros too."""
    for seed, special in enumerate([False] if tolerance else [False, True, True]):
        inputs = random_inputs(before, seed, special)
        for got, want in zip(_outputs(after, inputs), _outputs(before, inputs), strict=True):
            assert_matches(got, want, tolerance)


def _outputs(module, inputs):
    fed = []
    return evaluate(module, inputs, outfeed=fed.extend) + fed


def assert_matches(got, want, tolerance):
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    if want.dtype.kind in "biu":
        np.testing.assert_array_equal(got, want)
        return
    got, want = _as_reals(got), _as_reals(want)
    scale = np.max(abs(want[np.isfinite(want)]), initial=0)
    np.testing.assert_allclose(got, want, rtol=0, atol=tolerance * scale)
    if not tolerance:
        np.testing.assert_array_equal(np.signbit(got[want == 0]), np.signbit(want[want == 0]))


@np.errstate(invalid="ignore")  # Widening a signalling NaN.
def _as_reals(array):
    return np.stack([array.real, array.imag]) if array.dtype.kind == "c" else array.astype(np.float64)
