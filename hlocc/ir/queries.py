"""Questions that passes and code generators ask of the graph."""

import re
from collections.abc import Hashable
from weakref import WeakKeyDictionary

from hlocc.ir.attrs import Array, Dims, Literal, Parameter, Scatter
from hlocc.ir.graph import Computation, Instruction
from hlocc.ir.ops import Kind, Op, ops_of

COMMUTATIVE = frozenset({Op.ADD, Op.AND, Op.MAXIMUM, Op.MINIMUM, Op.MULHI, Op.MULTIPLY, Op.OR, Op.XOR})
CUBLAS = "cublas"  # On a fusion that is one call of cuBLASLt.
UNSCALED = "unscaled"  # Marks an inverse FFT that does not divide by the length.
SOFTMAX = "softmax"  # Marks an exponential that gives attention's weights, with the freedoms of docs/guide/numbers.md.
LOOP = "loop"  # Marks a fusion that runs a loop, and that has been planned as it stands.
SEED = "seed"  # Marks a fusion that is spelt for its planner, and that the fusion pass may add to.
COVERS = "covers"  # Marks a scatter of `WHOLE_ROWS` that overwrites each row of its target exactly once.
WHOLE_ROWS = Scatter((2,), (0,), (0,), 2)

_SEEN_THROUGH = ops_of(Kind.REINDEX) | {Op.COPY}
# What these do is partly in attributes with no typed record.
_SHAPED_BY_EXTRAS = (Op.CUSTOM_CALL, Op.EXP, Op.FFT, Op.SCATTER, Op.SORT)
_TRIP_COUNT = re.compile(r'known_trip_count\\?"\s*:\s*\{\s*\\?"n\\?"\s*:\s*\\?"?(\d+)')
_keys: WeakKeyDictionary[Computation, Hashable] = WeakKeyDictionary()


def constant_array(node: Instruction) -> Array | None:
    """The value of an array constant, unless the text left it out."""
    if isinstance(node.attrs, Literal) and node.attrs.arrays and node.shape.is_array:
        return node.attrs.arrays[0]
    return None


def scalar_constant(node: Instruction, fusion: Instruction | None = None) -> Array | None:
    """The value, as an array of rank 0, of a one-element constant, seen through broadcasts, reshapes and copies.

    If the node is inside `fusion`, a parameter is followed to the fusion's operand.
    """
    while True:
        if node.op in _SEEN_THROUGH:
            node = node.operands[0]
        elif node.operands:
            return None
        elif fusion and node.op is Op.PARAMETER:
            node, fusion = fusion.operands[node.attrs_as(Parameter).number], None
        else:
            array = constant_array(node)
            return array.reshape(()) if array is not None and array.size == 1 else None


def constant_of(node: Instruction) -> float | None:
    """As `scalar_constant`, for a real number."""
    value = scalar_constant(node)
    return None if value is None or node.shape.dtype.is_complex else float(value)


def without_reshapes(node: Instruction) -> Instruction:
    while node.op is Op.RESHAPE:
        node = node.operands[0]
    return node


def parts_along(node: Instruction, axis: int) -> tuple[Instruction, ...]:
    """What it joins along that axis, or else itself."""
    return node.operands if node.op is Op.CONCATENATE and node.attrs == Dims((axis,)) else (node,)


def trip_count(loop: Instruction) -> int | None:
    """How often a `while` runs its body, if its `backend_config` says."""
    found = _TRIP_COUNT.search(loop.extra("backend_config") or "")
    return int(found[1]) if found else None


def with_trip_count(loop: Instruction, trips: int) -> Instruction:
    return loop.with_extra("backend_config", f'{{"known_trip_count":{{"n":"{trips}"}}}}')


def reason_outside(loop: Instruction) -> str | None:
    """Why a `while` or a `conditional` was not put in a kernel, or a softmax's maximum in one for attention."""
    found = re.search(r'outside="(.*?)"', loop.extra("frontend_attributes") or "")
    return found[1] if found else None


def with_reason_outside(loop: Instruction, reason: str) -> Instruction:
    plain = re.sub(r'["\\]', "", reason)
    return loop.with_extra("frontend_attributes", f'{{outside="{plain}"}}')


def groups_sharing_k(dot: Instruction) -> int:
    """Among how many of its batches a mask shares out the positions. It serves only to estimate the time."""
    found = re.search(r'groups="([1-9]\d{0,9})"', dot.extra("frontend_attributes") or "")
    return int(found[1]) if found else 1


def with_groups_sharing_k(dot: Instruction, groups: int) -> Instruction:
    return dot.with_extra("frontend_attributes", f'{{groups="{groups}"}}')


def is_marked(node: Instruction, mark: str) -> bool:
    attributes = node.extra("frontend_attributes")
    return attributes is not None and re.search(rf'[{{,]\s*{mark}="true"', attributes) is not None


def covers_target(node: Instruction) -> bool:
    """Whether it is a scatter that needs nothing of its target, and so is a plain write to rows that are looked up."""
    return node.attrs == WHOLE_ROWS and is_marked(node, COVERS)


def marked(node: Instruction, mark: str) -> Instruction:
    """With the mark as its only frontend attribute."""
    return node.with_extra("frontend_attributes", f'{{{mark}="true"}}')


def reducer_op(reducer: Computation) -> Op | None:
    """The opcode of a reducer that is one commutative operation on its two parameters."""
    root = reducer.root
    if root.op in COMMUTATIVE and len(reducer.parameters) == 2 and set(root.operands) == set(reducer.parameters):
        return root.op
    return None


def structural_key(computation: Computation) -> Hashable:
    """Equal for computations that have the same instructions in the same order, whatever their names and metadata."""
    if computation not in _keys:
        position = computation.position
        lines = tuple(
            (operation_key(node), tuple([position[operand] for operand in node.operands]))
            for node in computation.instructions
        )
        _keys[computation] = (lines, position[computation.root])
    return _keys[computation]


def operation_key(node: Instruction) -> Hashable:
    """Equal for instructions that compute the same from the same operands."""
    if not node.calls and node.op not in _SHAPED_BY_EXTRAS:
        return node.op, node.attrs, node.shape
    extras = tuple(pair for pair in node.extras if pair[0] != "metadata") if node.op in _SHAPED_BY_EXTRAS else ()
    return node.op, node.attrs, node.shape, extras, tuple(map(structural_key, node.calls))
