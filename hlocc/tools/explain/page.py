"""The report as one HTML file.

Nothing from the module is written as markup. It all travels as compressed JSON, in packs that the page opens when
it first needs them.
"""

import base64
import gzip
import json
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict
from importlib.resources import files
from string import Template
from typing import Any

from hlocc.ir.graph import Instruction
from hlocc.ir.ops import Op
from hlocc.ir.printer import format_instruction
from hlocc.ir.queries import scalar_constant
from hlocc.ir.rewrite import runs_launches
from hlocc.lowering.launches import launching
from hlocc.lowering.schedule import callees_run, counted_trips
from hlocc.passes.fusion.components import Components
from hlocc.tiling.schedule import format_schedule
from hlocc.tools.explain.diffs import History, shortened
from hlocc.tools.explain.explanation import Explanation
from hlocc.tools.explain.highlighting import hlo_lines, ptx_lines
from hlocc.tools.explain.labels import Labels, array_name

WEB = files("hlocc.tools.explain") / "web"
SCRIPTS = ("common.js", "reasons.js", "overview.js", "memory.js", "graph.js", "listings.js", "search.js", "main.js")


def format_page(explanation: Explanation, history: History) -> str:
    """The history must have seen the compilation's passes."""
    packs = [
        f'<script type="application/gzip" id="pack-{name}">{_packed(content)}</script>'
        for name, content in _packs(explanation, history)
    ]
    return Template(_read("page.html")).substitute(
        style=_read("page.css"), packs="\n".join(packs), script="\n".join(map(_read, SCRIPTS))
    )


def _read(name: str) -> str:
    return (WEB / name).read_text(encoding="utf-8")


def _packed(content: Any) -> str:
    text = json.dumps(content, separators=(",", ":"))
    return base64.b64encode(gzip.compress(text.encode(), compresslevel=6, mtime=0)).decode()


def _packs(explanation: Explanation, history: History) -> Iterator[tuple[str, Any]]:
    compilation, report = explanation.compilation, explanation.as_json()
    compilation.progress("writing the page")
    report["target"] = asdict(compilation.options.target)
    report["memory"]["buffers"] = [asdict(buffer) for buffer in explanation.memory.buffers]
    report["hint"] = explanation.hint
    report["loops"] = list(_loops(explanation))
    for boundary, links in zip(report["not_fused"], _links(explanation)):
        boundary["links"] = links
    history.note("schedule", "Order the launches, and copy what cannot share a buffer", {}, compilation.schedule.module)
    report["passes"] = []
    for number, change in enumerate(history.changes):
        counts = {
            name: sum(line[0] == mark for line in change.diff) for name, mark in (("added", "+"), ("removed", "-"))
        }
        described = {"name": change.name, "summary": change.summary, "fired": change.fired}
        report["passes"].append(described | counts | {"instructions": change.instructions})
        yield f"diff-{number}", change.diff
    yield "report", report

    yield "dagre", (files("xstatic.pkg.dagre") / "data" / "dagre.js").read_text(encoding="utf-8")
    labels = explanation.labels
    index = history.lineage.index(compilation.module, compilation.schedule.module, labels)
    yield "index", list(map(asdict, index))
    yield (
        "graph",
        [unit for c, components in explanation.components.items() for unit in _units(c.name, components, labels)],
    )
    launches = (labels.instructions[node] for node, _ in launching(compilation.schedule.module.entry))
    yield "hlo", [hlo_lines(_listing(node)) for node in launches]
    for kernel, ptx in explanation.kernel_ptx().items():
        yield f"ptx-{kernel}", ptx_lines(ptx)
    for kernel, plan in explanation.compilation.kernels.plans.items():
        yield f"schedule-{kernel}", format_schedule(kernel, plan.schedule).splitlines()


def _loops(explanation: Explanation) -> Iterator[dict[str, Any]]:
    """Each loop and conditional, with the launches and loops directly inside it."""
    labels, steps = explanation.labels, set(explanation.memory.steps)
    for computation in labels.computations:
        for node in filter(runs_launches, computation.callers):
            roles = ["condition", "body"] if node.op is Op.WHILE else [f"branch {n}" for n in range(len(node.calls))]
            parts = [
                {"role": role, "steps": [name for name in map(labels.name, callee.instructions) if name in steps]}
                for role, callee in zip(roles, node.calls)
                if callee in callees_run(node)
            ]
            trips = counted_trips(node) if node.op is Op.WHILE else None
            yield {
                "name": labels.name(node),
                "kind": str(node.op),
                "source": labels.source(node),
                "trips": trips,
                "parts": parts,
            }


def _links(explanation: Explanation) -> Iterator[dict[str, str]]:
    """For each boundary, the launch that holds each name in its texts. The two launches themselves come first."""
    inside: dict[str, set[str]] = defaultdict(set)
    anywhere: dict[str, str] = {}
    for component in (component for components in explanation.components.values() for component in components.all):
        inside[component.holder.name].update(node.name for node in component.nodes)
        anywhere |= dict.fromkeys((node.name for node in (component.holder, *component.outputs)), component.holder.name)
    for boundary in explanation.boundaries:
        names = re.findall(r"'([\w.-]+)'", f"'{boundary.array}' {boundary.reason} {boundary.advice}")
        pair = boundary.producer, boundary.consumer
        holders = {name: next((unit for unit in pair if name in inside[unit]), anywhere.get(name)) for name in names}
        yield {name: holder for name, holder in holders.items() if holder}


def _listing(launch: Instruction) -> str:
    arrays = tuple(operand.replace(name=array_name(operand)) for operand in launch.operands)
    lines = [format_instruction(launch.replace(operands=arrays))]
    if launch.op is Op.FUSION:
        body = launch.calls[0]
        inside = [f"  {'ROOT ' * (node is body.root)}{format_instruction(node)}" for node in body.instructions]
        lines = [f"{body.name} {{", *inside, "}", *lines]
    return "\n".join(map(shortened, lines))


def _units(computation: str, components: Components, labels: Labels) -> list[dict[str, Any]]:
    """Each launch, loop and parameter with its instructions. An operand is the name of a unit and a place in it."""
    members: dict[Instruction, dict[Instruction, None]] = {}
    for component in components.all:
        drawn = (node for node in component.nodes if node in component.outputs or _is_drawn(node, components))
        members.setdefault(component.holder, {}).update(dict.fromkeys(drawn))
    place = {node: (unit.name, i) for unit, nodes in members.items() for i, node in enumerate(nodes)}

    def described(node: Instruction) -> dict[str, Any]:
        operands = [x for operand in node.operands for x in ([operand] if operand in place else outside(operand))]
        return {
            "name": node.name,
            "op": str(node.op),
            "kind": node.op.kind.name.lower(),
            "shape": str(node.shape),
            "source": labels.source(node),
            "operands": [place[operand] for operand in dict.fromkeys(operands)],
        }

    def outside(operand: Instruction) -> list[Instruction]:
        return [] if _is_uniform(operand) else [origin.node for origin in components.origins(operand)]

    return [
        {"name": unit.name, "computation": computation, "nodes": list(map(described, nodes))}
        for unit, nodes in members.items()
    ]


def _is_drawn(node: Instruction, components: Components) -> bool:
    return node not in components.bitcasts and not _is_uniform(node)


def _is_uniform(node: Instruction) -> bool:
    """Scalar constants and their broadcasts would double the size of a drawing, and tell nothing."""
    return scalar_constant(node) is not None
