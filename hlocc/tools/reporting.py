"""What several reports say of a module."""

from hlocc.ir.graph import Module


def instruction_count(module: Module) -> int:
    return sum(len(computation.instructions) for computation in module.computations)


def printable(text: str) -> str:
    """Metadata may hold anything, and a terminal obeys control characters."""
    return text if text.isprintable() else "".join(c if c.isprintable() else "?" for c in text)
