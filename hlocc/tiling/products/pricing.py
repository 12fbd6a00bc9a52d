"""What a product would cost in a kernel of its own. Passes that split or merge products ask this before fusion."""

from collections.abc import Iterator
from dataclasses import replace

from hlocc.hardware.atoms import WIDEST_TILE, tensor_rate, total_type
from hlocc.index.digits import ceil_div
from hlocc.index.folds import Matmul
from hlocc.ir import build
from hlocc.ir.dtypes import DType
from hlocc.ir.graph import Instruction, post_order
from hlocc.ir.ops import Kind, Op
from hlocc.ir.shapes import Shape
from hlocc.options import Options
from hlocc.support.memo import memo
from hlocc.target import Target
from hlocc.tiling.cost import LAUNCH_US, estimate, ideal_us
from hlocc.tiling.plan import plan
from hlocc.tiling.products.outline import find_outline
from hlocc.tiling.products.planner import on_tensor_cores, problem_of
from hlocc.tiling.products.problem import Problem
from hlocc.tiling.products.raw import MOST_PACKED
from hlocc.tiling.products.tiles import HEIGHTS, best_tiles
from hlocc.tiling.region import Region, pieces_of

SHORTEST_PART = 128  # Of k. It is also a whole number of any tiling's steps.
USUAL_TILES = (128, 256), (128, 192), (128, 128), (64, 64)
LONGEST_PROLOGUE = 24  # Instructions.
PARTIAL = DType.F32
LARGEST_TILE = HEIGHTS[0] * WIDEST_TILE


def lone_problem(node: Instruction, options: Options) -> Problem | None:
    """With its operands in memory, or the quantised arrays that they come from. None if it is not for tensor cores."""
    region = Region.of_nodes((*dict.fromkeys(x for operand in node.operands for x in _dequantising(operand)), node))
    if not on_tensor_cores(region, node, options):
        region = Region.of_nodes((node,))
        if not on_tensor_cores(region, node, options):
            return None
    problem = problem_of(find_outline(region, [node], list(pieces_of(region, ()))), options)
    is_joined = node.any_operand(lambda operand: operand.op is Op.CONCATENATE)  # Its parts are not one box.
    return replace(problem, boxed=False, raw_boxed=False) if is_joined else problem


def _dequantising(operand: Instruction) -> list[Instruction]:
    """The few instructions that make it of half as many bytes or fewer, if any do. They will be fused."""
    inside: set[Instruction] = set()

    def sources(node: Instruction) -> tuple[Instruction, ...]:
        is_local = node.op.kind in (Kind.ELEMENTWISE, Kind.REINDEX) or node.op in (Op.CONCATENATE, Op.IOTA)
        is_spread = node.op is Op.BROADCAST or node.shape.size * MOST_PACKED >= operand.shape.size
        if not (is_local and is_spread and len(inside) <= LONGEST_PROLOGUE):
            return ()
        inside.add(node)
        return node.operands

    reached = post_order([operand], sources)
    read = [node.shape for node in reached if node not in inside]
    is_smaller = operand.shape.bytes <= 16 * sum(x.bytes for x in read) <= 9 * operand.shape.bytes
    is_quantised = any(
        x.dtype.bits <= 8 or x.dtype.is_integer for x in read if x.size * MOST_PACKED >= operand.shape.size
    )
    return (
        [x for x in reached if x in inside] if is_smaller and is_quantised and len(inside) <= LONGEST_PROLOGUE else []
    )


def product_us(node: Instruction, options: Options) -> float:
    if problem := lone_problem(node, options):
        return best_split(problem, options.target)[1]
    matmul, target = Matmul.of(node), options.target
    size = node.shape.bytes + sum(operand.shape.bytes for operand in node.operands)
    return ideal_us(size, 2 * node.shape.size * matmul.k / target.scalar_flops_per_us, target)


