"""Evaluation with random errors, as large as the rules for numbers allow and only where they allow any."""

from collections.abc import Callable, Sequence

import numpy as np

from hlocc.ir.attrs import Array, Convolution, Dot, RaggedDot
from hlocc.ir.dtypes import DType
from hlocc.ir.graph import Instruction
from hlocc.ir.ops import Kind, Op
from hlocc.options import Options
from hlocc.reference.evaluator import evaluate_instruction
from hlocc.reference.numbers import convert, type_of
from hlocc.reference.values import Value, flatten, unflatten
from hlocc.tiling.precision import ALGORITHM_TYPES
from hlocc.tools.compare import epsilon, is_inexact, widened

MATH_ULPS, SUM_ULPS, NARROW_ULPS = 4, 16, 0.75  # A type narrower than f32 is computed in f32 and rounded once.
TF32_EPSILON = 2.0**-10
FAST_MATH_ERROR = 1e-5

_MOVING = {Op.NEGATE, Op.SELECT, Op.COPY, Op.REAL, Op.IMAG, Op.COMPLEX, Op.BITCAST_CONVERT}
_EXACT = _MOVING | {Op.ABS, Op.CEIL, Op.FLOOR, Op.SIGN, Op.ROUND_NEAREST_AFZ, Op.ROUND_NEAREST_EVEN, Op.REMAINDER}
_EXACT |= {Op.MAXIMUM, Op.MINIMUM, Op.CLAMP, Op.REDUCE_PRECISION, Op.STOCHASTIC_CONVERT}
_CORRECTLY_ROUNDED = {Op.ADD, Op.SUBTRACT, Op.MULTIPLY, Op.DIVIDE, Op.SQRT, Op.FMA, Op.CONVERT}
_PRODUCTS = {Op.DOT, Op.CONVOLUTION, Op.RAGGED_DOT, Op.SCALED_DOT}
_FOLDS = {Op.REDUCE, Op.REDUCE_WINDOW, Op.SCAN, Op.SCATTER, Op.SELECT_AND_SCATTER, Op.MAP}
_ALGORITHMS = {Op.FFT, Op.CHOLESKY, Op.TRIANGULAR_SOLVE, Op.CUSTOM_CALL}
_ALGORITHMS |= {Op.BATCH_NORM_GRAD, Op.BATCH_NORM_INFERENCE, Op.BATCH_NORM_TRAINING}


class Noise:
    """An `amend` for the evaluator."""

    def __init__(self, options: Options, seed: int) -> None:
        self._options, self._generator = options, np.random.default_rng(seed)

    def __call__(self, node: Instruction, operands: Sequence[Value], value: Value) -> Value:
        if not any(is_inexact(shape.dtype) for shape in node.shape.arrays()):
            return value
        if node.op in _PRODUCTS or (node.op in _FOLDS and self._reducer_rounds(node)):
            magnitudes = flatten(evaluate_instruction(node, _mapped(operands, _absolute)))
            return self._blurred(node, self._from_cut_operands(node, operands, value), magnitudes)
        if node.op in _ALGORITHMS and not node.has_effect:
            largest = [np.max(_absolute(result), initial=0) for result in flatten(value)]
            return self._blurred(node, self._from_cut_operands(node, operands, value), largest)
        if node.op is Op.RNG or (node.op.kind is Kind.ELEMENTWISE and self._may_vary(node)):
            return self._blurred(node, value, [np.zeros(())])
        return value

    def _may_vary(self, node: Instruction) -> bool:
        if node.op not in _MOVING and node.any_operand(lambda operand: operand.shape.dtype.is_complex):
            return True
        return node.op not in _EXACT and (self._options.fast_math or node.op not in _CORRECTLY_ROUNDED)

    def _reducer_rounds(self, node: Instruction) -> bool:
        return any(
            inner.op not in _EXACT and inner.operands and is_inexact(inner.shape.dtype)
            for callee in node.calls
            for inner in callee.instructions
        )

    def _from_cut_operands(self, node: Instruction, operands: Sequence[Value], value: Value) -> Value:
        """The value when the operands lose their last bits, as they do on the way into a tensor core."""
        error = self._operand_error(node)

        def cut(x: Array) -> Array:
            return convert(widened(x) * (1 - error * self._generator.random(x.shape)), type_of(x))

        return evaluate_instruction(node, _mapped(operands, cut)) if error else value

    def _operand_error(self, node: Instruction) -> float:
        record, dtype = node.attrs, node.shape.arrays()[0].dtype
        if isinstance(record, Dot | RaggedDot | Convolution):
            if narrow := ALGORITHM_TYPES.get(record.algorithm):
                return max(epsilon(narrow), TF32_EPSILON)
            if "highest" in record.operand_precision:
                return 0.0
        if node.op in _PRODUCTS or node.op is Op.CUSTOM_CALL:
            has_f32 = any(operand.shape.dtype.real is DType.F32 for operand in node.operands)
            return TF32_EPSILON if has_f32 and self._options.tf32 else 0.0
        # A solver is as good as exact on operands that are slightly off.
        return MATH_ULPS * epsilon(dtype) if node.op in _ALGORITHMS and dtype.bits >= 32 else 0.0

    def _blurred(self, node: Instruction, value: Value, magnitudes: Sequence[Array]) -> Value:
        """`magnitudes` are the sizes of the terms that were summed to give each array."""

        def blurred(result: Array, magnitude: Array) -> Array:
            dtype = type_of(result)
            if not is_inexact(dtype):
                return result
            own = epsilon(dtype) * (MATH_ULPS if dtype.bits >= 32 else NARROW_ULPS)
            own += FAST_MATH_ERROR * (self._options.fast_math and dtype.real is not DType.F64)
            summed = SUM_ULPS * epsilon(DType.F64 if dtype.real is DType.F64 else DType.F32)
            if node.op in (Op.SCATTER, Op.SELECT_AND_SCATTER, Op.SCAN):  # These may round after every term.
                summed = max(summed, own)
            error = own * abs(widened(result)) + summed * abs(widened(np.asarray(magnitude)))
            error = np.where(np.isfinite(error), error, 0) * self._generator.uniform(-1, 1, result.shape)
            return np.where(error == 0, result, convert(np.asarray(widened(result) + error), dtype))

        return unflatten(node.shape, map(blurred, flatten(value), magnitudes))


def _absolute(x: Array) -> Array:
    return convert(np.asarray(abs(widened(x))), type_of(x))


def _mapped(operands: Sequence[Value], change: Callable[[Array], Array]) -> list[Value]:
    return [change(x) if isinstance(x, np.ndarray) and is_inexact(type_of(x)) else x for x in operands]
