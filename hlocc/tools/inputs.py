"""Seeded inputs, for running a program when the user has none."""

import math
from collections.abc import Sequence

import numpy as np

from hlocc.diagnostics import InputError, too_big
from hlocc.ir.attrs import Array
from hlocc.ir.dtypes import DType
from hlocc.program.signature import ArraySpec, check_count
from hlocc.support.machine import host_memory

INTEGER_END = 8
DRAWING_BYTES = 8  # What an element takes on its way to its type.
DISTRIBUTIONS = {"normal": float, "uniform": float, "integers": int}  # With the type of their two numbers.
DRAWN_ELEMENTS = 1_000_003  # Larger arrays repeat these. It is prime, so that their rows still differ.


def seeded_inputs(parameters: Sequence[ArraySpec], seed: int) -> list[Array]:
    """They depend on the shapes alone, so HLO text and its compiled program get the same ones."""
    _check_room(parameters, DRAWING_BYTES * max((math.prod(spec.dims) for spec in parameters), default=0))
    generator = np.random.default_rng(seed)
    return [np.asarray(_draw(spec.dtype, spec.dims, generator)).astype(spec.dtype.numpy) for spec in parameters]


def drawn_inputs(parameters: Sequence[ArraySpec], distributions: Sequence[str], seed: int) -> list[Array]:
    """From a distribution for each parameter, such as `normal 0 1`."""
    check_count(distributions, parameters, "distribution")
    _check_room(parameters, 0)
    generator, arrays = np.random.default_rng(seed), []
    for spec, distribution in zip(parameters, distributions):
        count = min(math.prod(spec.dims), DRAWN_ELEMENTS)
        try:
            kind, first, second = distribution.split()
            number = DISTRIBUTIONS[kind]
            values = getattr(generator, kind)(number(first), number(second), count)
        except (KeyError, ValueError, OverflowError):
            known = "'normal MEAN STD', 'uniform LOW HIGH' or 'integers LOW END'"
            raise InputError(f"cannot draw '{spec.name}' from '{distribution}': give {known}") from None
        arrays.append(np.resize(values.astype(spec.dtype.numpy), spec.dims))
    return arrays


def _check_room(parameters: Sequence[ArraySpec], scratch: int) -> None:
    if (needed := sum(spec.bytes for spec in parameters) + scratch) > host_memory():
        buffers = ((spec.bytes, f"{spec.name} {spec}") for spec in parameters)
        raise too_big("making up the input", needed, "this machine", host_memory(), buffers)


def _draw(dtype: DType, dims: tuple[int, ...], generator: np.random.Generator) -> Array:
    """Values that nearly any program accepts.

    Integers are small, so that they are valid indices. Floats are positive, for logarithms and roots, and
    smaller in a wide matrix, so that a chain of products stays finite.
    """
    if dtype is DType.PRED or dtype.is_integer:
        return generator.integers(min(INTEGER_END, 2 ** (dtype.bits - dtype.is_signed)), size=dims, dtype=np.uint8)
    scale = 1 / math.sqrt(dims[-1]) if len(dims) > 1 and dims[-1] else 1.0

    def part() -> Array:
        return scale * (1 - generator.random(dims, np.float64 if dtype.real is DType.F64 else np.float32))

    return part() + 1j * part() if dtype.is_complex else part()
