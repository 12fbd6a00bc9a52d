"""What is printed reads back, to us and to XLA."""

import gzip
import json
import re
from pathlib import Path

import pytest

from hlocc.ir import build
from hlocc.ir.dtypes import DType
from hlocc.ir.graph import Computation, Module
from hlocc.ir.ops import Op
from hlocc.ir.printer import format_instruction, format_module, with_unique_names
from hlocc.ir.rewrite import rebuild
from hlocc.ir.shapes import Shape
from hlocc.syntax.parser import parse_module
from tests.support import SHARED, needs_shared

TEXT = Path(__file__).with_name("every_form.hlo").read_text()


def awkwardly_named():
    shared = build.parameter(0, Shape(DType.F32), "x")
    callee = Computation.of("main", [shared], shared)
    value = build.make(Op.CALL, [shared], calls=[callee])
    for name in ["x", "x.1", "x", "", "f32", "ROOT", "inf", "__a", "3 d/é"]:
        value = build.make(Op.NEGATE, [value]).replace(name=name)
    return Module("my module", Computation.of("main", [shared], value))


def shared_modules():
    with gzip.open(SHARED / "conformance/syntax/modules.jsonl.gz", "rt") as lines:
        return [json.loads(line)["text"] for line in lines]


def test_printing_keeps_everything():
    def facts(module):
        return [
            (
                node.name,
                node.op,
                node.attrs,
                node.shape,
                node.extras,
                [other.name for other in node.operands + node.after],
            )
            for computation in with_unique_names(module).computations
            for node in computation.instructions
        ]

    module = parse_module(TEXT)
    again = parse_module(format_module(module))
    assert facts(again) == facts(module)
    assert (again.aliases, again.extras, again.tables) == (module.aliases, module.extras, module.tables)


def test_names_become_legal_and_unique_and_the_entry_keeps_its_own():
    module = awkwardly_named()
    renamed = with_unique_names(module)
    names = [node.name for computation in renamed.computations[::-1] for node in computation.instructions]
    assert names == ["x", "call", "x.2", "x.1", "x.3", "negate", "f32_", "ROOT", "inf", "a__a", "_3_d__", "x.4"]
    assert format_module(renamed) == format_module(module) == format_module(parse_module(format_module(module)))


def test_one_instruction():
    root = parse_module("x = f32[2,3] parameter(0)\n%y = f32[3,2] transpose(%x), dimensions={1, 0}").entry.root
    assert format_instruction(root) == "y = f32[3,2] transpose(x), dimensions={1,0}"


def test_the_entry_layout_follows_the_entry():
    module = parse_module(
        "HloModule m, entry_computation_layout={(f32[2,3]{0,1})->f32[2,3]{0,1}}\n"
        "ENTRY e { x = f32[2,3]{0,1} parameter(0) }"
    )
    assert "entry_computation_layout={(f32[2,3]{0,1})->f32[2,3]{0,1}}" in format_module(module)
    plain = module.replace(entry=rebuild(module.entry, lambda node: node.replace(shape=node.shape.without_layout())))
    assert "{0,1}" not in format_module(plain)


def test_xla_reads_what_is_printed():
    xla = pytest.importorskip("jaxlib._hlo")
    assert "constant(-0)" in xla.hlo_module_from_text(format_module(parse_module(TEXT))).to_string()
    assert "%ROOT = " in xla.hlo_module_from_text(format_module(awkwardly_named())).to_string()


@needs_shared
def test_xla_test_modules_print_to_a_fixed_point():
    for text in shared_modules()[::3]:  # The suite's own scorer goes through them all.
        if not re.match(r"f32\[", text):  # One nameless instruction, in XLA's form for fingerprints, is refused.
            printed = format_module(parse_module(text))
            assert format_module(parse_module(printed)) == printed
