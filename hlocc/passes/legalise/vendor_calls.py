"""What XLA's calls to cuBLAS, cuDNN and cuSOLVER compute. Much of it is said only in the JSON of `backend_config`."""

import math
import re
from collections.abc import Callable
from dataclasses import replace

import ml_dtypes

from hlocc.ir import attrs, build
from hlocc.ir.attrs import DimLabels, Ints, WindowDim
from hlocc.ir.dtypes import DType
from hlocc.ir.graph import Instruction
from hlocc.ir.ops import Op
from hlocc.ir.shapes import Shape
from hlocc.ir.term import Term
from hlocc.passes.legalise.backend_config import JsonConfig
from hlocc.passes.legalise.types import working_type

_ACTIVATIONS: dict[str, Callable[[Term], Term]] = {
    "elu": lambda x: x.where(x > 0, x.apply(Op.EXPM1)),
    "gelu": lambda x: x * 0.5 * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)).apply(Op.TANH)),
    "none": lambda x: x,
    "relu": lambda x: x.apply(Op.MAXIMUM, 0),
    "relu6": lambda x: x.apply(Op.MAXIMUM, 0).apply(Op.MINIMUM, 6),
    "sigmoid": lambda x: x.apply(Op.LOGISTIC),
    "silu": lambda x: x * x.apply(Op.LOGISTIC),
    "tanh": lambda x: x.apply(Op.TANH),
}
_CUDNN_MODES = ("kNone", "kSigmoid", "kRelu", "kRelu6", "kReluX", "kTanh", "kBandPass", "kElu", "kLeakyRelu")


def _times(x: Term, factor: complex) -> Term:
    return x if factor == 1 else x * factor


def _narrowed(x: Term, dtype: DType) -> Instruction:
    """The libraries saturate, and round to the nearest integer."""
    if dtype.is_integer and x.dtype.is_float:
        x = x.apply(Op.ROUND_NEAREST_EVEN)
    elif dtype.is_float and dtype.bits == 8:
        largest = float(ml_dtypes.finfo(dtype.numpy).max)
        x = x.apply(Op.MAXIMUM, -largest).apply(Op.MINIMUM, largest)
    return x.to(dtype).node


def _dot_attrs(config: JsonConfig) -> attrs.Dot:
    if "dot_dimension_numbers" not in config.fields:
        raise ValueError("no dimension numbers")

    def dimensions(key: str) -> Ints:
        return tuple(map(int, config.section("dot_dimension_numbers").words(f"{key}_dimensions")))

    precision = config.section("precision_config")
    names = tuple(name.lower() for name in precision.words("operand_precision"))
    algorithm = precision.word("algorithm", "ALG_UNSET").lower().removeprefix("alg_")
    return attrs.Dot(
        dimensions("lhs_batch"),
        dimensions("lhs_contracting"),
        dimensions("rhs_batch"),
        dimensions("rhs_contracting"),
        operand_precision=names if set(names) - {"default"} else (),
        algorithm="" if algorithm == "unset" else algorithm,
    )


def _along_minor_dimensions(bias: Term, result: Shape) -> Term:
    """cuBLASLt adds a bias along the dimensions that are minor in memory."""
    minor: Ints = ()
    for d in result.minor_to_major:
        if math.prod(result.dims[d] for d in minor) < bias.node.shape.size:
            minor = (d, *minor)
    in_memory = bias.transpose(reversed(bias.node.shape.minor_to_major))
    return in_memory.reshape(result.dims[d] for d in minor).broadcast(result.dims, minor)


def matmul(node: Instruction) -> list[Instruction]:
    """`activation(alpha a b + beta c + bias)`. With f8 come scalars that scale a, b and, last, the result."""
    config, (result, *others) = JsonConfig.of(node, "gemm_backend_config"), node.shape.arrays()
    dtype = result.dtype if result.dtype.is_integer else working_type(result.dtype)
    lhs, rhs, *rest = node.operands
    scales = [Term(x).to(dtype) for x in rest if x.shape.is_scalar()]
    addends = [x for x in rest if not x.shape.is_scalar()]
    epilogue = set(config.word("epilogue", "DEFAULT").lower().split("_")) - {"default"}
    real, imaginary, beta = (config.number(key) for key in ("alpha_real", "alpha_imag", "beta"))
    if len(addends) != bool(beta) + ("bias" in epilogue):
        raise ValueError("operands of unknown roles, such as block scales")

    total = Term(build.dot(lhs, rhs, _dot_attrs(config), dtype))
    if scales:
        total *= scales[0] * scales[1]
    total = _times(total, complex(real, imaginary) if dtype.is_complex else real)
    if beta:
        total += _times(Term(addends[0]).to(dtype), beta)
    if "bias" in epilogue:
        total += _along_minor_dimensions(Term(addends[-1]), result).to(dtype)
    (activation,) = epilogue - {"bias", "aux"} or {"none"}
    activated = _ACTIVATIONS[activation](total)

    results = [_narrowed(activated * scales[-1] if scales[2:] else activated, result.dtype)]
    if "aux" in epilogue:
        results.append(total.to(others[0].dtype).node)
    if config.flag("damax_output"):
        magnitudes, maximum = activated.apply(Op.ABS).node, build.reducer(Op.MAXIMUM, dtype)
        results.append(build.reduce(magnitudes, total.lift(0).node, range(total.rank), maximum))
    return results


