"""What each pass changed."""

import re
from collections import defaultdict

from hlocc.ir.graph import Module
from hlocc.ir.printer import format_module
from hlocc.passes.manager import PassRun
from hlocc.support.frozen import frozen
from hlocc.tools.explain.lineage import Lineage
from hlocc.tools.reporting import instruction_count

CONTEXT = 2
_LARGE_CONSTANT = re.compile(r'(?<= constant\()[{(][^"]{600,}[})](?=\))')  # Its values can take megabytes.

Line = tuple[str, str]  # The heading of its computation, and its text.


@frozen
class Change:
    name: str
    summary: str
    fired: dict[str, int]
    instructions: int  # Afterwards.
    diff: list[str]  # Each line starts with `+`, `-`, a space, or `@` for a heading.


class History:
    """An observer of passes."""

    def __init__(self, module: Module) -> None:
        self.changes: list[Change] = []
        self.lineage = Lineage()
        self._module, self._lines = module, _lines(module)

    def add(self, step: PassRun) -> None:
        self.note(step.pass_.name, step.pass_.summary, dict(step.fired.most_common()), step.after, step.changed)

    def note(self, name: str, summary: str, fired: dict[str, int], module: Module, changed: bool = True) -> None:
        if changed:
            self.lineage.add(name, self._module, module)
            self._module = module
        before, self._lines = self._lines, _lines(module) if changed else self._lines
        lines = diff(before, self._lines) if changed else []
        self.changes.append(Change(name, summary, fired, instruction_count(module), lines))


def _lines(module: Module) -> list[Line]:
    lines, heading = [], ""
    for text in format_module(module.replace(tables="")).split("\n"):
        heading = text if text.endswith(" {") and not text.startswith(" ") else heading
        if text:
            lines.append((heading, text))
    return lines


def diff(before: list[Line], after: list[Line]) -> list[str]:
    """The order of instructions is no change, and no line repeats. So this takes linear time, unlike difflib."""
    old, new = set(before), set(after)
    removed_after: dict[Line | None, list[Line]] = defaultdict(list)
    survivor = None
    for line in before:
        if line in new:
            survivor = line
        else:
            removed_after[survivor].append(line)
    marked = [("-", line) for line in removed_after[None]]
    for line in after:
        marked += [(" " if line in old else "+", line), *(("-", gone) for gone in removed_after.get(line, ()))]

    changed = [i for i, (mark, _) in enumerate(marked) if mark != " "]
    near = {j for i in changed for j in range(max(i - CONTEXT, 0), min(i + CONTEXT + 1, len(marked)))}
    lines = []
    for i in sorted(near):
        mark, (heading, text) = marked[i]
        if i - 1 not in near:
            lines.append(f"@ {heading.removesuffix(' {')}")
        lines.append(mark + shortened(text))
    return lines


def shortened(line: str) -> str:
    """Large constants are elided, as XLA does it. Nothing else is."""
    return _LARGE_CONSTANT.sub("{...}", line)
