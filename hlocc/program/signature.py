"""The arrays that a program takes and gives, and holding a user's arrays to them."""

import math
from collections.abc import Sequence

import numpy as np

from hlocc.diagnostics import InputError
from hlocc.ir.attrs import Array
from hlocc.ir.dtypes import DType
from hlocc.ir.graph import Module
from hlocc.ir.shapes import Shape
from hlocc.support.closures import closed_over
from hlocc.support.frozen import frozen
from hlocc.support.void import is_void, restored

LISTED = 8  # How many arrays a message names.


@frozen
class ArraySpec:
    name: str
    dtype: DType
    dims: tuple[int, ...]

    @property
    def bytes(self) -> int:
        return math.prod(self.dims) * self.dtype.bytes

    def __str__(self) -> str:
        return str(Shape(self.dtype, self.dims))


def array_specs(name: str, shape: Shape) -> list[ArraySpec]:
    """One for each array, depth first. Those in a tuple are named by their index: `state.1.0`."""
    arrays = [(index, leaf) for index, leaf in shape.leaves() if leaf.is_array]
    return [ArraySpec(".".join([name, *map(str, index)]), leaf.dtype, leaf.dims) for index, leaf in arrays]


def parameter_specs(module: Module) -> list[ArraySpec]:
    return [spec for node in module.entry.parameters for spec in array_specs(node.name, node.shape)]


def check_count(arrays: object, specs: Sequence[ArraySpec], role: str) -> None:
    if not isinstance(arrays, Sequence) or isinstance(arrays, str | bytes):
        raise InputError(f"the {role}s must be a list of arrays, not of type {type(arrays).__name__}")
    if len(arrays) != len(specs):
        heading, named = ("missing", specs[len(arrays) :]) if len(arrays) < len(specs) else ("needed", specs)
        listed = [f"'{spec.name}' {spec}" for spec in named[:LISTED]] + ["..."] * (len(named) > LISTED)
        detail = f"; {heading}: {', '.join(listed)}" if listed else ""
        if role == "input" and len(arrays) < len(specs) and (cause := closed_over([spec.name for spec in specs])):
            detail = f": {cause}"
        raise InputError(f"wrong number of {role}s: {len(arrays)} given, {len(specs)} needed{detail}")


def checked_array(given: object, spec: ArraySpec, role: str) -> Array:
    """The array in row-major order and native byte order. Nothing is converted: a wrong type is an error."""
    try:
        array = np.asarray(given)
    except (TypeError, ValueError) as error:
        raise InputError(f"{role} ('{spec.name}') must be {spec}, but is not an array: {error}") from None
    dtype = spec.dtype.numpy
    if array.dtype != dtype:
        array = restored(array, dtype)
    if array.shape != spec.dims or array.dtype.name != dtype.name:
        found = f"{array.dtype.name}[{','.join(map(str, array.shape))}]"
        cure = f"; convert it with .astype('{dtype.name}')" if array.shape == spec.dims else ""
        if is_void(array):
            cure = ", which is how NumPy saves a type that it lacks, such as bfloat16; convert it before saving it"
        raise InputError(f"{role} ('{spec.name}') must be {spec}, but is {found}{cure}")
    return np.asarray(array, dtype, order="C")


def checked_arrays(arrays: Sequence[object], specs: Sequence[ArraySpec], role: str = "input") -> list[Array]:
    check_count(arrays, specs, role)
    return [checked_array(array, spec, f"{role} {i}") for i, (array, spec) in enumerate(zip(arrays, specs))]
