"""The cache of whole compilations, and that equal input gives equal bytes."""

import os
import subprocess
import sys
from dataclasses import fields, replace

import numpy as np
import pytest

import hlocc as api
from benchmarks.growing import layers
from hlocc import compiler
from hlocc.compiler import Compilation
from hlocc.diagnostics import Source
from hlocc.options import Options
from hlocc.program import cache as program_cache
from hlocc.target import TARGETS
from tests.support import ROOT

NEGATE = "HloModule m\nENTRY e {\n  x = f32[4] parameter(0)\n  ROOT y = f32[4] negate(x)\n}\n"
FOREIGN = NEGATE.replace("negate(x)", 'custom-call(x), custom_call_target="mine"')
OTHER_OPTIONS = {
    "target": TARGETS["sm_80"],
    "passes": (),
    "disabled_passes": ("cse",),
    "tuned": (("a fusion", "a choice"),),
    "tiles": (("a problem", "a tiling"),),
}


@pytest.fixture
def parsed(monkeypatch):
    """The names of the texts that get parsed."""
    names, parse = [], compiler.verified_module
    monkeypatch.setattr(compiler, "verified_module", lambda source: names.append(source.name) or parse(source))
    return names


def entries():
    return [path for path in program_cache.cache_directory().rglob("*") if path.is_file()]


def test_a_text_is_compiled_once_under_any_name(hlocc, tmp_path, parsed):
    for name in ("a.hlo", "b.hlo"):
        (tmp_path / name).write_text(NEGATE)
    first = hlocc("compile", "a.hlo").stdout
    assert hlocc("compile", "b.hlo").stdout == first == str(api.compile(NEGATE))
    hlocc("run", "a.hlo", "--device", "sim")
    assert parsed == ["a.hlo"]


def test_a_recalled_program_does_all_that_a_new_one_does():
    new = api.compile(NEGATE)
    str(new)
    recalled, x = api.compile(NEGATE), np.arange(4, dtype=np.float32)
    assert recalled.parameters == new.parameters
    for device in ("sim", "reference"):
        np.testing.assert_array_equal(recalled.run([x], device)[0], -x)


def test_warnings_are_given_again_and_name_the_right_file(hlocc, tmp_path, parsed):
    for name in ("a.hlo", "b.hlo"):
        (tmp_path / name).write_text(FOREIGN)
    first = hlocc("compile", "a.hlo").stderr
    assert "a.hlo:4:" in first
    assert hlocc("compile", "a.hlo").stderr == first
    assert hlocc("compile", "b.hlo").stderr == first.replace("a.hlo", "b.hlo")
    assert parsed == ["a.hlo", "b.hlo"]


def test_no_cache_neither_reads_nor_writes(parsed):
    str(api.compile(NEGATE, cache=False))
    assert entries() == []
    str(api.compile(NEGATE))
    str(api.compile(NEGATE, cache=False))
    assert len(parsed) == 3


def test_all_that_decides_a_program_is_in_its_key(monkeypatch):
    source, options = Source("m.hlo", NEGATE), Options()
    executable = Compilation(source, options).executable
    assert program_cache.recall(source, options).executable == executable
    assert program_cache.recall(Source("m.hlo", NEGATE.replace("negate", "abs")), options) is None
    for field in fields(Options):
        other = OTHER_OPTIONS.get(field.name, not field.default)
        assert program_cache.recall(source, replace(options, **{field.name: other})) is None, field.name
    for fact in ("has_cufft", "_compiler_version"):
        with monkeypatch.context() as patch:
            patch.setattr(program_cache, fact, lambda: "changed")
            assert program_cache.recall(source, options) is None, fact


def test_a_damaged_program_is_made_again():
    first = str(api.compile(NEGATE))
    [entry] = entries()
    entry.write_bytes(entry.read_bytes()[:-50])
    assert str(api.compile(NEGATE)) == first


def test_the_bytes_depend_on_neither_hash_seed_nor_workers():
    script = (
        "import sys, hlocc; from hlocc.codegen import workers\n"
        "workers.LINES_PER_WORKER, workers.available_cores = 1, lambda: int(sys.argv[1])\n"
        "print(hlocc.compile(sys.stdin.read(), cache=False))"
    )

    def program(number):
        command, environment = [sys.executable, "-c", script, number], {**os.environ, "PYTHONHASHSEED": number}
        return subprocess.check_output(command, input=layers(3), text=True, env=environment, cwd=ROOT)

    first = program("1")
    assert first.count(".entry") >= 3
    assert program("3") == first
