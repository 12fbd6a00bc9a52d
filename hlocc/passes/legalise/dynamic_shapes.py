"""Bounded dynamic shapes as static arrays of the bound's size, with each dynamic size a scalar beside them.

What comes in from outside (a parameter, an infeed, a custom call's result) is as large as its bound. What goes out is
filled up to its bound with zeros.
"""

from collections.abc import Sequence

from hlocc.diagnostics import CompileError
from hlocc.ir import build
from hlocc.ir.graph import Computation, Instruction, Module
from hlocc.ir.ops import Op
from hlocc.ir.shapes import Shape
from hlocc.options import Options
from hlocc.passes.legalise.driver import converted
from hlocc.passes.legalise.dynamic_rules import rules
from hlocc.passes.legalise.padded import Padded, Place, static_shape
from hlocc.passes.manager import Pass

_SIZE_OPS = {Op.DYNAMIC_RESHAPE, Op.GET_DIMENSION_SIZE, Op.SET_DIMENSION_SIZE}


def pad_dynamic_shapes(module: Module, options: Options) -> Module:
    shapes = {node.shape for computation in module.computations for node in computation.instructions}
    has_sizes = any(computation.ops & _SIZE_OPS for computation in module.computations)
    if not has_sizes and all(shape == static_shape(shape) for shape in shapes):
        return module
    return module.replace(entry=_static_throughout(module.entry))


def _static_throughout(computation: Computation) -> Computation:
    parameters = [parameter.replace(shape=static_shape(parameter.shape)) for parameter in computation.parameters]
    result, effects = _run(computation, [Padded(parameter) for parameter in parameters])
    return Computation.of(computation.name, parameters, build.inherit(result.zero_filled(), computation.root), effects)


def _run(computation: Computation, arguments: Sequence[Padded]) -> tuple[Padded, list[Instruction]]:
    """The computation's result for these arguments, and its effects."""
    new = dict(zip(computation.parameters, arguments))
    effects: list[Instruction] = []
    for node in computation.instructions:
        if node not in new:
            new[node] = value = _translated(node, [new[operand] for operand in node.operands], effects)
            for made in (value.node, *(size.node for size in value.sizes.values())):
                build.inherit(made, node)
    return new[computation.root], effects


def _translated(node: Instruction, operands: list[Padded], effects: list[Instruction]) -> Padded:
    if node.op in (Op.WHILE, Op.CONDITIONAL):
        carrier, places = _loop(node, *operands) if node.op is Op.WHILE else _conditional(node, *operands)
        effects += [carrier] * carrier.has_effect
        return Padded.unpacked(carrier, places)
    if node.op in (Op.CUSTOM_CALL, Op.OUTFEED):
        operands = [Padded(x.zero_filled()) for x in operands]
    calls = tuple(map(_static_throughout, node.calls))
    static = node.replace(operands=tuple(x.node for x in operands), shape=static_shape(node.shape), calls=calls)
    if node.op not in _SIZE_OPS and not any(x.sizes for x in operands):
        effects += [static] * static.has_effect
        return Padded(static)
    if node.op not in rules:
        dynamic = next(original for original, x in zip(node.operands, operands) if x.sizes)
        raise CompileError(node.span, f"'{node.op}' needs static shapes, but '{dynamic.name}' has a dynamic size")
    result = rules[node.op](static.replace(name=""), operands, node.shape)
    return Padded(converted(result.node, node.shape), result.sizes)


def _callee(computation: Computation, shape: Shape, places: list[Place]) -> tuple[Computation, Padded]:
    """The computation for an argument packed with these sizes, and its result, which is not yet packed."""
    parameter = build.parameter(0, shape, computation.parameters[0].name)
    result, effects = _run(computation, [Padded.unpacked(parameter, places)])
    return Computation.of(computation.name, [parameter], result.node, effects), result


def _returning(callee: Computation, result: Padded, places: list[Place]) -> Computation:
    root = build.inherit(result.packed(places), callee.root)
    return callee.ending_in(root, callee.effects)


def _loop(node: Instruction, initial: Padded) -> tuple[Instruction, list[Place]]:
    """The state carries every size that is dynamic at the start or becomes so in the body."""
    places = sorted(initial.sizes)
    while True:
        state = initial.packed(places)
        body, result = _callee(node.calls[1], state.shape, places)
        if set(result.sizes) <= set(places):
            break
        places = sorted({*places, *result.sizes})
    condition, _ = _callee(node.calls[0], state.shape, places)
    calls = condition, _returning(body, result, places)
    return node.replace(operands=(state,), shape=state.shape, calls=calls), places


def _conditional(node: Instruction, selector: Padded, *arguments: Padded) -> tuple[Instruction, list[Place]]:
    packed = [x.packed(sorted(x.sizes)) for x in arguments]
    branches = [_callee(c, whole.shape, sorted(x.sizes)) for c, whole, x in zip(node.calls, packed, arguments)]
    places = sorted({place for _, result in branches for place in result.sizes})
    calls = tuple(_returning(branch, result, places) for branch, result in branches)
    return node.replace(operands=(selector.node, *packed), shape=calls[0].root.shape, calls=calls), places


PAD_DYNAMIC_SHAPES = Pass(
    "pad-dynamic-shapes",
    pad_dynamic_shapes,
    "Holds dynamic arrays at their bounds, and masks what lies past their sizes.",
)
