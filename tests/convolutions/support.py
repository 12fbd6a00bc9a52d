"""Random convolutions, and inputs on which no order of summation changes a result."""

import random

import numpy as np

from hlocc.ir import build
from hlocc.ir.attrs import Convolution, DimLabels, WindowDim
from hlocc.ir.dtypes import DType
from hlocc.ir.graph import Computation, Module
from hlocc.ir.printer import format_module
from hlocc.ir.shapes import Shape
from hlocc.ir.verifier import verify
from hlocc.reference.evaluator import evaluate
from hlocc.reference.windows import window_counts


def random_convolution(seed, *, taps=5, lengths=7, channels=(1, 2, 3), holes=(1, 2, 3, 4), dtype=DType.F32):
    """With any strides, dilations, padding, reversal, groups and layouts."""
    draw = random.Random(seed)
    axes = [_random_axis(draw, taps, lengths, holes) for _ in range(draw.choice((1, 1, 2)))]
    sizes, window = zip(*axes)
    feature_groups, batch_groups = draw.choice([(1, 1), (1, 1), (2, 1), (3, 1), (1, 2)])
    labels = DimLabels(*(tuple(draw.sample(range(2 + len(axes)), 2 + len(axes))) for _ in range(3)))
    inputs, outputs = draw.choice(channels), draw.choice(channels) * feature_groups * batch_groups

    def operand(number, roles, dims):
        return build.parameter(number, Shape(dtype, tuple(size for _, size in sorted(zip(roles, dims)))))

    image = operand(0, labels.lhs, (draw.randint(1, 3) * batch_groups, inputs * feature_groups, *sizes))
    weights = operand(1, labels.rhs, (outputs, inputs, *(dim.size for dim in window)))
    return build.convolution(image, weights, Convolution(labels, window, feature_groups, batch_groups), DType.F32)


def _random_axis(draw, taps, lengths, holes):
    while True:
        size, stride, dilation = draw.randint(1, lengths), draw.choice((1, 1, 2, 3)), draw.choice((1, 1, 2, 3))
        low, high = draw.randint(-2, 5), draw.randint(-2, 5)
        dim = WindowDim(draw.randint(1, taps), stride, low, high, draw.choice(holes), dilation, draw.random() < 0.2)
        if window_counts([dim], [size])[0]:
            return size, dim


def module_of(parameters, root):
    module = Module("m", Computation.of("main", parameters, root))
    verify(module)
    return module


def inputs_of(parameters, seed, special=(0, 1)):
    """Small integers, with an infinity and a NaN in each of the special arrays."""
    generator, arrays = np.random.default_rng(seed), []
    for number, parameter in enumerate(parameters):
        array = generator.integers(-3, 4, parameter.shape.dims).astype(parameter.shape.dtype.numpy)
        if number in special:
            array.flat[generator.integers(array.size, size=2)] = np.inf, np.nan
        arrays.append(array)
    return arrays


def assert_same(node, replacement, seed, special=(0, 1)):
    before, after = (module_of(node.operands, root) for root in (node, replacement))
    for chosen in ((), *((number,) for number in special)):
        arrays = inputs_of(node.operands, seed, chosen)
        np.testing.assert_array_equal(
            evaluate(after, arrays)[0], evaluate(before, arrays)[0], format_module(before), strict=True
        )
