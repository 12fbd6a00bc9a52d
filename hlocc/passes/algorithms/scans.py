"""Scans get the one form that has a kernel: an elementwise body whose outputs are its carries, over enough lines."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from hlocc.index.digits import ceil_div
from hlocc.index.folds import identity, initial_values
from hlocc.ir import attrs, build
from hlocc.ir.attrs import WindowDim
from hlocc.ir.dtypes import DType
from hlocc.ir.graph import Computation, Instruction, Module
from hlocc.ir.ops import Kind, Op
from hlocc.ir.queries import reducer_op, scalar_constant
from hlocc.ir.term import Term, concatenate
from hlocc.options import Options
from hlocc.passes.legalise.driver import expand, packed_like
from hlocc.passes.legalise.mapping import map_elements
from hlocc.passes.legalise.scans import scan_as_loop
from hlocc.passes.manager import Pass
from hlocc.support.frozen import frozen
from hlocc.target import Target
from hlocc.tiling.lines import Lines
from hlocc.tiling.reductions import SHORT_FOLD

BLOCK_COLUMNS = 8  # The fewest lines side by side that a block takes.
SHORTEST_PART = 4096  # Elements for one block.
FEWEST_PARTS = 8  # Fewer would not pay for two more launches.


def fit_scans(module: Module, options: Options) -> Module:
    rules = {Op.SCAN: scan, Op.REDUCE_WINDOW: cumulative_window}
    return expand(module, {op: partial(rule, target=options.target) for op, rule in rules.items()})


def scan(node: Instruction, target: Target) -> Instruction:
    how, axis = node.attrs_as(attrs.Scan), Lines.of(node).axis
    count, step = how.num_carries, _on_scalars(node.calls[0])
    inputs, initial = [Term(x) for x in node.operands[:count]], [Term(x) for x in node.operands[count:]]
    if step is None or len(initial) != count:
        return scan_as_loop(node)
    outputs, carries = step.results[:-count], step.results[-count:]
    types = [x.shape.dtype for x in (*node.operands, *step.parameters, *carries)]
    if types != [x.dtype for x in inputs] * 5:
        return scan_as_loop(node)
    join = build.extracted(step.name, step.parameters, build.one_or_tuple(carries))
    scanner = Scanner(join, axis, how.is_reverse)
    results = prefixes = scanner.scan(inputs, initial, target)
    if outputs != carries:
        arguments = [x.node for x in (*inputs, *map(scanner.shifted, prefixes, initial))]
        results = [Term(x) for x in map_elements(step, arguments)[:-count]]
    return packed_like(node.shape, [x.node for x in (*results, *map(scanner.last, prefixes))])


def cumulative_window(node: Instruction, target: Target) -> Instruction | None:
    """A window that reaches from each element to one end, as older JAX writes `cumsum`. It reorders the fold."""
    moving = [(d, dim) for d, dim in enumerate(node.attrs_as(attrs.Windowed).window) if dim != WindowDim()]
    if len(moving) != 1:
        return None
    ((axis, dim),), dims, reducer = moving, node.operands[0].shape.dims, node.calls[0]
    directions = WindowDim(dim.size, pad_low=dim.size - 1), WindowDim(dim.size, pad_high=dim.size - 1)
    if dim not in directions or not SHORT_FOLD < dims[axis] <= dim.size:
        return None
    initial = [Term(x).broadcast(dims[:axis] + dims[axis + 1 :]) for x in initial_values(node)]
    count = len(initial)
    join = build.extracted(reducer.name, reducer.parameters[count:] + reducer.parameters[:count], reducer.root)
    prefixes = Scanner(join, axis, dim.pad_high > 0).scan([Term(x) for x in node.operands[:count]], initial, target)
    return packed_like(node.shape, [x.node for x in prefixes])


def _on_scalars(body: Computation) -> Computation | None:
    """What the body does at each position, if it is elementwise."""
    dims = body.parameters[0].shape.dims
    new: dict[Instruction, Instruction] = {}
    for node in body.instructions:
        if (literal := scalar_constant(node)) is not None:
            new[node] = build.constant(literal, node.shape.dtype)
        elif node is body.root and node.op is Op.TUPLE:
            new[node] = build.tuple_(new[operand] for operand in node.operands)
        elif (node.op is Op.PARAMETER or node.op.kind is Kind.ELEMENTWISE) and node.shape.is_array:
            new[node] = node.replace(operands=tuple(new[x] for x in node.operands), shape=node.shape.with_dims(()))
        else:
            return None
    if any(node.shape.dims != dims for node in (*body.parameters, *body.results)):
        return None
    return Computation.of(body.name, [new[parameter] for parameter in body.parameters], new[body.root])


@frozen
class Scanner:
    join: Computation  # Of scalars: the elements, then the carries.
    axis: int
    is_reverse: bool

    def scan(self, inputs: Sequence[Term], initial: Sequence[Term], target: Target) -> list[Term]:
        dtype, lines = inputs[0].dtype, Lines(inputs[0].dims, self.axis)
        if lines.length == 1:
            arguments = [*inputs, *(x.repeat(self.axis, 1) for x in initial)]
            return [Term(x) for x in map_elements(self.join, [x.node for x in arguments])]
        if reducer_op(self.join) is Op.ADD and dtype.is_float and dtype.bits < 32:
            wide = replace(self, join=build.reducer(Op.ADD, DType.F32))
            return [wide.scan([inputs[0].to(DType.F32)], [initial[0].to(DType.F32)], target)[0].to(dtype)]
        blocks = lines.outer * ceil_div(lines.inner, BLOCK_COLUMNS)
        each = SHORTEST_PART // min(lines.inner, BLOCK_COLUMNS)
        parts = min(4 * target.multiprocessors // blocks, lines.length // each)
        return self._whole(inputs, initial) if parts < FEWEST_PARTS else self._in_parts(inputs, initial, parts)

    def last(self, x: Term) -> Term:
        return x.at(self.axis, 0 if self.is_reverse else x.dims[self.axis] - 1)

    def shifted(self, x: Term, first: Term) -> Term:
        """One step later: what was carried into each position."""
        length, first = x.dims[self.axis], first.repeat(self.axis, 1)
        if length == 1:
            return first
        rest = x.slice(self.axis, self.is_reverse, length - 1 + self.is_reverse)
        return concatenate([rest, first] if self.is_reverse else [first, rest], self.axis)

    def _whole(self, inputs: Sequence[Term], initial: Sequence[Term]) -> list[Term]:
        def step(*slices: Instruction) -> Instruction:
            return build.tuple_(map_elements(self.join, slices) * 2)

        body = build.computation(self.join.name, [x.node.shape for x in initial] * 2, step)
        how = attrs.Scan((self.axis,), len(initial), self.is_reverse, is_associative=True)
        node = build.make(Op.SCAN, [x.node for x in (*inputs, *initial)], how, calls=[body])
        return [Term(x) for x in build.elements(node)[: len(inputs)]]

    def _in_parts(self, inputs: Sequence[Term], initial: Sequence[Term], parts: int) -> list[Term]:
        """The total of each part, a scan of those, and then a scan of each part from what comes before it."""
        axis, dims, within = self.axis, inputs[0].dims, replace(self, axis=self.axis + 1)
        each = ceil_div(dims[axis], parts * 16) * 16
        parts = ceil_div(dims[axis], each)
        spare = parts * each - dims[axis]
        low = spare * self.is_reverse  # The padding is scanned last, so it may be anything.
        padded = (Term(build.pad_along(x.node, x.lift(0).node, axis, low, spare - low)) for x in inputs)
        divided = [x.reshape((*dims[:axis], parts, each, *dims[axis + 1 :])) for x in padded]
        starts = list(map(self.shifted, self._whole(within._totals(divided), initial), initial))
        joined = (x.reshape((*dims[:axis], parts * each, *dims[axis + 1 :])) for x in within._whole(divided, starts))
        return [x.slice(axis, low, low + dims[axis]) for x in joined]

    def _totals(self, inputs: Sequence[Term]) -> list[Term]:
        """A reduction may swap its operands, so only a commutative operation can use one."""
        if reducer_op(self.join):
            reduce = partial(build.reduce, inputs[0].node, dimensions=[self.axis], combiner=self.join)
            if (neutral := identity(reduce(inputs[0].lift(0).node))) is not None:
                return [Term(reduce(inputs[0].lift(neutral).node))]
        length = inputs[0].dims[self.axis]
        first = [x.at(self.axis, (length - 1) * self.is_reverse) for x in inputs]
        rest = [x.slice(self.axis, 1 - self.is_reverse, length - self.is_reverse) for x in inputs]
        return list(map(self.last, self._whole(rest, first)))


FIT_SCANS = Pass("fit-scans", fit_scans, "Makes scans and cumulative windows parallel; splits those with few lines.")
