"""Attention's loop over the columns, with mma.sync and cp.async or with wgmma and TMA."""

from collections.abc import Callable, Sequence
from functools import partial

from hlocc.codegen.attention.weights import Weights
from hlocc.codegen.builder import Value
from hlocc.codegen.fragments import load_square, multiply_square
from hlocc.codegen.kernel import Kernel
from hlocc.codegen.memory import SharedBuffer, barrier, shared_pointer
from hlocc.codegen.staging import finish_staging, start_staging, tile_buffer
from hlocc.codegen.tma import copy_boxes
from hlocc.codegen.warpgroups import Ring, specialise
from hlocc.codegen.wgmma import FRAGMENT_WORDS, MatrixAccumulator, SharedMatrix, proxy_fence, wait_for_groups
from hlocc.index.expr import ZERO, Expr
from hlocc.ir.dtypes import DType
from hlocc.ir.graph import Instruction
from hlocc.target import WARPGROUP_SIZE
from hlocc.tiling.attention.operands import Matrix, Operands, Transfer
from hlocc.tiling.attention.plan import Attention
from hlocc.tiling.boxes import ring_bytes
from hlocc.tiling.operands import FRAGMENT_BYTES
from hlocc.tiling.schedule import Step
from hlocc.tiling.tiles import WGMMA_ROWS

Epilogue = Callable[[Callable[[], object]], None]  # It is told how the threads that multiply wait for each other.


def emit_attention(k: Kernel, step: Attention, emit_steps: Callable[[Kernel, Sequence[Step]], None]) -> None:
    def epilogue(meet: Callable[[], object]) -> None:
        meet()  # The results take the operands' place in shared memory.
        emit_steps(k, step.stashes)
        meet()
        emit_steps(k, step.writes)

    (_with_wgmma if step.tiles.specialised else _with_mma)(k, step, epilogue)


def _live_steps(k: Kernel, step: Attention) -> tuple[Value, Value]:
    """The first step that the masks leave anything of, and the end of those."""
    first, end = (k.builder.constant(bound, DType.S32) for bound in (0, step.tiles.step.size))

    def clamped(bound: Expr) -> Value:
        value = k.indices.value(bound, {})
        value = (value < step.tiles.step.size).select(value, step.tiles.step.size)
        return (value > 0).select(value, 0).resize(DType.S32)

    for start in map(clamped, step.masking.starts):
        first = (start > first).select(start, first)
    for stop in map(clamped, step.masking.ends):
        end = (stop < end).select(stop, end)
    return first, end


def _copy_tiles(k: Kernel, transfers: Sequence[Transfer], start: Value) -> None:
    for transfer in transfers:
        buffer = tile_buffer(transfer.staging, start + transfer.offset)
        start_staging(k, transfer.staging, buffer)
        finish_staging(k, transfer.staging, buffer)


def _stage_start(operands: Operands, base: Value, stage: Value) -> Value:
    return base + operands.resident_bytes + stage * operands.stage_bytes


