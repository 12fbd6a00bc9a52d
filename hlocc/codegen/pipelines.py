"""Hopper's persistent matmul: one thread feeds a ring by TMA, while warpgroups multiply and run the epilogue."""

from collections.abc import Callable

from hlocc.codegen.builder import Value
from hlocc.codegen.kernel import Kernel
from hlocc.codegen.memory import SharedBuffer, shared_pointer
from hlocc.codegen.products import Warpgroup, stash_result
from hlocc.codegen.tma import copy_boxes
from hlocc.codegen.warpgroups import Handover, Ring, specialise, warpgroup_barrier
from hlocc.target import WARPGROUP_SIZE
from hlocc.tiling.boxes import ring_bytes
from hlocc.tiling.products import Pipeline
from hlocc.tiling.tiles import NARROW_WGMMA, Engine


def emit_pipeline(k: Kernel, pipeline: Pipeline, emit_epilogue: Callable[[], None]) -> None:
    builder, product = k.builder, pipeline.product
    problem, tiles = product.problem, product.tiles
    consumers = tiles.threads // WARPGROUP_SIZE
    ring = Ring(shared_pointer(builder, pipeline.ring_base), tiles.stages, consumers)
    result = SharedBuffer(shared_pointer(builder, pipeline.result_base), problem.result)

    def operands(stage: Value) -> tuple[Value, Value]:
        left = shared_pointer(builder) + stage * product.stage_bytes
        return left, left + product.left.layout.bytes

    def produce() -> None:
        with k.indices.blocks(pipeline.grid), k.indices.loop([product.step]):
            stage, full = ring.fill(problem.stage_bytes(tiles))
            for boxes, tile in zip(pipeline.boxes, operands(stage)):
                copy_boxes(k, boxes, tile, full)

    def multiply(index: Value) -> list[Value]:
        warpgroup, previous = Warpgroup(product, index), builder.variable(index.like(0))
        with builder.loop(product.step.size) as step:
            stage = ring.take()
            warpgroup.multiply(*operands(stage))
            ring.release(previous.value, when=step > 0)
            previous.value = stage
        totals = warpgroup.finish()
        ring.release(previous.value)
        return totals

    def consume_and_finish(index: Value) -> None:
        with k.indices.blocks(pipeline.grid):
            totals = multiply(index)
            with builder.loop(pipeline.chunk.size) as chunk:
                k.indices.bind(pipeline.chunk, chunk)
                warpgroup_barrier(index)  # The chunk before has been read.
                for number in range(pipeline.chunk.size):
                    with builder.when(chunk.eq(number)):
                        stash_result(k, tiles, _chunk(pipeline, totals, number), result)
                warpgroup_barrier(index)
                emit_epilogue()

    if tiles.engine is Engine.TMA:
        specialise(builder, consumers, produce, consume_and_finish)
        return
    handover = Handover(shared_pointer(builder, pipeline.ring_base + ring_bytes(tiles.stages)), consumers)

    def consume(index: Value) -> None:
        with k.indices.blocks(pipeline.grid):
            totals = multiply(index)
            for number in range(pipeline.chunk.size):
                with handover.writing():
                    stash_result(k, tiles, _chunk(pipeline, totals, number), result)

    def finish() -> None:
        with k.indices.blocks(pipeline.grid), k.indices.loop([pipeline.chunk]), handover.reading():
            emit_epilogue()

    specialise(builder, consumers, produce, consume, finish, is_light=tiles.n <= NARROW_WGMMA)


def _chunk(pipeline: Pipeline, totals: list[Value], number: int) -> list[Value]:
    """A thread's values in the same columns of each section."""
    run = len(totals) // (pipeline.product.problem.sections * pipeline.chunk.size)
    return [total for i, total in enumerate(totals) if i // run % pipeline.chunk.size == number]
