"""Each file in `cases` is a module of one kernel, with what its steps must look like after a pass.

// ARCH: sm_90a
// TILES: tma 128x64        how the tiling's text starts, if it matters
// AFTER: specialise        a pass in hlocc/kernel/lower.py
// CHECK: for k in ...      as for HLO passes; CHECK-NOT and CHECK-COUNT too
"""

import re
from pathlib import Path

import pytest

from hlocc.kernel.lower import lowerings
from hlocc.kernel.printer import format_memory, format_steps
from tests.kernel_language.support import compilation_with, only_part
from tests.passes.harness import Case

CASES = sorted(Path(__file__).with_name("cases").glob("*.hlo"))
DIRECTIVES = {"ARCH", "TILES", "AFTER", "CHECK", "CHECK-NOT", "CHECK-COUNT"}


@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_case(path):
    text = path.read_text()
    case = Case(path, re.findall(r"^// ([A-Z-]{4,}): (.*)", text, re.MULTILINE))
    assert {name for name, _ in case.directives} <= DIRECTIVES
    part = only_part(compilation_with(text, *case.all("ARCH"), *case.all("TILES")))
    (steps,) = [
        steps for name, steps in lowerings(part.steps, part.threads, part.memory) if [name] == case.all("AFTER")
    ]
    case.check_form("\n".join([*format_memory(part.memory), *format_steps(steps)]))
