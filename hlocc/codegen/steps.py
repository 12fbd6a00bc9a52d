"""Emits the steps of a kernel: one small case for each."""

from collections.abc import Sequence
from functools import partial, reduce
from itertools import groupby
from operator import and_
from typing import cast

from hlocc.codegen.builder import Value, Variable
from hlocc.codegen.ffts import emit_transform
from hlocc.codegen.folds import FoldRegisters
from hlocc.codegen.kernel import Kernel
from hlocc.codegen.locals import pick
from hlocc.codegen.maxima import RunningMaximum
from hlocc.codegen.memory import load, store
from hlocc.codegen.mma import WarpRegisters
from hlocc.codegen.radix import emit_radix_sort
from hlocc.codegen.roles import emit_roles
from hlocc.codegen.scalar.convert import convert
from hlocc.codegen.scalar.floats import fma, is_nan
from hlocc.codegen.scans import emit_prefixes
from hlocc.codegen.scatters import emit_update
from hlocc.codegen.selections import emit_selection
from hlocc.codegen.sorts import emit_network
from hlocc.codegen.staging import emit_stage, masked, round_in_place, to_tf32, write_boxes
from hlocc.codegen.syncs import emit_sync
from hlocc.codegen.tile import Tile, each, points, registers
from hlocc.codegen.wgmma import WarpgroupRegisters
from hlocc.codegen.words import to_words
from hlocc.index.expr import Expr, Index, Term, guards_of
from hlocc.ir.dtypes import DType
from hlocc.kernel import steps as s
from hlocc.kernel.storage import Accumulator, Buffer, Fragments, Local, Total
from hlocc.tiling.ffts import Transform
from hlocc.tiling.radix import RadixSort
from hlocc.tiling.scans import Prefixes
from hlocc.tiling.scatters import Update
from hlocc.tiling.sorts import Network, Selection


