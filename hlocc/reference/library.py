"""The custom calls that XLA itself puts into modules: what the libraries behind them compute."""

import json
import re
from collections.abc import Callable, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from hlocc.diagnostics import CompileError
from hlocc.ir.attrs import Array, Convolution, CustomCall, Dot, TopK, TriangularSolve
from hlocc.ir.graph import Instruction
from hlocc.ir.shapes import Shape
from hlocc.reference import contractions, numerical, solver_calls
from hlocc.reference.movement import along
from hlocc.reference.numbers import widest
from hlocc.reference.reductions import top_k
from hlocc.reference.values import flatten, resized, zeros

Config = dict[str, Any]

# Each takes the value and cuDNN's slope below zero. cuBLASLt's GELU is the approximation by tanh.
_ACTIVATIONS: dict[str, Callable[[Array, float], Array]] = {
    "none": lambda x, _: x,
    "elu": lambda x, _: np.where(x > 0, x, np.expm1(x)),
    "gelu": lambda x, _: x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))) / 2,
    "leakyrelu": lambda x, slope: np.where(x > 0, x, slope * x),
    "relu": lambda x, _: np.maximum(x, 0),
    "relu6": lambda x, _: np.clip(x, 0, 6),
    "sigmoid": lambda x, _: 1 / (1 + np.exp(-x)),
    "silu": lambda x, _: x / (1 + np.exp(-x)),
    "tanh": lambda x, _: np.tanh(x),
}
_CUDNN_MODES = ("kNone", "kSigmoid", "kRelu", "kRelu6", "kReluX", "kTanh", "kBandPass", "kElu", "kLeakyRelu")


def _config(node: Instruction, section: str = "") -> Config:
    """Older dumps quote the JSON, and have the section's fields at its top."""
    try:
        config = json.loads(node.extra("backend_config") or "{}")
        config = json.loads(config) if isinstance(config, str) else config
        return dict(config.get(section, config))
    except (ValueError, TypeError, AttributeError):
        raise CompileError(node.span, f"the backend_config of '{node.name}' is not a JSON object") from None


def _is_set(node: Instruction, flag: str) -> bool:
    """In JSON, quoted or not, or in the MLIR dictionary that JAX's own calls have."""
    return bool(re.search(rf'\b{flag}[\\"\s]*[:=]\s*true', node.extra("backend_config") or ""))


def _activated(node: Instruction, name: str, x: Array, slope: float = 0) -> Array:
    if name not in _ACTIVATIONS:
        raise CompileError(node.span, f"'{node.name}' has the activation '{name}', which is not supported")
    return _ACTIVATIONS[name](x, slope)


def _saturated(x: Array, shape: Shape) -> Array:
    """The libraries round to the nearest integer, and stop at the largest f8."""
    if shape.dtype.is_float and shape.dtype.bits == 8:
        largest = float(ml_dtypes.finfo(shape.dtype.numpy).max)
        return np.asarray(np.clip(x, -largest, largest))
    return np.rint(x) if shape.dtype.is_integer else x


