"""What a check finds, and how that is told."""

from collections.abc import Callable

import numpy as np

from hlocc.ir.graph import Instruction, Module
from hlocc.ir.metadata import op_name, user_frames
from hlocc.ir.ops import Kind
from hlocc.reference.values import Value, flatten
from hlocc.support.frozen import frozen
from hlocc.tools.check.cases import Case, Site
from hlocc.tools.compare import format_number, format_shape, summary, widened
from hlocc.tools.reporting import printable

OPERANDS_SHOWN = 8


@frozen
class Finding:
    site: Site
    event: str  # What the instruction does wrong: "makes a NaN from finite operands".
    values: str  # Which values are wrong.
    at: tuple[int, ...] | None  # The first of them.
    reproducer: Callable[[], Case]
    culprit: str = ""  # The part of hlocc that is to blame.
    reach: str = ""  # The results that a NaN or an infinity gets to.
    is_harmless: bool = False


def format_finding(finding: Finding, module: Module) -> str:
    node, operands, iterations = finding.site
    frames = user_frames(module, node)
    rows = [
        ("source", ", ".join(filter(None, [*(frame.place for frame in frames[:1]), op_name(node)]))),
        *(("called by", str(frame)) for frame in frames[1:]),
        ("loop", ", then ".join(f"iteration {iteration}" for iteration in iterations)),
        ("result", finding.values),
        *(
            (f"operand {i}", f"{operand.name}: {_operand(node, value, finding.at)}")
            for i, (operand, value) in enumerate(zip(node.operands[:OPERANDS_SHOWN], operands))
        ),
        ("reaches", finding.reach),
        ("to blame", finding.culprit),
    ]
    headline = f"{node.op} '{node.name}' {finding.event}"
    severity = "harmless" if finding.is_harmless else "error"
    lines = [node.span.report(headline, severity) if node.span else f"{severity}: {headline}"]
    return "\n".join(lines + [f"  {label:<11}{printable(text)}" for label, text in rows if text])


def _operand(user: Instruction, value: Value, at: tuple[int, ...] | None) -> str:
    if not isinstance(value, np.ndarray):
        return f"({', '.join(map(format_shape, flatten(value)))})"
    whole = f"{format_shape(value)} {summary(value)}"
    if at and user.op.kind is Kind.ELEMENTWISE and value.shape == user.shape.dims:
        return f"{format_number(widened(value)[at], 9)} there, of {whole}"
    return whole