def _with_mma(k: Kernel, step: Attention, epilogue: Epilogue) -> None:
    builder, chain, tiles, operands = k.builder, step.chain, step.tiles, step.operands
    base, ahead, zero = shared_pointer(builder), tiles.stages - 1, builder.constant(0, DType.F32)
    first, end = _live_steps(k, step)

    def stage_of(turn: Value) -> Value:
        return _stage_start(operands, base, turn.in_ring(tiles.stages))

    def fetch(turn: Value) -> None:
        with builder.when(first + turn < end):
            k.indices.bind(tiles.ahead, first + turn)
            _copy_tiles(k, operands.streamed, stage_of(turn))
        builder.asm("cp.async.commit_group;", [], ordered=True)

    def square(matrix: Matrix, start: Value) -> Callable[[Expr, int], Sequence[Value]]:
        buffer = SharedBuffer(start + matrix.offset, matrix.layout.dtype, matrix.layout.swizzle)
        return lambda row, depth: load_square(k, buffer, matrix.layout, row, depth)

    def multiply(totals: list[Value], left: Sequence[Value], right: Matrix, stage: Value) -> list[Value]:
        dtype, columns = right.layout.dtype, square(right, stage)
        for i in range(len(left) // FRAGMENT_WORDS):
            rows = left[i * FRAGMENT_WORDS : (i + 1) * FRAGMENT_WORDS]
            for j in range(0, len(totals), 8):
                others = columns(ZERO + 2 * j, i * FRAGMENT_BYTES // dtype.bytes)
                totals[j : j + 8] = multiply_square(dtype, totals[j : j + 8], rows, others)
        return totals

    _copy_tiles(k, operands.resident, base)
    with builder.loop(ahead) as turn:
        fetch(turn)
    weights = Weights(k, step)
    widths = {dot: tiles.accumulated(dot.shape.dims[2]) for dot in chain.products}
    products = {dot: [builder.variable(zero) for _ in range(width // 2)] for dot, width in widths.items()}
    with builder.loop(end - first) as turn:
        builder.asm(f"cp.async.wait_group {ahead - 1};", [], ordered=True)
        barrier(builder)  # This step's tiles are there, and every warp is done with those about to be replaced.
        fetch(turn + ahead)
        k.indices.bind(tiles.step, first + turn)
        stage, scores = stage_of(turn), []
        for dot in chain.scores:
            left, right = operands.matrices[dot, 0], operands.matrices[dot, 1]
            rows = square(left, base)
            depths = range(0, dot.operands[0].shape.dims[2], FRAGMENT_BYTES // left.layout.dtype.bytes)
            words = [word for depth in depths for word in rows(tiles.warp_row, depth)]
            scores.append(multiply([zero] * (tiles.columns // 2), words, right, stage))
        weights.absorb(scores)
        for dot, totals in products.items():
            before = weights.rescaled([total.value for total in totals])
            after = multiply(before, weights.left_operand(dot), operands.matrices[dot, 1], stage)
            for total, value in zip(totals, after):
                total.value = value
    builder.asm("cp.async.wait_group 0;", [], ordered=True)
    weights.finish([[total.value for total in totals] for totals in products.values()])
    epilogue(lambda: barrier(builder))


def _with_wgmma(k: Kernel, step: Attention, epilogue: Epilogue) -> None:
    builder, chain, tiles, operands = k.builder, step.chain, step.tiles, step.operands
    base, consumers = shared_pointer(builder), tiles.rows // WGMMA_ROWS
    first, end = _live_steps(k, step)
    if computed := [transfer for transfer in operands.resident if not transfer.boxes]:
        _copy_tiles(k, computed, base)
        builder.asm("cp.async.commit_group;", [], ordered=True)
        builder.asm("cp.async.wait_group 0;", [], ordered=True)
        proxy_fence(builder)  # The barrier that must follow is in `specialise`.
    once = Ring(base + step.mbarriers, 1, consumers)
    ring = Ring(base + step.mbarriers + ring_bytes(1), tiles.stages, consumers)
    start_of = partial(_stage_start, operands, base)

    def shared(matrix: Matrix, start: Value) -> SharedMatrix:
        return SharedMatrix(matrix.layout, start + matrix.offset)

    def bring(transfers: Sequence[Transfer], through: Ring, start: Callable[[Value], Value]) -> None:
        layouts = [transfer.staging.layout for transfer in transfers if transfer.boxes]
        stage, mbarrier = through.fill(sum(layout.side * layout.depth * layout.dtype.bytes for layout in layouts))
        for transfer in transfers:
            copy_boxes(k, transfer.boxes, start(stage) + transfer.offset, mbarrier)

    def produce() -> None:
        bring(operands.resident, once, lambda stage: base)
        with builder.loop(end - first) as turn:
            k.indices.bind(tiles.ahead, first + turn)
            bring(operands.streamed, ring, start_of)

    def consume(warpgroup: Value) -> None:
        weights = Weights(k, step)
        products = {dot: MatrixAccumulator(builder, tiles.accumulated(dot.shape.dims[2])) for dot in chain.products}
        behind = builder.variable(base.like(0))  # The stage of the step before. At first, the weights are all 0.

        def prepare() -> dict[Instruction, list[Value]]:
            """The left operands. Totals are rescaled while no wgmma is in flight, or ptxas would wait for it."""
            if chain.softmax:
                for accumulator in products.values():
                    accumulator.values = weights.rescaled(accumulator.values)
            return {dot: weights.left_operand(dot) for dot in products}

        def mix(left_operands: dict[Instruction, list[Value]], stage: Value) -> None:
            for dot, accumulator in products.items():
                accumulator.multiply(left_operands[dot], shared(operands.matrices[dot, 1], start_of(stage)))

        once.take()
        with builder.loop(end - first) as turn:
            k.indices.bind(tiles.step, first + turn)
            left_operands, stage = prepare(), ring.take()
            scores = [MatrixAccumulator(builder, tiles.columns) for _ in chain.scores]
            for dot, accumulator in zip(chain.scores, scores):
                rows = shared(operands.matrices[dot, 0], base).from_row(warpgroup * WGMMA_ROWS)
                accumulator.multiply(rows, shared(operands.matrices[dot, 1], start_of(stage)), add=False)
            # The tensor cores mix by the weights of the step before, while this step's are worked out.
            mix(left_operands, behind.value)
            wait_for_groups(builder, pending=len(products))
            weights.absorb([accumulator.values for accumulator in scores])
            wait_for_groups(builder)
            ring.release(behind.value, when=turn > 0)
            behind.value = stage
        with builder.when(first < end):
            mix(prepare(), behind.value)
            wait_for_groups(builder)
        weights.finish([accumulator.values for accumulator in products.values()])
        epilogue(lambda: builder.asm(f"bar.sync 1, {consumers * WARPGROUP_SIZE};", [], ordered=True))

    specialise(builder, consumers, produce, consume)