def _bias(bias: Array, stored: Shape, result: Shape) -> Array:
    """In memory, a bias repeats until it has covered the result."""
    order = result.minor_to_major[::-1]
    repeated = np.tile(bias.transpose(stored.minor_to_major[::-1]).reshape(-1), result.size // max(bias.size, 1))
    return repeated.reshape([result.dims[d] for d in order]).transpose(np.argsort(order))


def _gemm(node: Instruction, a: Array, b: Array, *rest: Array) -> list[Array]:
    """`activation(alpha a b + beta c + bias)`. With f8 come scalars: the scales of a, b and, last, the result."""
    config, shape = _config(node, "gemm_backend_config"), node.shape.arrays()[0]
    numbers = {key: tuple(map(int, dims)) for key, dims in config.get("dot_dimension_numbers", {}).items()}
    lhs, rhs = (
        [numbers.get(f"{side}_{role}_dimensions", ()) for role in ("batch", "contracting")] for side in ("lhs", "rhs")
    )
    algorithm = config.get("precision_config", {}).get("algorithm", "").lower().removeprefix("alg_")
    how = Dot(lhs[0], lhs[1], rhs[0], rhs[1], algorithm=algorithm)
    if [a.shape[d] for d in lhs[0] + lhs[1]] != [b.shape[d] for d in rhs[0] + rhs[1]]:
        raise ValueError("the batch and contracting dimensions of its operands differ")
    alpha = complex(float(config.get("alpha_real", 0)), float(config.get("alpha_imag", 0)))
    total = contractions.contract(a, b, how).reshape(shape.dims) * (alpha if alpha.imag else alpha.real)
    extras = [widest(x) for x in rest]
    addend = float(config["beta"]) * extras.pop(0) if float(config.get("beta", 0)) else 0
    scales = [x for x in extras if not x.ndim]
    total = total * np.prod(scales[:2]) + addend
    epilogue = str(config.get("epilogue", "DEFAULT")).lower().split("_")
    if "bias" in epilogue:
        *_, (bias, stored) = ((x, operand.shape) for x, operand in zip(rest, node.operands[2:]) if x.ndim)
        total = total + _bias(widest(bias), stored, shape)
    activation = next((word for word in epilogue if word not in ("default", "bias", "aux")), "none")
    result = _activated(node, activation, total)
    others = [total] * ("aux" in epilogue) + ([abs(result).max()] if config.get("damax_output") else [])
    return [_saturated(result * scales[-1] if len(scales) > 2 else result, shape), *others]


def _forward(node: Instruction) -> Convolution:
    """The attributes of a cuDNN call describe the forward convolution, also when it computes a gradient."""
    call = node.attrs_as(CustomCall)
    if call.dim_labels is None:
        raise CompileError(node.span, f"'{call.custom_call_target}' needs dim_labels")
    return Convolution(call.dim_labels, call.window, call.feature_group_count, call.batch_group_count)


def _convolution(node: Instruction, x: Array, weights: Array, *rest: Array) -> list[Array]:
    """`activation(scale convolution + bias + side_scale side)`, where the last two are optional."""
    config, how = _config(node, "cudnn_conv_backend_config"), _forward(node)
    total = contractions.convolve(x, weights, how) * float(config.get("conv_result_scale", 1))
    if rest:
        total = total + along(how.dim_labels.result[1], total.ndim, widest(rest[0]))
    if len(rest) > 1:
        total = total + widest(rest[1]) * float(config.get("side_input_scale", 0))
    mode = str(config.get("activation_mode", "kNone"))
    mode = dict(zip(map(str, range(len(_CUDNN_MODES))), _CUDNN_MODES)).get(mode, mode)  # Older dumps give its number.
    total = _activated(node, mode[1:].lower(), total, float(config.get("leakyrelu_alpha", 0)))
    return [_saturated(total, node.shape.arrays()[0])]


def _gradient(adjoint: Callable[..., Array]) -> Callable[..., list[Array]]:
    def call(node: Instruction, a: Array, b: Array) -> list[Array]:
        shape = node.shape.arrays()[0]
        scale = float(_config(node, "cudnn_conv_backend_config").get("conv_result_scale", 1))
        return [_saturated(adjoint(a, b, shape.dims, _forward(node)) * scale, shape)]

    return call


def _cholesky(node: Instruction, a: Array) -> list[Array]:
    return [numerical.cholesky(a, _is_set(node, "lower"))]


def _triangular_solve(node: Instruction, a: Array, b: Array) -> list[Array]:
    left_side, lower, unit_diagonal = (_is_set(node, flag) for flag in ("left_side", "lower", "unit_diagonal"))
    how = TriangularSolve(left_side, lower, unit_diagonal, _config(node).get("transpose_a", "NO_TRANSPOSE"))
    return [numerical.triangular_solve(a, b, how)]


def _top_k(node: Instruction, x: Array) -> Sequence[Array]:
    return top_k(x, TopK(node.shape.elements[0].dims[-1]))


def _radix_sort(node: Instruction, *arrays: Array) -> list[Array]:
    _, order = top_k(arrays[0], TopK(arrays[0].shape[-1], largest=_is_set(node, "descending")))
    return [np.take_along_axis(x, order, axis=-1) for x in arrays]


def _pad_to_static(node: Instruction, x: Array) -> list[Array]:
    return [resized(x, node.operands[0].shape.dims), *map(np.asarray, x.shape)]


def _slice_to_dynamic(node: Instruction, x: Array, *sizes: Array) -> list[Array]:
    return [x[tuple(slice(max(int(sizes[d]), 0) if d in node.shape.dynamic else None) for d in range(x.ndim))]]


_IDENTITIES = (
    *("Sharding", "ShardBarrierFrom", "ShardBarrierTo", "SPMDFullToShardShape", "SPMDShardToFullShape"),
    *("xla.sdy.FuncResultSharding", "xla.sdy.PropagationBarrier"),
    *("LayoutConstraint", "MoveToDevice", "MoveToHost", "PinToDevice", "annotate_device_placement"),
)

# Each gives a call's leading results. The others are workspaces and status codes, and are zeros.
CALLS: dict[str, Callable[..., Sequence[Array]]] = {
    **dict.fromkeys(_IDENTITIES, lambda _, *arrays: arrays),
    **solver_calls.CALLS,
    "AllocateBuffer": lambda _: [],
    "PadToStatic": _pad_to_static,
    "SliceToDynamic": _slice_to_dynamic,
    "TopK": _top_k,
    "__cub$DeviceRadixSort": _radix_sort,
    "__cublas$gemm": _gemm,
    "__cublas$lt$matmul": _gemm,
    "__cublas$lt$matmul$f8": _gemm,
    "__cublas$triangularSolve": _triangular_solve,
    "__cudnn$convBackwardFilter": _gradient(contractions.filter_gradient),
    "__cudnn$convBackwardInput": _gradient(contractions.input_gradient),
    "__cudnn$convBiasActivationForward": _convolution,
    "__cudnn$convForward": _convolution,
    "__cusolver$cholesky": _cholesky,
    "__gpu$TopK": _top_k,
    "xla.gpu.ext.cub_sort_keys": _radix_sort,
    "xla.gpu.ext.cub_sort_pairs": _radix_sort,
}


def call(node: Instruction, operands: Sequence[Array]) -> Sequence[Array]:
    """The verifier knows nothing of these calls, so only evaluating one shows whether its parts agree."""
    target, shapes = node.attrs_as(CustomCall).custom_call_target, node.shape.arrays()
    refusal = f"the operands, backend_config and shape of '{node.name}' do not suit '{target}'"
    try:
        results = CALLS[target](node, *operands)
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise CompileError(node.span, f"{refusal}: {error}") from None
    if len(results) > len(shapes) or not all(map(_fits, results, shapes)):
        raise CompileError(node.span, refusal)
    return [*results, *flatten(zeros(node.shape))[len(results) :]]


def _fits(x: Array, shape: Shape) -> bool:
    return x.ndim == shape.rank and all(x.shape[d] == size or d in shape.dynamic for d, size in enumerate(shape.dims))