@memo
def best_split(
    problem: Problem,
    target: Target,
    is_launch_free: bool = False,
    even: tuple[int, ...] = (),
    uneven_penalty: float | None = None,
) -> tuple[int, float]:
    """Into how many parts k is best cut, and the time that it then takes, with the launch that adds them up.

    `even` has the counts that leave nothing over, rising. With a penalty, a factor on their time, others may have a
    shorter last part.
    """
    (product,) = problem.products
    k, results = product.k or 0, problem.batch * problem.m * problem.n
    least = [feed.raw.feed if feed.raw else feed for feed in problem.feeds]
    operand_bytes = sum(feed.bytes(problem.batch * side * k) for feed, side in zip(least, (problem.m, problem.n)))
    tensor_us = 2 * results * k / tensor_rate(product.right.dtype, target)
    partial = total_type(product.right.dtype).bytes
    best = 1, best_tiles(problem, target)[1]
    if results >= LARGEST_TILE * target.multiprocessors:
        return best  # Little would be gained, and the parts would take much memory.
    depths = _uneven_depths(problem, target) if uneven_penalty else {}
    depths |= {n: ceil_div(k, n) for n in _part_counts(problem, even, target) if n in even or not uneven_penalty}
    for parts, depth in sorted(depths.items()):
        partial_bytes = parts * results * partial
        least_us = ideal_us(operand_bytes + partial_bytes, tensor_us, target) + partial_bytes / target.bytes_per_us
        if least_us + (0 if is_launch_free else LAUNCH_US) >= best[1]:
            break
        shorter = replace(product, k=depth)
        split = replace(problem, batch=problem.batch * parts, products=(shorter,), results=((None, partial),))
        us = best_tiles(split, target)[1] + _sum_us(parts, results * product.words, target)
        us -= LAUNCH_US if is_launch_free else 0
        us *= uneven_penalty if uneven_penalty and parts not in even else 1
        best = min(best, (parts, us), key=lambda choice: choice[1])
    return best


def uneven_depth(k: int, parts: int) -> int:
    """Only the last part is shorter, and only the array's own end cuts a step, so TMA can still fetch it."""
    return ceil_div(k, parts * SHORTEST_PART) * SHORTEST_PART


def _uneven_depths(problem: Problem, target: Target) -> dict[int, int]:
    """By the count of parts."""
    k = problem.products[0].k or 0
    wanted = [*_doublings(problem), *_wave_filling_counts(problem, target)]
    depths = {uneven_depth(k, n) for n in wanted if n > 1}
    return {ceil_div(k, depth): depth for depth in sorted(depths, reverse=True) if depth + SHORTEST_PART <= k}


def _part_counts(problem: Problem, even: tuple[int, ...], target: Target) -> set[int]:
    """Powers of two, or the even counts nearest to them, and the even counts that come nearest to whole waves."""
    even = tuple(n for n in even if 1 < n <= (problem.products[0].k or 0) // SHORTEST_PART)
    counts = set()
    for wanted in _doublings(problem):
        near = [n for n in even if wanted // 2 <= n <= 2 * wanted]
        counts.add(min(near, key=lambda n: abs(n - wanted), default=wanted))
    for most in _wave_filling_counts(problem, target):
        counts.update([n for n in even if n <= most][-1:])
    return counts


def _doublings(problem: Problem) -> list[int]:
    return [2**i for i in range(1, ((problem.products[0].k or 0) // SHORTEST_PART).bit_length())]


def _wave_filling_counts(problem: Problem, target: Target) -> Iterator[int]:
    """The most parts with which usual tiles take one wave, or two."""
    for rows, columns in USUAL_TILES:
        tiles = problem.batch * ceil_div(problem.m, rows) * ceil_div(problem.n, columns)
        yield from (waves * target.multiprocessors // tiles for waves in (1, 2))


@memo
def _sum_us(parts: int, results: int, target: Target) -> float:
    total = build.reduce_sum(build.parameter(0, Shape(PARTIAL, (parts, results))), [0])
    region = Region.of_nodes((total.operands[1], total))
    return estimate(region, plan(region, Options(target)), target).us