class StepEmitter:
    def __init__(self, k: Kernel, steps: s.Steps) -> None:
        self.k, self.builder = k, k.builder
        self._running = {renew.maximum for renew in s.steps_of(s.Renew, steps)}
        self._accumulators: dict[Accumulator, WarpRegisters | WarpgroupRegisters] = {}
        self._totals: dict[Total, FoldRegisters] = {}
        self._maxima: dict[Total, RunningMaximum] = {}
        self._fragments: dict[Fragments, list[Variable]] = {}
        self._locals: dict[Local, list[Variable]] = {}

    def emit(self, steps: Sequence[s.Step]) -> None:
        for kind, group in groupby(steps, type):
            batch = list(group)
            if kind is s.Role:
                emit_roles(self.builder, [step for step in batch if isinstance(step, s.Role)], self.emit)
                continue
            # Loads go ahead of stores, so that they overlap, and so that an output can overwrite an input.
            for step in batch:
                if isinstance(step, s.Write) or (isinstance(step, s.Stage) and not step.copy.is_asynchronous):
                    self._compute(step)
            for step in batch:
                self._emit(step)

    def _compute(self, step: s.Step) -> None:
        for node, at, _ in step.needs:
            self.k.read(node, at)

    def _emit(self, step: s.Step) -> None:
        k = self.k
        match step:
            case s.Loop(digit, steps):
                with k.indices.loop(digit, step.first, step.stop):
                    self.emit(steps)
            case s.Persist(grid, steps):
                with k.indices.blocks(grid):
                    self.emit(steps)
            case s.Let():
                k.indices.bind(step.digit, self._pick(step))
            case s.When():
                self._branch(step)
            case s.While():
                self.builder.repeat_after(partial(self._test, step), partial(self.emit, step.steps))
            case s.If(condition, steps, otherwise):
                holds = k.read(condition.node, condition.at).values[0]
                self.builder.either(holds, partial(self.emit, steps), partial(self.emit, otherwise))
            case s.Keep():
                k.residents[step.node] = partial(self._kept, step)
            case s.Assign():
                self._assign(step)
            case s.Compute():
                self._compute(step)
            case s.Assume(guards, outcomes):
                k.indices.assumed |= frozenset(guards)
                for comparison, outcome in outcomes:
                    k.know(comparison, Tile((), [self.builder.constant(outcome, DType.PRED)]))
            case s.WriteBoxes():
                write_boxes(k, step)
            case s.Write(output, value, offset):
                store(k.indices, k.outputs[output], offset, k.read(value.node, value.at), value.guards)
            case s.Stage():
                emit_stage(k, step)
            case s.Round(stage):
                round_in_place(k, stage)
            case s.Fetch(value, buffer, slot):
                k.know(value, load(k.indices, k.shared.buffer(buffer), slot, slot.guards))
            case s.Advance(ring):
                k.shared.advance(ring)
            case s.Sync():
                emit_sync(k, step)
            case s.Custom():
                self._custom(step)
            case s.Clear(Accumulator()) | s.Pack() | s.Mma() | s.Take(Accumulator()) | s.Rescale(Accumulator()):
                self._product(step)
            case _:
                self._fold(step)

    def _test(self, loop: s.While) -> Value:
        for home in s.steps_of(s.Keep, loop.test):  # They are computed afresh.
            self.k.residents.pop(home.node, None)
        self.emit(loop.test)
        return cast(Value, self.k.read(loop.condition.node, loop.condition.at).values[0])

    def _kept(self, home: s.Keep, at: Index) -> Tile[Value]:
        slot = home.layout.slot(at)
        if isinstance(home.storage, Buffer):
            return load(self.k.indices, self.k.shared.buffer(home.storage), slot, guards_of(at))
        variables = self._locals[home.storage]
        return pick(self.k.indices, lambda i: variables[i].value, len(variables), slot)

    def _assign(self, step: s.Assign) -> None:
        local, values = step.local, self.k.read(step.value.node, step.value.at)
        if local not in self._locals:
            zero = self.builder.constant(0, local.dtype)
            self._locals[local] = [self.builder.variable(zero) for _ in range(local.size)]
        for point in points(registers([step.slot])):
            _, slot = self.k.indices.split(step.slot, point)
            self._locals[local][slot].value = values[point]

    def _product(self, step: s.Step) -> None:
        match step:
            case s.Clear(Accumulator() as accumulator):
                kind = WarpgroupRegisters if accumulator.atom.is_asynchronous else WarpRegisters
                self._accumulators[accumulator] = kind(self.k, accumulator)
            case s.Pack():
                self._pack(step)
            case s.Mma(accumulator, left):
                if not step.adds:
                    self._product(s.Clear(accumulator))
                held = [word.value for word in self._fragments[left]] if isinstance(left, Fragments) else []
                self._accumulators[accumulator].multiply(step, held)
            case s.Rescale(Accumulator() as accumulator, maximum):
                self._accumulators[accumulator].scale(self._maxima[maximum].shrinkage)
            case s.Take(Accumulator() as accumulator, value):
                digits = tuple(digit for digit in accumulator.layout.digits if digit.size > 1)
                self.k.know(value, Tile(digits, self._accumulators[accumulator].values(value.node.shape.dtype)))

    def _pack(self, step: s.Pack) -> None:
        fragments, tile = step.fragments, masked(self.k, step.value)
        for _ in range(step.piece):
            tile = each(_remainder if step.is_cut or step.piece > 1 else _second_of_two, tile)
        tile = each(_upper_half, tile) if step.is_cut else tile
        values = [convert(tile[point], fragments.dtype) for point in points(fragments.layout.digits)]
        if fragments.dtype is DType.F32:  # Its registers go down before they go across.
            values = [values[first + i] for first in range(0, len(values), 4) for i in (0, 2, 1, 3)]
            values = values if step.is_rounded else list(map(to_tf32, values))
        words = to_words(values)
        if fragments not in self._fragments:
            self._fragments[fragments] = [self.builder.variable(word) for word in words]
            return
        if step.value.node.shape.dtype is fragments.dtype:
            words = [_redefined(word) for word in words]
        for variable, word in zip(self._fragments[fragments], words):
            variable.value = word

    def _fold(self, step: s.Step) -> None:
        k = self.k
        match step:
            case s.Clear(Total() as total):
                self._totals[total] = k.start_fold(total)
                if total in self._running:
                    self._maxima[total] = RunningMaximum(k, self._totals[total])
            case s.Accumulate(total, axis):
                k.accumulate(self._totals[total], total.fold, axis)
            case s.Share(total, buffers):
                self._totals[total].share(k.indices, [k.shared.buffer(x) for x in buffers], k.threads)
            case s.Reduce(total, digit, ()):
                self._totals[total].reduce_lanes(k.indices, digit)
            case s.Reduce(total, digit, buffers):
                self._totals[total].reduce_warps(k.indices, digit, [k.shared.buffer(x) for x in buffers], k.threads)
            case s.Take(Total() as total, value):
                k.know(value, self._totals[total].result())
            case s.PeekMaximum(maximum):
                self._maxima[maximum].peek(step)
            case s.Renew(maximum):
                self._maxima[maximum].renew(step)
            case s.Rescale(Total() as total, maximum):
                sums, factors = self._totals[total], self._maxima[maximum].shrinkage
                sums.totals = each(lambda values, factor: (values[0] * factor,), sums.totals, factors)
            case _:
                raise AssertionError(f"no case for {type(step).__name__}")

    def _custom(self, step: s.Custom) -> None:
        match step:
            case Update():
                emit_update(self.k, step)
            case Network():
                emit_network(self.k, step)
            case RadixSort():
                emit_radix_sort(self.k, step)
            case Selection():
                emit_selection(self.k, step)
            case Transform():
                emit_transform(self.k, step)
            case Prefixes(writes=writes):
                emit_prefixes(self.k, step, lambda: self.emit(writes))

    def _pick(self, step: s.Let) -> Value:
        def clamped(bound: Expr) -> Value:
            value = self.k.indices.value(bound, {})
            value = (value < step.digit.hi).select(value, step.digit.hi) if bound.hi > step.digit.hi else value
            return ((value > 0).select(value, 0) if bound.lo < 0 else value).resize(DType.S32)

        return reduce(lambda a, b: (a < b if step.pick == "min" else a > b).select(a, b), map(clamped, step.values))

    def _branch(self, step: s.When) -> None:
        k = self.k
        results = [self._variables(result.node.shape.dtype, [*result.at, *result.guards]) for result in step.results]

        def take(steps: s.Steps) -> None:
            assumed = k.indices.assumed
            self.emit(steps)
            for result, variables in zip(step.results, results):
                values = masked(k, result)
                for point in points(variables.digits):
                    variables[point].value = values[point]
            k.indices.assumed = assumed

        if step.margins:
            holds = reduce(and_, (k.indices.value(margin, {}) >= 0 for margin in step.margins))
            self.builder.either(holds, lambda: take(step.steps), lambda: take(step.otherwise))
        else:
            take(step.steps)
        for result, variables in zip(step.results, results):
            k.know(result, each(lambda variable: variable.value, variables))

    def _variables(self, dtype: DType, terms: Sequence[Term]) -> Tile[Variable]:
        return Tile.of(registers(terms), lambda _: self.builder.variable(self.builder.constant(0, dtype)))


def _upper_half(value: Value) -> Value:
    """The bf16 that an f32 begins with. Rounding to it and widening again would take the slow conversion unit."""
    return (value.bitcast(DType.U32) & 0xFFFF0000).bitcast(DType.F32)


def _remainder(value: Value) -> Value:
    """An infinity leaves nothing."""
    piece = _upper_half(value)
    return value.eq(piece).select(0.0, value - piece)


def _second_of_two(value: Value) -> Value:
    """Up to an ulp of the f32 more than the remainder, since a zero would make NaN of an infinity that it meets."""
    rest = fma(_upper_half(value), 2.0**-24 - 1, value)
    return is_nan(rest).select(value, rest)


def _redefined(word: Value) -> Value:
    """The same word, times a 1 that ptxas cannot see.

    Were it a mere move, ptxas would compute the word in place, before the wait for the product that reads it there,
    and then run the products one at a time.
    """
    one = word.builder.call("llvm.nvvm.read.ptx.sreg.nctaid.z", DType.U32)
    return word.builder.asm("mul.lo.u32 $0, $1, $2;", [DType.U32], word, one, ordered=True)[0]
