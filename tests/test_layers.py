"""Each part of hlocc imports only from those above it."""

import ast
import re
from collections import defaultdict
from graphlib import TopologicalSorter

import pytest

from tests.support import ROOT

PACKAGE = ROOT / "hlocc"
LAYERS = [
    *["version", "support", "diagnostics", "target", "options", "private_jax"],
    *["ir", "syntax", "reference", "index", "hardware", "kernel", "tiling", "passes", "program"],
    *["codegen", "lowering", "runtime", "sim"],
    *["devices", "compiler", "api", "bridge", "__init__", "tools", "cli", "plugin", "__main__"],
]
# The simulator is a witness against the compiler, so it sees only PTX text and bytes.
SIMULATOR_MAY_IMPORT = {"version", "support", "diagnostics", "target", "runtime", "sim"}


def parts_imported(text, package):
    """Wherever the import stands: inside a function too."""
    modules = []
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Import):
            modules += [alias.name.split(".") for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            start = package[: len(package) - node.level + 1] if node.level else []
            modules += [[*start, *filter(None, (node.module or "").split(".")), alias.name] for alias in node.names]
    inside = [module[1:] for module in modules if module[0] == "hlocc"]
    return {path[0] if path and path[0] in LAYERS else "__init__" for path in inside}


def imports_of(part):
    files = (PACKAGE / part).rglob("*.py") if (PACKAGE / part).is_dir() else [PACKAGE / f"{part}.py"]
    return {
        (str(file.relative_to(ROOT)), imported)
        for file in files
        for imported in parts_imported(file.read_text(), list(file.relative_to(ROOT).parent.parts))
    }


def test_every_part_has_its_place():
    assert {path.relative_to(PACKAGE).parts[0].removesuffix(".py") for path in PACKAGE.rglob("*.py")} == set(LAYERS)


@pytest.mark.parametrize("part", LAYERS)
def test_a_part_imports_only_from_above(part):
    allowed = SIMULATOR_MAY_IMPORT if part == "sim" else LAYERS[: LAYERS.index(part) + 1]
    assert {(file, imported) for file, imported in imports_of(part) if imported not in allowed} == set()


@pytest.mark.parametrize(
    "line", ["import hlocc.sim.x", "from hlocc import sim", "from ..sim import x", "def f():\n from hlocc.sim import x"]
)
def test_every_spelling_of_an_import_is_seen(line):
    assert parts_imported(line, ["hlocc", "ir"]) == {"sim"}


def test_no_class_name_means_two_things_in_the_back_end():
    homes = defaultdict(list)
    for part in ("index", "hardware", "kernel", "tiling", "passes", "codegen"):
        for file in (PACKAGE / part).rglob("*.py"):
            for node in ast.parse(file.read_text()).body:
                if isinstance(node, ast.ClassDef):
                    homes[node.name.lstrip("_")].append(file.name)
    assert {name: files for name, files in homes.items() if len(files) > 1} == {}


def test_the_generator_knows_nothing_of_attention():
    assert [file.name for file in (PACKAGE / "codegen").rglob("*.py") if "attention" in file.read_text().lower()] == []


def test_private_jax_is_in_one_module():
    private = re.compile(r"jax\._src|(?:import|from) jaxlib|[\"']jaxlib\.")
    assert [path.name for path in PACKAGE.rglob("*.py") if private.search(path.read_text())] == ["private_jax.py"]


def test_no_files_import_each_other_in_a_circle():
    """Imports inside functions, and those for annotations, count too."""
    files = {
        ".".join(x.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): x for x in PACKAGE.rglob("*.py")
    }
    needs = {name: set() for name in files}
    for name, file in files.items():
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom):
                inner = (f"{node.module}.{alias.name}" for alias in node.names)
                needs[name] |= {each if each in files else node.module for each in inner} - {name}
    assert len(list(TopologicalSorter(needs).static_order())) >= len(files)
