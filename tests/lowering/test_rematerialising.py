"""Programs that are made to fit a limit on memory."""

import numpy as np
import pytest

import hlocc
from hlocc.ir import build
from hlocc.ir.attrs import Dot
from hlocc.ir.dtypes import DType
from hlocc.ir.printer import format_module
from hlocc.ir.shapes import Shape
from hlocc.ir.term import Term
from hlocc.ir.verifier import verify
from hlocc.options import Options
from hlocc.syntax.parser import parse_module
from tests.lowering.test_in_place import checked, compiled, loop

SIDE, DEPTH = 64, 12
ACTIVATION = 4 * SIDE**2
SHAPES = [Shape(DType.F32, (SIDE, SIDE))] * 2


def times(a, b):
    """It keeps whole numbers small, and so exact. It transposes, so that layers cannot share a kernel."""
    return Term(build.dot(a.node, b.node, Dot((), (0,), (), (0,)))) % 7


def there_and_back(x, w):
    """As a gradient does, it needs each layer's activation again, last first."""
    activations = [x]
    for _ in range(DEPTH):
        activations.append(times(activations[-1], w))
    back = activations.pop()
    for activation in reversed(activations):
        back = times(back, w) - activation
    return back, w


def in_a_loop(x, w):
    return loop(2, [x, w], lambda i, x, w: there_and_back(x + i.to(x.dtype), w))


def with_an_update(x, w):
    """The first layer's input is overwritten early, so that layer cannot run again."""
    first = times(x, w)
    x = x.updated(0, w.at(0, 0).at(0, 0).to(DType.S32), first.sum([0]) % 7)
    return x, there_and_back(times(x, w), w)[0] - first


def limited(limit):
    return Options(memory_limit=limit, disabled_passes=("fuse-loops", "unroll", "merge-dots"))


@pytest.mark.parametrize(("body", "donated"), [(there_and_back, []), (in_a_loop, [0]), (with_an_update, [0])])
def test_kernels_run_again_to_meet_a_limit(body, donated):
    free = compiled(SHAPES, body, donated, limited(None))
    limit = free.buffers.total_bytes - 5 * ACTIVATION
    tight = checked(SHAPES, body, donated, limited(limit))
    assert tight.buffers.total_bytes <= limit and not tight.warnings
    assert free.stats["launches"] < tight.stats["launches"] <= free.stats["launches"] + DEPTH
    verify(parse_module(tight.emit("hlo"), "scheduled"))


def test_a_program_that_fits_is_left_alone():
    free = compiled(SHAPES, there_and_back, [], limited(None))
    assert compiled(SHAPES, there_and_back, [], limited(free.buffers.total_bytes)).emit("hlo") == free.emit("hlo")


def test_a_limit_that_cannot_be_met_gives_a_warning_and_a_right_program():
    (warning,) = checked(SHAPES, there_and_back, [], limited(5 * ACTIVATION)).warnings
    assert "over the limit" in warning


def test_the_limit_in_python():
    text = format_module(compiled(SHAPES, there_and_back).module)
    arrays = [np.random.default_rng(0).integers(-3, 4, shape.dims).astype(np.float32) for shape in SHAPES]
    free, tight = hlocc.compile(text), hlocc.compile(text, memory_limit=11 * ACTIVATION)
    assert str(tight) != str(free)
    np.testing.assert_array_equal(tight.run(arrays, "sim")[0], free.run(arrays, "reference")[0])
    with pytest.raises(hlocc.InputError, match="positive int"):
        hlocc.compile(text, memory_limit="1GiB")
