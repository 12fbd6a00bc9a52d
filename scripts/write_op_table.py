"""Write docs/guide/operations.md from the opcode table: `python -m scripts.write_op_table`."""

from pathlib import Path

from hlocc.ir.dtypes import DType, Family
from hlocc.ir.ops import Kind, Op

PAGE = Path(__file__).parents[1] / "docs" / "guide" / "operations.md"
HOW = {
    Kind.SOURCE: "An argument, constant data, or computed where it is used",
    Kind.ELEMENTWISE: "Scalar code inside any kernel ([numbers](numbers.md))",
    Kind.REINDEX: "Index arithmetic inside any kernel",
    Kind.MOVE: "Index arithmetic and masks inside any kernel; an update is made in place",
    Kind.REDUCTION: "Folded by one thread or by a block ([kernels](../internals/kernels.md))",
    Kind.CONTRACTION: "On tensor cores, or folded with FMA ([tensor cores](../internals/tensor-cores.md))",
    Kind.ALGORITHM: "A parallel algorithm of its own ([algorithms](../internals/algorithms.md))",
    Kind.COMPOSITE: "Expanded into other operations ([core HLO](../internals/core-hlo.md))",
    Kind.STRUCTURE: "No launch",
    Kind.CONTROL: "Inlined, or a thunk that the executor steps through",
    Kind.ASYNC: "Made synchronous",
    Kind.EFFECT: "A thunk that exchanges data with the host or another rank",
    Kind.COLLECTIVE: "NCCL or MPI ([distributed](distributed.md)); with one rank, its meaning for one participant",
}


def page() -> str:
    lines = [
        "# Operations and element types",
        "",
        "`scripts/write_op_table.py` writes this page from the opcode table.",
        "Old spellings that the parser also reads are in [input](input.md).",
        "",
        "| Opcodes | How they are compiled |",
        "| --- | --- |",
    ]
    lines += [f"| {' '.join(f'`{op}`' for op in Op if op.kind is kind)} | {HOW[kind]} |" for kind in Kind]
    lines += ["", "| Family | Element types |", "| --- | --- |"]
    for family in (family for family in Family if family is not Family.OTHER):
        lines.append(f"| {family.name.title()} | {' '.join(f'`{t}`' for t in DType if t.family is family)} |")
    lines += ["", "An element narrower than a byte takes a byte, on the device as in NumPy.", ""]
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(page())