def _forward(node: Instruction) -> attrs.Convolution:
    """A cuDNN call's attributes describe the forward convolution, also where it computes a gradient."""
    call = node.attrs_as(attrs.CustomCall)
    if call.dim_labels is None:
        raise ValueError("no dim_labels")
    precision = tuple(re.findall(r"\w+", node.extra("operand_precision") or ""))
    return attrs.Convolution(call.dim_labels, call.window, call.feature_group_count, call.batch_group_count, precision)


def _convolved(node: Instruction, lhs: Instruction, rhs: Instruction, how: attrs.Convolution) -> Term:
    sums = DType.S32 if lhs.shape.dtype.is_integer else working_type(lhs.shape.dtype)
    total = Term(build.convolution(lhs, rhs, how, sums)).to(working_type(sums))
    return _times(total, JsonConfig.of(node, "cudnn_conv_backend_config").number("conv_result_scale", 1))


def convolution(node: Instruction) -> list[Instruction]:
    """`activation(scale convolution + side_scale side + bias)`, where the last two are optional."""
    (lhs, rhs, *addends), how = node.operands, _forward(node)
    config, total = JsonConfig.of(node, "cudnn_conv_backend_config"), _convolved(node, lhs, rhs, how)
    for side in addends[1:]:
        total += _times(Term(side).to(total.dtype), config.number("side_input_scale"))
    for bias in addends[:1]:
        total += Term(bias).to(total.dtype).broadcast(total.dims, how.dim_labels.result[1:2])
    mode = config.word("activation_mode", "kNone")
    mode = _CUDNN_MODES[int(mode)] if mode.isdigit() else mode
    if mode == "kLeakyRelu":
        total = total.where(total > 0, total * config.number("leakyrelu_alpha"))
    else:
        total = _ACTIVATIONS[mode[1:].lower()](total)
    return [_narrowed(total, node.shape.arrays()[0].dtype)]


def _padded_for(places: int, size: int, w: WindowDim) -> WindowDim:
    """The window with the high padding that gives it so many places along a dimension of that size."""
    reach = (places - 1) * w.stride + (w.size - 1) * w.window_dilation
    return replace(w, pad_high=reach - (size - 1) * w.base_dilation - w.pad_low)


def input_gradient(node: Instruction) -> list[Instruction]:
    """The output's gradient convolved with the reversed filter, whose input and output features change places."""
    (gradient, weights), forward, result = node.operands, _forward(node), node.shape.arrays()[0]
    labels, groups = forward.dim_labels, forward.feature_group_count
    kernel = Term(weights).transpose(labels.rhs)
    outputs, inputs, *space = kernel.dims
    kernel = kernel.reshape((groups, outputs // groups, inputs, *space)).transpose(
        (0, 2, 1, *range(3, kernel.rank + 1))
    )
    kernel = kernel.reshape((groups * inputs, outputs // groups, *space))
    window = []
    for w, ours, theirs in zip(forward.window, labels.lhs[2:], labels.result[2:]):
        low = (w.size - 1) * w.window_dilation - w.pad_low
        backward = replace(w, stride=w.base_dilation, base_dilation=w.stride, pad_low=low, reversed=not w.reversed)
        window.append(_padded_for(result.dims[ours], gradient.shape.dims[theirs], backward))
    how = replace(
        forward, dim_labels=DimLabels(labels.result, tuple(range(kernel.rank)), labels.lhs), window=tuple(window)
    )
    return [_narrowed(_convolved(node, gradient, kernel.node, how), result.dtype)]


def filter_gradient(node: Instruction) -> list[Instruction]:
    """The input convolved with the output's gradient, summing over the batch."""
    (x, gradient), forward, result = node.operands, _forward(node), node.shape.arrays()[0]
    labels = forward.dim_labels
    window = []
    for w, read, slid, made in zip(forward.window, labels.lhs[2:], labels.result[2:], labels.rhs[2:]):
        backward = WindowDim(gradient.shape.dims[slid], w.window_dilation, w.pad_low, 0, w.base_dilation, w.stride)
        window.append(_padded_for(result.dims[made], x.shape.dims[read], backward))
    swapped = DimLabels(*((order[1], order[0], *order[2:]) for order in (labels.lhs, labels.result, labels.rhs)))
    how = attrs.Convolution(swapped, tuple(window), 1, forward.feature_group_count, forward.operand_precision)
    total = _narrowed(_convolved(node, x, gradient, how), result.dtype)
    return [build.reverse(total, (d for d, w in zip(labels.rhs[2:], forward.window) if w.reversed))]


def cholesky(node: Instruction) -> list[Instruction]:
    (matrix,) = node.operands
    return [build.make(Op.CHOLESKY, [matrix], attrs.Cholesky(JsonConfig.of(node).flag("lower")))]


def triangular_solve(node: Instruction) -> list[Instruction]:
    config = JsonConfig.of(node)
    left_side, lower, unit_diagonal = (config.flag(key) for key in ("left_side", "lower", "unit_diagonal"))
    how = attrs.TriangularSolve(left_side, lower, unit_diagonal, config.word("transpose_a", "NO_TRANSPOSE"))
    return [build.make(Op.TRIANGULAR_SOLVE, node.operands, how)]
