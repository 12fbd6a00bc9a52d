"""Reads the custom calls that XLA and JAX put into modules back into plain HLO."""

import re
from collections.abc import Callable, Mapping
from functools import partial

from hlocc.diagnostics import CompileError
from hlocc.ir import attrs, build
from hlocc.ir.dtypes import DType
from hlocc.ir.graph import Instruction, Module
from hlocc.ir.ops import Op
from hlocc.ir.shapes import Shape
from hlocc.options import Options
from hlocc.passes.legalise import vendor_calls
from hlocc.passes.legalise.backend_config import MalformedCall
from hlocc.passes.legalise.driver import expand, packed_like, zeros
from hlocc.passes.legalise.linear_algebra import calls as solver_calls
from hlocc.passes.manager import Pass

# A reader gives a call's leading results. Any others are workspaces and status codes, for which zeros will do.
Reader = Callable[[Instruction], list[Instruction]]

_ANNOTATIONS = (
    *("LayoutConstraint", "MoveToDevice", "MoveToHost", "PinToDevice", "ShardBarrierFrom", "ShardBarrierTo"),
    *("SPMDFullToShardShape", "SPMDShardToFullShape", "Sharding", "annotate_device_placement"),
    *("xla.sdy.FuncResultSharding", "xla.sdy.PropagationBarrier"),
)


def _identity(node: Instruction) -> list[Instruction]:
    (operand,) = node.operands
    return build.elements(operand)


def _top_k(node: Instruction) -> list[Instruction]:
    (operand,) = node.operands
    return build.elements(build.make(Op.TOPK, [operand], attrs.TopK(node.shape.elements[0].dims[-1])))


def _radix_sort(node: Instruction) -> list[Instruction]:
    descending = re.search(r'descending\\?"?\s*[:=]\s*true', node.extra("backend_config") or "")
    keys = node.operands[0].shape

    def before(a: Instruction, b: Instruction, *values: Instruction) -> Instruction:
        return build.compare("GT" if descending else "LT", a, b, total_order=keys.dtype.is_float)

    comparator = build.computation("by_key", [Shape(x.shape.dtype) for x in node.operands for _ in range(2)], before)
    return build.elements(build.sort(node.operands, keys.rank - 1, comparator))


def _pad_to_static(node: Instruction) -> list[Instruction]:
    (padded,) = (original,) = node.operands
    for d, bound in enumerate(original.shape.dims):
        padded = build.make(Op.SET_DIMENSION_SIZE, [padded, build.constant(bound, DType.S32)], attrs.Dims((d,)))
    sizes = (build.make(Op.GET_DIMENSION_SIZE, [original], attrs.Dims((d,))) for d in range(original.shape.rank))
    return [padded, *sizes]


def _slice_to_dynamic(node: Instruction) -> list[Instruction]:
    result, *sizes = node.operands
    for d in node.shape.dynamic:
        result = build.make(Op.SET_DIMENSION_SIZE, [result, sizes[d]], attrs.Dims((d,)))
    return [result]


READERS: dict[str, Reader] = {
    **dict.fromkeys(_ANNOTATIONS, _identity),
    **solver_calls.readers(Options(libraries=False)),
    "AllocateBuffer": lambda node: [],
    "PadToStatic": _pad_to_static,
    "SliceToDynamic": _slice_to_dynamic,
    "TopK": _top_k,
    "__cub$DeviceRadixSort": _radix_sort,
    "__cublas$gemm": vendor_calls.matmul,
    "__cublas$lt$matmul": vendor_calls.matmul,
    "__cublas$lt$matmul$f8": vendor_calls.matmul,
    "__cublas$triangularSolve": vendor_calls.triangular_solve,
    "__cudnn$convBackwardFilter": vendor_calls.filter_gradient,
    "__cudnn$convBackwardInput": vendor_calls.input_gradient,
    "__cudnn$convBiasActivationForward": vendor_calls.convolution,
    "__cudnn$convForward": vendor_calls.convolution,
    "__cusolver$cholesky": vendor_calls.cholesky,
    "__gpu$TopK": _top_k,
    "xla.gpu.ext.cub_sort_keys": _radix_sort,
    "xla.gpu.ext.cub_sort_pairs": _radix_sort,
}


def _read(readers: Mapping[str, Reader], node: Instruction) -> Instruction | None:
    """Nothing has verified a custom call. One in a form that its reader does not know stays an unknown call."""
    target = node.attrs_as(attrs.CustomCall).custom_call_target
    if target not in readers:
        return None
    try:
        if target not in _ANNOTATIONS and not all(x.shape.is_array for x in node.operands):
            raise MalformedCall("its operands must be arrays")
        results = readers[target](node)
    except MalformedCall as reason:
        raise CompileError(node.span, f"'{node.name}' is not a valid call of '{target}': {reason}") from None
    except (CompileError, ArithmeticError, LookupError, ValueError):
        return None
    declared = node.shape.elements if node.shape.is_tuple else (node.shape,)
    if len(results) > len(declared) or not all(x.shape.compatible(shape) for x, shape in zip(results, declared)):
        return None
    return packed_like(node.shape, [*results, *map(zeros, declared[len(results) :])])


def read_custom_calls(module: Module, options: Options) -> Module:
    return expand(module, {Op.CUSTOM_CALL: partial(_read, READERS | solver_calls.readers(options))})


READ_CUSTOM_CALLS = Pass(
    "read-custom-calls", read_custom_calls, "Turns XLA's library calls and annotations back into plain HLO."
)
