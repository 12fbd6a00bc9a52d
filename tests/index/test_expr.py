"""The simplifier must never change a value, and must see the contiguity that the generator relies on."""

import itertools
import math
import random

import pytest

from hlocc.index.digits import hardware_digits, number, register_digit, vector_run
from hlocc.index.expr import ZERO, Level, delinearize, evaluate, linearize, unguarded
from hlocc.index.moves import reshaped


def random_expression(generator, digits, depth):
    """An expression, and a plain function of the point that gives its value, or None where a guard fails."""
    if depth == 0:
        digit = generator.choice(digits)
        return digit.expr, lambda point: point[digit]
    a, f = random_expression(generator, digits, depth - 1)
    n = generator.choice([1, 2, 3, 4, 6, 8, 12, 24])
    kind = generator.choice(["sum", "sum", "shift", "div", "mod", "within", "rejoin"])
    if kind == "sum":
        b, g = random_expression(generator, digits, generator.randrange(depth))
        n *= generator.choice([1, 1, -1])
        return a * n + b, lambda p: None if f(p) is None or g(p) is None else f(p) * n + g(p)
    expression, function = {
        "shift": lambda: (a + (n - 7), lambda x: x + n - 7),
        "div": lambda: (a // n, lambda x: x // n),
        "mod": lambda: (a % n, lambda x: x % n),
        "within": lambda: (a.within(n), lambda x: x if 0 <= x < n else None),
        "rejoin": lambda: (linearize((a // n % 3, a % n), (3, n)), lambda x: x % (3 * n)),
    }[kind]()
    return expression, lambda p: None if f(p) is None else function(f(p))


@pytest.mark.parametrize("seed", range(8))
def test_simplification_keeps_values_and_bounds(seed):
    generator = random.Random(seed)
    checked = 0
    for _ in range(150):
        digits = [register_digit(name, generator.choice([2, 3, 4, 6])) for name in "abc"]
        expression, function = random_expression(generator, digits, generator.randint(1, 4))
        for values in itertools.product(*(range(digit.size) for digit in digits)):
            point = dict(zip(digits, values))
            if (expected := function(point)) is not None:
                at = tuple(point.items())
                assert evaluate(expression, at) == evaluate(unguarded(expression), at) == expected, expression
                assert expression.lo <= expected <= expression.hi
                checked += 1
    assert checked > 3000


@pytest.mark.parametrize("dims", [(6, 35), (2, 3, 5, 7), (1, 210, 1), (14, 1, 15)])
def test_a_reshape_there_and_back_is_nothing(dims):
    (thread,) = hardware_digits(Level.THREAD, thread=256)
    position = thread.expr.within(math.prod(dims))
    assert linearize(reshaped(delinearize(position, (10, 21)), (10, 21), dims), dims) is position


def test_vectors_need_alignment_and_a_common_mask():
    (thread,), vector = hardware_digits(Level.THREAD, thread=64), register_digit("vector", 8)
    flat = number(thread, vector)
    assert vector_run(flat, (), 8) == (vector, 8)
    assert vector_run(flat, (), 4) == (vector, 4)
    assert vector_run(flat + 2, (), 8) == (vector, 2)
    assert vector_run(flat % 40, (), 8) == (vector, 8)
    assert vector_run(flat.within(100), flat.within(100).guards, 8) == (vector, 4)
    for strided in (flat + 1, flat * 2, flat % 7, ZERO - flat):
        assert vector_run(strided, (), 8) == (None, 1)
