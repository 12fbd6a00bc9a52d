"""Replaces calls, fusions and asynchronous wrappers with the instructions that they hold."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np

from hlocc.diagnostics import CompileError
from hlocc.ir.attrs import Dims, Literal, TupleIndex
from hlocc.ir.graph import Computation, Instruction, Module
from hlocc.ir.metadata import called_from, has_source, metadata_chain
from hlocc.ir.ops import Op
from hlocc.ir.shapes import Shape
from hlocc.options import Options
from hlocc.passes.manager import Pass
from hlocc.passes.relink import relink
from hlocc.support.frozen import frozen

MAX_INSTRUCTIONS = 2_000_000  # In one computation. Calls that each call the next twice pass any limit in a few lines.
WRAPPERS = (Op.CALL, Op.FUSION, Op.ASYNC_START)

_notes_callers = ContextVar("notes_callers", default=False)


@contextmanager
def noting_callers() -> Iterator[None]:
    """In the block, each inlined instruction keeps the source lines of its calls. Only reports pay for that."""
    outer = _notes_callers.set(True)
    try:
        yield
    finally:
        _notes_callers.reset(outer)


@frozen
class _Call:
    caller: Instruction
    arguments: Sequence[Instruction]


# A copying of one computation. It yields each call that it meets and is sent the result, so nothing recurses.
_Copying = Generator[_Call, Instruction, Instruction]


def inline(module: Module, options: Options) -> Module:
    _check_size(module)
    kept = {module.entry}
    for computation in module.computations:
        kept.update(callee for node in computation.callers if node.op not in WRAPPERS for callee in node.calls)
    flat: dict[Computation, Computation] = {}
    for computation in module.computations:
        if computation in kept:
            flat[computation] = _Flattener(flat).flatten(computation)
    return module if flat[module.entry] is module.entry else module.replace(entry=flat[module.entry])


def _check_size(module: Module) -> None:
    """Loop bodies and branches count wherever they are used, since each use gets thunks of its own."""
    sizes: dict[Computation, int] = {}
    for computation in module.computations:
        size = len(computation.instructions)
        for node in computation.callers:
            size += sum(sizes[callee] for callee in node.calls)
            if size > MAX_INSTRUCTIONS:
                message = f"with its calls inlined, '{computation.name}' has over {MAX_INSTRUCTIONS:,} instructions"
                raise CompileError(node.span, message)
        sizes[computation] = size


class _Flattener:
    """Copies a computation from the top down, so that each instruction of the result is made once."""

    def __init__(self, flat: dict[Computation, Computation]) -> None:
        self.flat = flat  # The finished loop bodies, branches and reducers.
        self.effects: list[Instruction] = []
        self.in_flight: dict[Instruction, _Call | Instruction] = {}  # A handle's result, or its call while incomplete.

    def flatten(self, computation: Computation) -> Computation:
        if Op.ASYNC_DONE not in computation.ops and not any(map(self._changes, computation.callers)):
            return computation
        stack = [self._copy(computation, computation.parameters, ())]
        result = None
        while stack:
            try:
                call = stack[-1].send(result) if result else next(stack[-1])
            except StopIteration as finished:
                stack.pop()
                result = finished.value
            else:
                stack.append(self._copy(call.caller.calls[0], call.arguments, metadata_chain(call.caller)))
                result = None
        assert result
        return computation.ending_in(result, self.effects)

    def _changes(self, caller: Instruction) -> bool:
        return caller.op in WRAPPERS or any(self.flat[c] is not c for c in caller.calls)

    def _copy(self, computation: Computation, arguments: Sequence[Instruction], calls: tuple[str, ...]) -> _Copying:
        """`calls` is the metadata of those that lead here, innermost first."""
        new = dict(zip(computation.parameters, arguments))
        has_lines = _notes_callers.get() and any(map(has_source, calls))
        for original in computation.instructions:
            if original in new:
                continue
            node = relink(original, new)
            if calls and not node.extra("metadata"):
                node = node.with_extra("metadata", calls[0])
            if has_lines:
                node = called_from(node, calls)
            if node.op in (Op.CALL, Op.FUSION):
                node = yield _Call(node, node.operands)
            elif node.op in (Op.ASYNC_START, Op.ASYNC_UPDATE):
                node = yield from self._start_or_update(node)
            elif node.op is Op.ASYNC_DONE:
                node = self._finish(node)
            else:
                if node.calls or node is original:
                    node = node.replace(calls=tuple(self.flat[callee] for callee in node.calls))
                if node.has_effect:
                    self.effects.append(node)
            new[original] = node
        return new[computation.root]

    def _start_or_update(self, node: Instruction) -> _Copying:
        """Run the call as soon as it has all its operands. The handle becomes a tuple that holds the result."""
        if node.op is Op.ASYNC_START:
            state: _Call | Instruction = _Call(node, node.operands)
        elif (earlier := self.in_flight.get(node.operands[0])) is None:
            return node.operands[0]  # The handle came through a loop or a tuple.
        elif isinstance(earlier, _Call):
            state = _Call(earlier.caller, (*earlier.arguments, *node.operands[1:]))
        else:
            state = earlier
        if isinstance(state, _Call) and len(state.arguments) == len(state.caller.calls[0].parameters):
            state = yield state
        parts = [_filler(shape) for shape in node.shape.elements]
        if isinstance(state, Instruction) and state.shape.compatible(parts[1].shape):
            parts[1] = state
        handle = Instruction(Op.TUPLE, tuple(parts), shape=node.shape, name=node.name, span=node.span)
        self.in_flight[handle] = state
        return handle

    def _finish(self, done: Instruction) -> Instruction:
        [handle] = done.operands
        result = self.in_flight.get(handle)
        if isinstance(result, _Call):
            raise CompileError(done.span, f"'{done.name}' ends a call that has not been given all its operands")
        return result or done.replace(op=Op.GET_TUPLE_ELEMENT, attrs=TupleIndex(1), calls=(), extras=())


def _filler(shape: Shape) -> Instruction:
    """Some value of the shape, for the parts of a handle that are opaque."""
    if shape.is_tuple:
        return Instruction(Op.TUPLE, tuple(map(_filler, shape.elements)), shape=shape)
    if not shape.is_array:
        return Instruction(Op.AFTER_ALL, (), shape=shape)
    zero = Instruction(Op.CONSTANT, (), Literal((np.zeros((), shape.dtype.numpy),)), shape=Shape(shape.dtype))
    return Instruction(Op.BROADCAST, (zero,), Dims(), shape=shape)


INLINE = Pass("inline", inline, "Replaces calls, fusions and asynchronous wrappers with what they hold.")
