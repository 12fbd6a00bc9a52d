"""Files as people save them."""

import gzip
import textwrap
from pathlib import Path

import pytest

from hlocc.diagnostics import InputError
from hlocc.ir.printer import format_module
from hlocc.syntax import source
from hlocc.syntax.parser import parse_module

TEXT = Path(__file__).with_name("every_form.hlo").read_text()
LOGGED = "".join(f"I0301 10:15:{n:02} {n * 37:5} dump.cc:90] {line}\n" for n, line in enumerate(TEXT.split("\n")))


def parse(data):
    return format_module(parse_module(source.read_source(data, "m.hlo"), "m.hlo"))


FORMS = {
    "crlf": TEXT.replace("\n", "\r\n").encode(),
    "cr": TEXT.replace("\n", "\r").encode(),
    "bom": TEXT.encode("utf-8-sig"),
    "utf-16": TEXT.encode("utf-16"),
    "utf-16 big-endian": ("\ufeff" + TEXT).encode("utf-16-be"),
    "latin-1 comment": f"// café\n{TEXT}".encode("latin-1"),
    "gzip": gzip.compress(TEXT.encode()),
    "indented": textwrap.indent(TEXT, "\t").encode(),
    "trailing spaces": TEXT.replace("\n", "  \n").rstrip().encode(),
    "no-break spaces": TEXT.replace("\n  ", "\n\xa0\xa0").encode(),
    "markdown": f"I ran:\n```sh\npython f.py\n```\nIt's this:\n```hlo\n{TEXT}```\nAny (idea?\n".encode(),
    "quoted": textwrap.indent(TEXT, "> ").encode(),
    "header in a comment": f"// CHECK: HloModule other\n/*\nHloModule old\n*/\n{TEXT}".encode(),
    "report": f"[Sync]\n## BEGIN_GRAPH\n{TEXT}\n\nGraph Hash: 12\n## END_GRAPH\n".encode(),
    "log": f"I0301 10:14:00     1 main.cc:5] starting\n{LOGGED}I0301 10:16:00     1 main.cc:9] done\n".encode(),
    "log, first line only": f"I0301 10:15:42 77 dump.cc:90] {TEXT}".encode(),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_form_gives_the_same_module(form):
    assert parse(FORMS[form]) == parse(TEXT.encode())


REFUSED = [
    (b"", "empty"),
    (b" // nothing\n", "empty"),
    (b"\n\x0bjit__lambda\x12\x06main.2\x1a\xd2\x01", "binary.*hlocc import"),
    (b"module @jit_f {\n  func.func public @main() {\n}}", "StableHLO.*hlocc import"),
    (b"{ lambda ; a:f32[2]. let b:f32[2] = exp a in (b,) }", "jaxpr.*dialect"),
    (TEXT.encode("utf-16-le"), "UTF-16"),
    (TEXT.encode("utf-32"), "UTF-32"),
    (repr(TEXT).encode(), "escaped"),
    (gzip.compress(TEXT.encode())[:-20], "gzip"),
]


@pytest.mark.parametrize(("data", "cause"), REFUSED, ids=[cause for _, cause in REFUSED])
def test_a_refusal_names_its_cause(data, cause):
    with pytest.raises(InputError, match=f"^m.hlo: .*{cause}"):
        parse(data)


def test_the_size_limit_holds_after_unpacking(monkeypatch):
    monkeypatch.setattr(source, "MAX_TEXT_BYTES", 1 << 20)
    with pytest.raises(InputError, match="limit of 1 MiB"):
        parse(gzip.compress(b" " * (2 << 20)))


def test_no_prefix_of_a_module_passes_for_a_module():
    text = "HloModule m, entry_computation_layout={(f32[2])->f32[2]}\n\nf {\n  a = f32[] parameter(0)\n}\n\n"
    text += 'ENTRY e {\n  x = f32[2]{0} parameter(0), metadata={op_name="x"} /* c */\n  ROOT y = f32[2] abs(x)\n}'
    for length in range(len("HloModule m"), len(text)):
        with pytest.raises(InputError, match="end of input"):
            parse_module(text[:length])


@pytest.mark.parametrize("comment", ["/* a) [b] {c :( */", '/* " */', '// 1) "one\n', "/*/ // */"])
def test_a_comment_may_stand_wherever_a_space_may(comment):
    text = """HloModule m , is_scheduled = true
      ENTRY e ( x : f32[2, 3] ) -> f32[2, 3] {
      x = ( f32[2, 3]{ 1, 0 } , s32[] ) parameter( 0 ) , sharding = { {replicated}, {replicated} }
      c = f32[2] constant( { 1 , 2 } )
      y = f32[2, 3] get-tuple-element ( x ) , index = 0
      ROOT z = f32[2, 3] reverse( f32[2, 3] y ) , dimensions = { 0 , 1 } }"""
    assert parse(text.replace(" ", f" {comment}").encode()) == parse(text.encode())


@pytest.mark.parametrize("end", ["\n", " \n"])
def test_a_callee_in_braces_is_refused_whatever_follows(end):
    text = "f { x = f32[] parameter(0) }\ne { x = f32[] parameter(0)\ny = f32[] call(x), to_apply={f}" + end + "}"
    with pytest.raises(InputError, match="expected an instruction"):
        parse(text.encode())
