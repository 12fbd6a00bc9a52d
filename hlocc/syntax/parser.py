"""HLO text to a module."""

from lark import UnexpectedInput

from hlocc.diagnostics import Source
from hlocc.ir.graph import Module
from hlocc.support.collector import collector_paused
from hlocc.syntax.builder import build_module
from hlocc.syntax.grammar import parse_file
from hlocc.syntax.mistakes import explain
from hlocc.syntax.source import isolate_module, normalise, without_comments


@collector_paused()
def parse_module(text: str, name: str = "<input>") -> Module:
    """The module in a text, which `name` stands for in messages. Its shapes are not verified."""
    source = Source(name, normalise(text, name))
    hlo = without_comments(isolate_module(source))
    try:
        file = parse_file(hlo)
    except UnexpectedInput as failure:
        raise explain(failure, source, hlo) from None
    return build_module(file, source)
