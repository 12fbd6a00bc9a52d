"""Replica groups, in their three spellings: lists, a transposed iota, and axes of a mesh."""

import math
import re
from itertools import pairwise

import numpy as np

from hlocc.ir.attrs import Array, Ints
from hlocc.ir.limits import MAX_DEVICES, MAX_RANK
from hlocc.ir.text.scanner import INTEGER

_LIST = r"\d{1,9}(?:,\d{1,9})*"
_IOTA = re.compile(rf"\[({_LIST})\](?:T\(({_LIST})\))?")
_MESH = re.compile(r"mesh\[([^\]]*)\](?:,device_ids=\((.*)\))?\{(.*)\}")
_SINGLE = re.compile(r"(?:maximal_mesh|single_device)\[device_id=(\d{1,9})\]\{\}")
_AXIS_SIZE = re.compile(r"'?([^',=]+)'?=(\d{1,9})")
_AXIS = re.compile(r"'?([^',:]+)'?(?::\((\d{1,9})\)(\d{1,9}))?")
_ROW = rf"\{{(?:{INTEGER}(?>,{INTEGER})*+)?\}}"
_ROWS = re.compile(rf"\{{(?:{_ROW}(?>,{_ROW})*+)?\}}")


def read_groups(text: str) -> tuple[Ints, ...]:
    """Raises ValueError if the text is none of the spellings."""
    text = "".join(text.split())
    if _ROWS.fullmatch(text):
        return tuple(_integers(row) for row in re.findall(r"\{([^{}]*)\}", text[1:-1]))
    if single := _SINGLE.fullmatch(text):
        return ((int(single[1]),),)
    if mesh := _MESH.fullmatch(text):
        table = _mesh_groups(*mesh.groups())
    else:
        dims, order = text.split("<=")
        count, size = _integers(dims.removeprefix("[").removesuffix("]"))
        table = _iota(order).reshape(count, size)
    return tuple(map(tuple, table.tolist()))


def _integers(text: str) -> Ints:
    return tuple(map(int, text.split(","))) if text else ()


def _devices(dims: Ints) -> Array:
    if not 0 < math.prod(dims) <= MAX_DEVICES or len(dims) > MAX_RANK:
        raise ValueError
    return np.arange(math.prod(dims)).reshape(dims)


def _iota(text: str) -> Array:
    match = _IOTA.fullmatch(text)
    if not match:
        raise ValueError
    devices = _devices(_integers(match[1]))
    return (devices.transpose(_integers(match[2])) if match[2] else devices).reshape(-1)


def _mesh_groups(axes_text: str, devices_text: str | None, grouped_text: str) -> Array:
    """A group is the devices that differ only along the named axes. `'x':(2)4` is 4 of x, inside an outer 2."""
    sizes = {name: int(size) for name, size in _AXIS_SIZE.findall(axes_text)}
    devices = _devices(tuple(sizes.values())).reshape(-1)
    if devices_text:
        devices = _iota(devices_text) if devices_text.startswith("[") else np.array(_integers(devices_text), object)

    # Cut the flat list of devices into digits, at each end of each named axis. A cut is the product of what is outside.
    outside = {name: math.prod(list(sizes.values())[:position]) for position, name in enumerate(sizes)}
    stretches = []
    for name, outer, size in _AXIS.findall(grouped_text):
        if name not in sizes:
            raise ValueError
        start = outside[name] * int(outer or 1)
        stretches.append((start, start * int(size or sizes[name])))
    cuts = sorted({1, math.prod(sizes.values()), *(cut for stretch in stretches for cut in stretch)})
    if cuts[0] == 0:
        raise ValueError
    digits = [inner // outer for outer, inner in pairwise(cuts)]
    within = [digit for start, stop in stretches for digit in range(cuts.index(start), cuts.index(stop))]
    across = [digit for digit in range(len(digits)) if digit not in within]
    return devices.reshape(digits).transpose(across + within).reshape(-1, math.prod(digits[d] for d in within))


def write_groups(groups: tuple[Ints, ...]) -> str:
    return "{" + ",".join("{" + ",".join(map(str, group)) + "}" for group in groups) + "}"
