"""What a tuning record can say of a fusion: its name there, and the choices that it has."""

import hashlib
import math
import re
from collections.abc import Iterator
from dataclasses import replace

from hlocc.ir.dtypes import DType
from hlocc.ir.graph import Instruction, post_order
from hlocc.ir.ops import Kind, Op
from hlocc.ir.text.attributes import write_attributes
from hlocc.options import TIMED, Options
from hlocc.tiling.precision import tensor_type
from hlocc.tiling.products.problem import Tiling
from hlocc.tiling.products.tiles import ranked_tiles
from hlocc.tiling.region import Region
from hlocc.tiling.schedule import Schedule

KEY_DIGITS = 24
RESULT_DIMS = re.compile(r"\w+\[([1-9]\d{0,17}(?:,[1-9]\d{0,17}){0,63})\]")
LIBRARY = "cublas"  # The choice of calling cuBLASLt. Any other is the text of a tiling.


def contractions(fusion: Instruction) -> list[Instruction]:
    return [node for node in fusion.calls[0].instructions if node.op.kind is Kind.CONTRACTION]


def fusion_key(fusion: Instruction, options: Options) -> str:
    """A digest of the fusion in HLO's own words. Records hold it, so what goes into it must never change.

    It leaves out names, the order of operands and instructions, and the values of constants.
    """
    nodes = post_order([fusion.calls[0].root], lambda node: node.operands)
    number, region = {node: i for i, node in enumerate(nodes)}, Region.of_fusion(fusion)

    def words(node: Instruction) -> Iterator[object]:
        yield node.op.spelling
        yield from (f"{array.dtype.spelling}{list(array.dims)}" for array in node.shape.arrays())
        yield from (number[operand] for operand in node.operands)
        yield from (callee.root.op.spelling for callee in node.calls)
        if node.op not in (Op.PARAMETER, Op.CONSTANT):
            yield from sorted(f"{key}={text}" for key, text in write_attributes(node.op, node.attrs))
        if node.op.kind is Kind.CONTRACTION:
            dtype = tensor_type(region, node, options)
            yield "full" if dtype in (None, DType.F64) else dtype

    text = "\n".join(" ".join(map(str, words(node))) for node in nodes)
    return hashlib.sha256(text.encode()).hexdigest()[:KEY_DIGITS]


def summary(product: Instruction) -> str:
    """Records hold this too."""
    return f"{product.shape} {product.op}({', '.join(str(operand.shape) for operand in product.operands)})"


def timed_products(options: Options) -> dict[str, int]:
    """The summaries that the record has, each with the size of its result."""
    results = {text: RESULT_DIMS.match(text) for text, choice in options.tuned if choice == TIMED}
    return {text: math.prod(map(int, found[1].split(","))) for text, found in results.items() if found}


def recorded_choice(fusion: Instruction, options: Options) -> str | None:
    return dict(options.tuned).get(fusion_key(fusion, options)) if options.tuned and contractions(fusion) else None


def products_of(schedule: Schedule) -> list[Tiling]:
    """Those that may be tiled anew. Whether an update is safe in place depends on the tiling."""
    return [part.tiling for part in schedule.parts if part.tiling and not schedule.in_place]


def tilings(schedule: Schedule, options: Options) -> list[str]:
    """The likeliest first."""
    problems = [product.problem for product in products_of(schedule)]
    return list(dict.fromkeys(str(tiles) for problem in problems for tiles in ranked_tiles(problem, options.target)))


def with_tiling(schedule: Schedule, tiling: str, options: Options) -> Options:
    """Options that give the tiling to each of the schedule's products that can have it."""
    problems = [product.problem for product in products_of(schedule)]
    fitting = [problem for problem in problems if tiling in map(str, ranked_tiles(problem, options.target))]
    return replace(options, tiles=(*options.tiles, *((str(problem), tiling) for problem in fitting)))
