"""Mutants of HLO text. What parses must print to a fixed point, and what verifies must not upset a later stage."""

import gzip
import json
import re
import warnings
from contextlib import suppress
from functools import cache

from hlocc.compiler import Compilation
from hlocc.diagnostics import CompileError, InputError
from hlocc.ir.dtypes import DTYPES
from hlocc.ir.ops import Op
from hlocc.ir.printer import format_module
from hlocc.ir.verifier import verify
from hlocc.options import Options
from hlocc.program.file import parse_program
from hlocc.program.signature import parameter_specs
from hlocc.reference.evaluator import evaluate
from hlocc.syntax.parser import parse_module
from hlocc.tools.inputs import seeded_inputs
from tests.fuzz.mutations import Endless, edits, mutate_text, step_counter
from tests.support import ROOT, SHARED

PIECES = [
    *["->", "<=", "...", "ROOT ", "ENTRY ", "HloModule m\n", "```\n", "b(", "()", "{}", "negate(" * 100],
    *["nan(0x0)", "-inf", "1e999", "true", "token[]", "c64", "f4e2m1fn", "u1", "constant", "parameter", "-start"],
]
VOCABULARIES = [
    (re.compile(r"\b[a-z]\w+(?=\[)"), list(DTYPES)),
    (re.compile(r"(?<= )[a-z-]+(?=\()"), list(map(str, Op))),
    (re.compile(r"(?<=[\[,])\d+(?=[],])"), [0, 1, 2, 5, 33, "<=4", 2**31, 2**40]),
    (re.compile(r"(?<=[(,] )%?[a-z_][\w.-]*(?=[,)])|(?<=\()%?[a-z_][\w.-]*(?=[,)])"), []),
]
LONGEST_TEXT = 2500
COMPILED_SHARE = 0.4  # Of the modules that verify. Compiling takes ten times as long as the rest.
MOST_ELEMENTS = 20_000  # Of any array of a module that is evaluated.


@cache
def originals():
    """Groups of texts. The groups are drawn equally often."""
    paths = [*sorted(ROOT.glob("tests/syntax/*.hlo")), *sorted(ROOT.glob("tests/passes/cases/**/*.hlo"))]
    groups = [[path.read_text(encoding="utf-8") for path in paths]]
    if SHARED.is_dir():
        with gzip.open(SHARED / "conformance/syntax/modules.jsonl.gz", "rt") as lines:
            groups.append([json.loads(line)["text"] for line in lines])
        for pattern in ("forms/t*.hlo", "conformance/xla/*.hlo", "conformance/stablehlo/*.hlo"):
            groups.append([path.read_text(errors="replace") for path in sorted(SHARED.glob(pattern))])
    return [[text for text in group if len(text) < LONGEST_TEXT] for group in groups]


def mutant(rng):
    text = rng.choice(rng.choice(originals()))
    for _ in edits(rng):
        text = mutate_text(text, rng, PIECES, VOCABULARIES)
    return text


def check(text, rng):
    try:
        module = parse_module(text, "mutant.hlo")
    except InputError as error:
        assert str(error).startswith("mutant.hlo:"), error
        return "refused"
    printed = format_module(module)
    assert format_module(parse_module(printed, "printed.hlo")) == printed
    try:
        verify(module)
        if rng.random() > COMPILED_SHARE:
            return "verified"
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            _evaluate(module)
            _compile(module, rng)
    except CompileError as error:
        assert str(error).startswith("mutant.hlo:"), error
        return "refused after parsing"
    return "compiled"


def _evaluate(module):
    nodes = [node for computation in module.computations for node in computation.instructions]
    if all(leaf.size <= MOST_ELEMENTS for node in nodes for _, leaf in node.shape.leaves()):
        with suppress(Endless, InputError):  # It may need an infeed, a handler or other ranks, and still compile.
            evaluate(module, seeded_inputs(parameter_specs(module), 0), observe=step_counter())


def _compile(module, rng):
    compilation = Compilation(module, Options(cache=False))
    if rng.random() < 0.2:
        parse_program(compilation.emit("program"))
    else:
        compilation.emit("llvm")
        compilation.emit("thunks")
