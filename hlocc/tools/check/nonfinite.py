"""Where NaNs and infinities are made, and which of them reach a result.

The reference runs once, and each array that is not all finite is noted. Then the results' bad elements are followed
back through those notes. The evaluator hands an array itself through tuples, calls and loops, so those need no rule.
"""

import weakref
import zlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from hlocc.ir.attrs import Array
from hlocc.ir.graph import Computation, Instruction
from hlocc.ir.metadata import called_from, metadata_chain
from hlocc.ir.ops import Kind, Op
from hlocc.reference.numbers import type_of
from hlocc.reference.values import Value, flatten
from hlocc.tools.check.cases import Case, Site
from hlocc.tools.check.findings import Finding
from hlocc.tools.check.influence import FINITE, NAN, Link, classes_of, links
from hlocc.tools.compare import first_true, format_number, is_inexact, widened

RESULTS_NAMED = 6

_COMPUTING = (Kind.ELEMENTWISE, Kind.REDUCTION, Kind.CONTRACTION, Kind.ALGORITHM, Kind.COMPOSITE)
_HANDING_ON = (Kind.SOURCE, Kind.STRUCTURE, Kind.CONTROL, Kind.ASYNC)


class _Note:
    """The classes of an array's elements. They are packed, since a loop may make thousands of arrays of NaNs."""

    def __init__(self, array: Array) -> None:
        self.shape = array.shape
        self._packed = None if _is_finite(array) else zlib.compress(classes_of(array).tobytes(), 1)
        self.reaching: dict[str, Array] = {}  # For each result, the elements that get to it.
        self.is_written = False  # Whether it is a constant, perhaps broadcast or converted.

    @property
    def classes(self) -> Array:
        if self._packed is None:
            return np.broadcast_to(np.int8(FINITE), self.shape)
        return np.frombuffer(zlib.decompress(self._packed), np.int8).reshape(self.shape)

    def mark(self, result: str, elements: Array) -> None:
        if self._packed is not None and (bad := np.asarray(elements & (self.classes != FINITE))).any():
            self.reaching[result] = np.asarray(bad | self.reaching.get(result, False))


@dataclass(eq=False, slots=True)
class _Making:
    """An execution that gives a NaN or an infinity which it was not given."""

    site: Site
    result: Array
    elements: Array
    origin: str  # Its operands there are "finite" or "infinite", or a NaN is "written" among them.
    callers: list[Instruction] = field(default_factory=list)  # Innermost first.
    reaching: dict[str, Array] = field(default_factory=dict)


@dataclass(slots=True)
class _Step:
    """An execution, for one of its results that is not all finite."""

    node: Instruction
    operands: list[_Note | Array]  # Indices and predicates are kept whole.
    number: int
    result: _Note
    makings: list[_Making] = field(default_factory=list)

    def inputs(self) -> list[tuple[_Note, Link]]:
        arrays = [x.classes if isinstance(x, _Note) else x for x in self.operands]
        found = links(self.node, arrays, self.result.classes, self.number)
        return [(note, link) for link in found if isinstance(note := self.operands[link.operand], _Note)]


def nonfinite_findings(case: Case) -> list[Finding]:
    """One for each instruction and chain of calls: those that reach a result first, each kind in the order of running.

    Programs write infinities on purpose, as masks. So a NaN made from one counts only if it reaches a result, and no
    earlier finding does. A written NaN, such as JAX's for an index out of range, counts if it reaches a result.
    """
    tape = _Tape(case)
    case.evaluate(tape.observe)
    makings = tape.traced_back()
    reaching = [making for making in makings if making.reaching]
    first: dict[tuple[Instruction, ...], _Making] = {}
    for making in (*reaching, *makings):
        if making.origin == "finite" or making in reaching[:1] or (making.origin == "written" and making.reaching):
            first.setdefault((making.site.node, *making.callers), making)
    return [_finding(case, making) for making in first.values()]


