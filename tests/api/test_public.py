"""docs/public.md lists exactly what the code offers. A line may be added there, but never changed or removed."""

import inspect
import json
import re
from dataclasses import fields

import click
import pytest

import hlocc as package
from hlocc.cli import main
from hlocc.passes.pipeline import OPTIMISING
from hlocc.target import TARGETS
from tests.support import ROOT

PAGE = (ROOT / "docs" / "public.md").read_text()
AXPY = ROOT / "samples" / "axpy.hlo"


def row(heading, page=PAGE):
    (cell,) = re.findall(rf"^\| {re.escape(heading)} \| (.*) \|$", page, re.MULTILINE)
    return cell


def listed(heading, page=PAGE):
    return set(re.findall(r"`(.+?)`", row(heading, page)))


def attributes(value):
    return {name for name in dir(value) if not name.startswith("_")}


def command(name):
    return main.hlocc.get_command(click.Context(main.hlocc), name)


def declarations(name, value):
    if isinstance(value, property):
        return [name]
    if inspect.isfunction(value):
        plain = [p.replace(annotation=p.empty) for p in inspect.signature(value).parameters.values()]
        return [f"{name}{inspect.Signature(plain)}"]
    if issubclass(value, Exception):
        return [f"{name}({value.__base__.__name__})"]
    return [line for part in attributes(value) for line in declarations(f"{name}.{part}", getattr(value, part))]


def test_python():
    block = re.sub(r"\n +", " ", re.search(r"```text\n(.*?)```", PAGE, re.DOTALL)[1])
    found = [line for name in attributes(package) for line in declarations(name, getattr(package, name))]
    assert sorted(found) == sorted(block.splitlines())


def test_what_is_returned_shows_no_more():
    module = package.parse(AXPY.read_text())
    program = package.compile(module)
    assert attributes(module) == set()
    assert attributes(program) == attributes(package.Program)
    assert attributes(program.parameters[0]) == {"name", "shape", "dtype"}


def test_the_commands():
    assert re.findall(r"^\| `([a-z-]+)` \| (?:Those|`-|None)", PAGE, re.MULTILINE) == list(main.COMMANDS)


@pytest.mark.parametrize("name", main.COMMANDS)
def test_the_flags(name):
    shared = listed("Whatever compiles") if row(f"`{name}`").startswith("Those") else set()
    flags = {flag for option in command(name).params if isinstance(option, click.Option) for flag in option.opts}
    assert flags == listed(f"`{name}`") | shared


def test_the_settings():
    def choices(name, flag):
        return next(set(option.type.choices) for option in command(name).params if flag in option.opts)

    assert listed("`--arch`") == set(TARGETS)
    assert listed("`--passes`") == {"inline", *(pass_.name for pass_ in OPTIMISING)}
    assert listed("`--emit`") == choices("compile", "--emit")
    assert listed("`--device`") == choices("run", "--device") == choices("check", "--device") | {"reference"}
    source = "".join(path.read_text() for path in (ROOT / "hlocc").rglob("*.py"))
    assert listed("Environment variables") == set(re.findall(r'"(HLOCC_\w+)"', source))


def test_the_keys_of_stats(hlocc):
    assert listed("`--emit stats`") == set(json.loads(hlocc("compile", AXPY, "--emit", "stats").stdout))


def test_the_keys_of_explain(hlocc):
    report = json.loads(hlocc("explain", AXPY, "--json").stdout)
    page = (ROOT / "docs" / "guide" / "explain.md").read_text().partition("## JSON")[2]
    assert listed("`summary`", page) == set(report["summary"])
    assert listed("`launches`", page) == set(report["launches"][0])
    assert listed("`launches[].kernels`", page) == set(report["launches"][0]["kernels"][0])
    assert listed("`memory`", page) == {*report["memory"], *report["memory"]["steps"][0]}
    assert listed("`memory.at_peak`", page) == set(report["memory"]["at_peak"][0])
    assert listed("`memory.by_source`", page) == set(report["memory"]["by_source"][0])


def test_the_keys_of_bench():
    pytest.importorskip("cuda.bindings")
    from hlocc.tools.bench import Figures, KernelFigures, XlaFigures

    assert listed("Each of its `files`") == {field.name for field in fields(Figures)}
    assert listed("Each of a file's `kernels`") == {field.name for field in fields(KernelFigures)}
    assert listed("A file's `xla`, unless null") == {field.name for field in fields(XlaFigures)}
