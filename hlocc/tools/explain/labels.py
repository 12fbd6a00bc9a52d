"""What a report calls an instruction, and where it says that it came from."""

import re
from bisect import bisect_left
from functools import cache
from pathlib import PurePath

from hlocc.diagnostics import Source
from hlocc.ir.graph import Computation, Instruction, Module
from hlocc.ir.metadata import op_name, source_location
from hlocc.ir.printer import with_unique_names
from hlocc.tools.reporting import printable

UNKNOWN = "(compiler)"


class Labels:
    def __init__(self, module: Module) -> None:
        self._module = module
        self._newlines = cache(_newlines)
        # Each computation and instruction with the names that `--emit hlo` prints.
        self.computations: dict[Computation, Computation] = dict(
            zip(module.computations, with_unique_names(module).computations)
        )
        self.instructions = {
            node: twin
            for computation, renamed in self.computations.items()
            for node, twin in zip(computation.instructions, renamed.instructions)
        }

    def name(self, node: Instruction) -> str:
        return self.instructions[node].name

    def source(self, node: Instruction) -> str:
        """The line of the user's program or, where no metadata gives one, of the HLO text."""
        if location := source_location(self._module, node):
            return printable(location)
        if not node.span:
            return UNKNOWN
        line = bisect_left(self._newlines(node.span.source), node.span.offset) + 1
        return printable(f"{PurePath(node.span.source.name).name}:{line}")

    def op_name(self, node: Instruction) -> str:
        return printable(op_name(node) or "")


def _newlines(source: Source) -> list[int]:
    return [match.start() for match in re.finditer("\n", source.text)]