class _Tape:
    def __init__(self, case: Case) -> None:
        self._root = case.module.entry.root
        self._home = {node: each for each in case.module.computations for node in each.instructions}
        self._steps: list[_Step] = []
        self._notes: dict[int, tuple[weakref.ref[Array], _Note]] = {}  # By the array's identity.
        self._unreturned: dict[Computation, list[_Making]] = defaultdict(list)  # By the outermost call that has ended.

    def observe(self, node: Instruction, operands: Sequence[Value], value: Value, iterations: tuple[int, ...]) -> None:
        for callee in node.calls:
            for making in self._unreturned.pop(callee, ()):
                making.callers.append(node)
                self._unreturned[self._home[node]].append(making)
        if node.op.kind not in _HANDING_ON or node.op in (Op.BITCAST, Op.CUSTOM_CALL):
            for number, result in enumerate(flatten(value)):
                if not _is_finite(result) and not self._known(result):
                    self._record(Site(node, operands, iterations), number, result)
        if node.op is Op.CONSTANT:
            for array in flatten(value):
                if not _is_finite(array):
                    self._note(array).is_written = True
        if node.op is Op.OUTFEED:
            self._hand_out([(f"the outfeed '{node.name}'", array) for array in flatten(tuple(operands))])
        if node is self._root:
            self._hand_out([(f"result {number}", array) for number, array in enumerate(flatten(value))])

    def traced_back(self) -> list[_Making]:
        """In the order of running, each with the results that it reaches."""
        for step in reversed(self._steps):
            inputs = step.inputs() if step.result.reaching else []
            while step.result.reaching:
                result, elements = step.result.reaching.popitem()
                for note, link in inputs:
                    note.mark(result, link.backward(elements))
                for making in step.makings:
                    if (own := np.asarray(elements & making.elements)).any():
                        making.reaching[result] = own
        return [making for step in self._steps for making in step.makings]

    def _record(self, site: Site, number: int, result: Array) -> None:
        operands = [self._note(x) if is_inexact(type_of(x)) else x for x in flatten(tuple(site.operands))]
        self._steps.append(step := _Step(site.node, operands, number, self._note(result)))
        step.result.is_written = len(operands) == 1 and isinstance(operands[0], _Note) and operands[0].is_written
        if step.result.is_written or not _computes(site.node):
            return
        given_bad = given_nan = written_nan = np.zeros(result.shape, bool)
        for note, link in step.inputs():
            classes = note.classes
            given_bad = given_bad | link.forward(np.asarray(classes != FINITE))
            if note.is_written:
                written_nan = written_nan | link.forward(np.asarray(classes == NAN))
            else:
                given_nan = given_nan | link.forward(np.asarray(classes == NAN))
        classes = step.result.classes
        new_nan = (classes == NAN) & given_bad & ~given_nan
        origins = {
            "finite": (classes != FINITE) & ~given_bad,
            "infinite": new_nan & ~written_nan,
            "written": new_nan & written_nan,
        }
        for origin, elements in origins.items():
            if elements.any():
                step.makings.append(_Making(site, result, np.asarray(elements), origin))
        self._unreturned[self._home[site.node]] += step.makings

    def _hand_out(self, arrays: Sequence[tuple[str, Array]]) -> None:
        for name, array in arrays:
            if note := self._known(array):
                note.mark(name, np.ones((), bool))

    def _known(self, array: Array) -> _Note | None:
        reference, note = self._notes.get(id(array), (None, None))
        return note if reference and reference() is array else None

    def _note(self, array: Array) -> _Note:
        if not (note := self._known(array)):
            self._notes[id(array)] = weakref.ref(array), (note := _Note(array))
        return note


def _is_finite(array: Array) -> bool:
    return not is_inexact(type_of(array)) or bool(np.isfinite(array).all())


def _computes(node: Instruction) -> bool:
    """A bitcast only spells a value in another way."""
    return node.op is Op.CUSTOM_CALL or (node.op.kind in _COMPUTING and node.op is not Op.BITCAST_CONVERT)


def _finding(case: Case, making: _Making) -> Finding:
    node = called_from(making.site.node, [text for caller in making.callers for text in metadata_chain(caller)])
    site, results = making.site._replace(node=node), sorted(making.reaching, key=lambda name: (len(name), name))
    elements = np.asarray(np.any(list(making.reaching.values()), axis=0)) if results else making.elements
    at = first_true(elements)
    value = widened(making.result)[at]
    event = f"makes {'a NaN' if np.isnan(value) else 'an infinity'} from {making.origin} operands"
    if making.origin == "written":
        event = "takes a NaN that is written in the module, as JAX does for an index out of range or a failed solve"
    values = format_number(value)
    if at:
        values += (
            f" at [{','.join(map(str, at))}], the first of {np.count_nonzero(elements):,} in {elements.size:,} values"
        )
    more = f" and {len(results) - RESULTS_NAMED:,} more" if len(results) > RESULTS_NAMED else ""
    reach = ", ".join(results[:RESULTS_NAMED]) + more or "no result"
    return Finding(
        site, event, values, at, lambda: case.alone(node, site.operands), reach=reach, is_harmless=not results
    )
