"""Expansions that few shared cases cover, against XLA's CPU back end."""

import numpy as np
import pytest

from hlocc.ir.verifier import verify
from hlocc.reference.evaluator import evaluate
from hlocc.syntax.parser import parse_module
from tests.legalise.support import assert_close, legalised

jax = pytest.importorskip("jax")
lax = jax.lax


def assert_agrees(function, *arguments, tolerance=0.0):
    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
        jitted = jax.jit(function)
        module = parse_module(jitted.lower(*arguments).as_text(dialect="hlo"))
        want = [np.asarray(x) for x in jax.tree.leaves(jitted(*arguments))]
    verify(module)
    assert_close(evaluate(legalised(module), arguments), want, tolerance)


@pytest.mark.parametrize("algorithm", ["RNG_DEFAULT", "RNG_THREE_FRY", "RNG_PHILOX"])
def test_random_bits(algorithm):
    kinds = [((), np.uint32), ((3, 4), np.uint32), ((3, 7, 5), np.uint16), ((5,), np.uint8), ((3, 3), np.uint64)]

    def draws(state):
        return [lax.rng_bit_generator(state, *kind, algorithm=lax.RandomAlgorithm[algorithm]) for kind in kinds]

    assert_agrees(draws, np.array([0x0123456789ABCDEF, 2**64 - 2], np.uint64))


@pytest.mark.parametrize("padding", ["SAME", "VALID"])
def test_the_gradient_of_max_pooling_with_ties(padding):
    def loss(x):
        return (lax.reduce_window(x, -np.inf, lax.max, (3, 3), (2, 1), padding) ** 2).sum()

    assert_agrees(jax.grad(loss), np.random.default_rng(0).integers(4, size=(8, 9)).astype(np.float32))


def test_bitcast_convert_between_widths():
    def views(x):
        return [lax.bitcast_convert_type(x, dtype) for dtype in (np.uint8, np.uint64, jax.numpy.int4)]

    assert_agrees(views, np.random.default_rng(0).normal(size=(3, 2)).astype(np.float32))
