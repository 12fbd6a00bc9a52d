"""A Stockham FFT in shared memory. In each pass, a thread transforms a few elements in its registers."""

from hlocc.index.digits import ceil_div, register_digit
from hlocc.index.expr import Digit
from hlocc.index.folds import Axis
from hlocc.ir.attrs import Fft
from hlocc.ir.dtypes import DType
from hlocc.ir.graph import Instruction
from hlocc.support.frozen import frozen
from hlocc.tiling.lines import Lines, Resident, Team, line_buffers

PRIMES = (2, 3, 5, 7, 11, 13)  # Those that have a butterfly.
LINE_BYTES = 64 * 1024
HELD_BYTES = 128
INSTRUCTIONS_PER_PASS = 28  # For each element.


@frozen
class Butterflies:
    """One pass. A thread holds the terms of one butterfly, or of a few."""

    term: Digit
    axis: Axis

    @staticmethod
    def of(length: int, radix: int, team: Team) -> "Butterflies":
        turn = register_digit("butterfly", ceil_div(length // radix, team.lane.size))
        return Butterflies(register_digit("term", radix), Axis((turn, team.lane), length // radix))


@frozen
class Transform(Resident):
    passes: tuple[Butterflies, ...]


def is_smooth(length: int) -> bool:
    for prime in PRIMES:
        while length % prime == 0:
            length //= prime
    return length == 1


def fits_a_block(length: int, dtype: DType) -> bool:
    return 0 < length * dtype.bytes <= LINE_BYTES and is_smooth(length)


def has_kernel(fft: Instruction) -> bool:
    """Every other FFT is rewritten to these, or goes to cuFFT."""
    how = fft.attrs_as(Fft)
    length, *others = how.fft_length
    return how.fft_type == "FFT" and not others and length > 1 and fits_a_block(length, fft.shape.dtype)


def transform_capacity(node: Instruction) -> int:
    return Lines.of(node).length


def transform_share(node: Instruction) -> int:
    """Also the greatest radix."""
    return max(HELD_BYTES // node.shape.dtype.bytes, *(p for p in PRIMES if Lines.of(node).length % p == 0))


def plan_transform(node: Instruction, team: Team) -> Transform:
    length = rest = Lines.of(node).length
    passes = []
    while rest > 1:
        radix = max(n for n in range(2, transform_share(node) + 1) if rest % n == 0)
        passes.append(Butterflies.of(length, radix, team))
        rest //= radix
    first = passes[0]
    source = first.term.expr * first.axis.size + first.axis.position
    instructions = len(passes) * ceil_div(length, team.lane.size) * INSTRUCTIONS_PER_PASS
    buffers, swizzle = line_buffers(node, team, length), first.term.size.bit_length() - 1
    return Transform(node, team, buffers, length, swizzle, source, instructions, tuple(passes))
