"""What a report calls an instruction, and where it says that it came from.

Launches, loops and parameters have the names that `--emit hlo` prints. What a kernel computes has its name in the
user's file, and an array keeps that one name wherever it is read.
"""

import re
from bisect import bisect_left
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cache
from pathlib import PurePath

from hlocc.diagnostics import Source
from hlocc.ir.attrs import TupleIndex
from hlocc.ir.graph import Computation, Instruction, Module
from hlocc.ir.metadata import called_from, has_source, metadata_chain, op_name, user_frames
from hlocc.ir.ops import Kind, Op
from hlocc.ir.printer import with_unique_names
from hlocc.ir.rewrite import relinked, runs_launches
from hlocc.tools.reporting import printable

UNKNOWN = "(compiler)"


class Labels:
    def __init__(self, written: Module, scheduled: Module) -> None:
        self._module, self._newlines = scheduled, cache(_newlines)
        originals = [node for computation in written.computations for node in computation.instructions]
        self._written_names = {node.name for node in originals}
        self._written_at = {node.span.offset: node.name for node in originals if node.span}
        # The labelled twin of each computation that runs, and of each instruction in those and in their fusions.
        self.computations: dict[Computation, Computation] = {}
        self.instructions: dict[Instruction, Instruction] = {}

        printed = dict(zip(scheduled.computations, with_unique_names(scheduled).computations))
        around = _loops_around(scheduled)
        held = (node for each in around for node in printed[each].instructions if node.op.kind is not Kind.STRUCTURE)
        self._arrays = {node.name for node in held}
        for computation in scheduled.computations[::-1]:  # So that the entry has the first pick of names.
            if computation in around:
                self._label(computation, printed[computation], around[computation])

    def name(self, node: Instruction) -> str:
        return self.instructions[node].name

    def source(self, node: Instruction) -> str:
        """The line of the user's program or, where no metadata gives one, of the HLO text."""
        return next(iter(self.python_lines(node)), None) or self.hlo_line(node)

    def python_lines(self, node: Instruction) -> list[str]:
        """Its own, and then its callers'."""
        return [printable(frame.place) for frame in user_frames(self._module, self.instructions.get(node, node))]

    def hlo_line(self, node: Instruction) -> str:
        if not node.span:
            return UNKNOWN
        line = bisect_left(self._newlines(node.span.source), node.span.offset) + 1
        return printable(f"{PurePath(node.span.source.name).name}:{line}")

    def op_name(self, node: Instruction) -> str:
        return printable(op_name(self.instructions.get(node, node)) or "")

    def _label(self, computation: Computation, printed: Computation, around: tuple[str, ...]) -> None:
        new: dict[Instruction, Instruction] = {}
        for node, named in zip(computation.instructions, printed.instructions):
            twin = _inside(relinked(node, new), around).replace(name=named.name, calls=named.calls)
            if node.op is Op.FUSION:
                body = self._body(node.calls[0], map(array_name, twin.operands), around)
                twin = twin.replace(calls=(replace(body, name=named.calls[0].name),))
            new[node] = twin
        self.instructions |= new
        self.computations[computation] = _copied(printed.name, computation, new)

    def _body(self, body: Computation, inputs: Iterable[str], around: tuple[str, ...]) -> Computation:
        local: set[str] = set()
        names = {parameter: _claim(name, local) for parameter, name in zip(body.parameters, inputs)}
        for result in body.results:
            if result not in names:
                names[result] = _claim(self._written_name(result, names), self._arrays)
                local.add(names[result])
        new: dict[Instruction, Instruction] = {}
        for node in body.instructions:
            name = names.get(node) or _claim(self._written_name(node, names), local)
            new[node] = _inside(relinked(node, new), around).replace(name=name)
        self.instructions |= new
        return _copied(body.name, body, new)

    def _written_name(self, node: Instruction, known: Mapping[Instruction, str]) -> str:
        """What a pass made for the user's `dot.1` is `dot.1.transpose`, say. A copy is named after its array."""
        origin = self._written_at.get(node.span.offset) if node.span else next(map(known.get, node.operands), None)
        if node.name in self._written_names or (origin and node.name.startswith(f"{origin}.")):
            return node.name
        return f"{origin}.{node.op}" if origin else node.name or str(node.op)


def array_name(value: Instruction) -> str:
    """Of what a labelled instruction gives, seen through bitcasts and the tuples of fusions."""
    while value.op is Op.BITCAST:
        value = value.operands[0]
    match value:
        case Instruction(Op.GET_TUPLE_ELEMENT, [Instruction(Op.FUSION) as fusion], TupleIndex(index)):
            return fusion.calls[0].results[index].name
        case Instruction(Op.FUSION) if value.shape.is_array:
            return value.calls[0].root.name
    return value.name


def _loops_around(module: Module) -> dict[Computation, tuple[str, ...]]:
    """For each computation of launches, the metadata of the loops and conditionals that lead to it."""
    around: dict[Computation, tuple[str, ...]] = {module.entry: ()}
    for computation in module.computations[::-1]:
        for node in filter(runs_launches, computation.callers) if computation in around else ():
            around |= dict.fromkeys(node.calls, metadata_chain(node) + around[computation])
    return around


def _inside(node: Instruction, around: tuple[str, ...]) -> Instruction:
    """The body of a library's loop has no line of the user's, but the loop has."""
    return node if not around or any(map(has_source, metadata_chain(node))) else called_from(node, around)


def _copied(name: str, computation: Computation, new: dict[Instruction, Instruction]) -> Computation:
    return Computation(name, tuple(new[p] for p in computation.parameters), new[computation.root], tuple(new.values()))


def _claim(wanted: str, taken: set[str]) -> str:
    """A function that is called twice gives `sqrt.1` and `sqrt.1-2`."""
    name, copies = wanted, 1
    while name in taken:
        copies += 1
        name = f"{wanted}-{copies}"
    taken.add(name)
    return name


def _newlines(source: Source) -> list[int]:
    return [match.start() for match in re.finditer("\n", source.text)]
