"""The rewrite driver: it owns the walk, the fixed point and the trace, so that a rule is only a pattern."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from types import ModuleType

from hlocc.diagnostics import InternalError
from hlocc.ir import build
from hlocc.ir.graph import Computation, Instruction, Module, post_order
from hlocc.ir.ops import Kind, Op
from hlocc.ir.queries import LOOP, SEED, is_marked
from hlocc.ir.rewrite import Rewrite, map_computations
from hlocc.options import Options
from hlocc.passes.manager import Pass, note_fired
from hlocc.passes.relink import relink
from hlocc.passes.safety import is_regular
from hlocc.support.frozen import frozen

ELEMENTWISE = tuple(op for op in Op if op.kind is Kind.ELEMENTWISE and op is not Op.COPY)
REWRITES_PER_INSTRUCTION = 10_000  # On average. Only rules that undo each other come near.


@frozen
class Context:
    """What a rule may know besides the instruction and its operands."""

    options: Options
    uses: dict[Instruction, int]  # How many operands and roots refer to each instruction, kept exact while rewriting.

    def has_one_use(self, node: Instruction) -> bool:
        return self.uses[node] == 1


ContextRewrite = Callable[[Instruction, Context], Instruction | None]


@frozen
class Rule:
    name: str
    ops: tuple[Op, ...]
    apply: Callable[..., Instruction | None]
    fast_math: bool = False  # Whether it can change a floating-point result.
    in_context: bool = False  # Whether it takes a `Context`, and so may come to apply to what has not changed.


def rule(*ops: Op, fast_math: bool = False) -> Callable[[Rewrite], Rule]:
    """Declare a function that gives a replacement of the same shape for an instruction, or None.

    No rule applies to the operands any more, and the result is not an empty array. Rules are then applied to the
    replacement, so it need not be in its simplest form.
    """
    return lambda function: Rule(function.__name__, ops, function, fast_math)


def rule_in_context(*ops: Op) -> Callable[[ContextRewrite], Rule]:
    """As `rule`, for a function that also takes a `Context`."""
    return lambda function: Rule(function.__name__, ops, function, in_context=True)


def rules_in(*modules: ModuleType) -> list[Rule]:
    """The rules that Python modules define, in the order in which they are written, and so tried."""
    return [value for module in modules for value in vars(module).values() if isinstance(value, Rule)]


def pass_of(name: str, rules: Iterable[Rule], summary: str) -> Pass:
    rules = tuple(rules)
    return Pass(name, lambda module, options: apply_rules(module, rules, options), summary, is_idempotent=True)


def apply_rules(module: Module, rules: Iterable[Rule], options: Options) -> Module:
    """Rewrite every computation until no rule applies."""
    table: dict[Op, list[Rule]] = defaultdict(list)
    for candidate in rules:
        if options.fast_math or not candidate.fast_math:
            for op in candidate.ops:
                table[op].append(candidate)

    def to_fixed_point(computation: Computation) -> Computation:
        if computation.ops.isdisjoint(table) or not is_regular(computation):
            return computation
        # One sweep does it all, except for what an instruction's losing its other users makes possible.
        tried: set[Instruction] = set()
        while (swept := _Sweep(computation, table, options, tried).run()) is not computation:
            computation = swept
        return computation

    return map_computations(
        module, to_fixed_point, lambda caller: not (is_marked(caller, SEED) or is_marked(caller, LOOP))
    )


class _Sweep:
    """One walk over a computation, operands first."""

    def __init__(
        self, computation: Computation, table: dict[Op, list[Rule]], options: Options, tried: set[Instruction]
    ) -> None:
        self.computation, self.table = computation, table
        self.tried = tried  # What no rule has applied to, in this sweep or an earlier one.
        self.budget = REWRITES_PER_INSTRUCTION * len(computation.instructions)
        self.is_changed = False
        self.settled: dict[Instruction, Instruction] = {}  # The final form of each instruction, old or new.
        self.uses = dict.fromkeys(computation.instructions, 0)
        for node in computation.instructions:
            for operand in node.operands:
                self.uses[operand] += 1
        for node in (computation.root, *computation.effects):
            self.uses[node] += 1
        self.context = Context(options, self.uses)

    def run(self) -> Computation:
        old = self.computation
        for node in old.instructions:
            self._settle(node)
        if not self.is_changed:
            return old
        behind_effects = post_order([self.settled[node] for node in old.effects], lambda node: node.operands)
        effects = [node for node in behind_effects if node.has_effect]
        return old.ending_in(self.settled[old.root], effects)

    def _settle(self, start: Instruction) -> None:
        """The start's operands are settled already. Those of a replacement may be new."""
        settled = self.settled
        if not (first := self._try(start)):
            return
        replacements, stack = {start: first}, [start, first]
        while stack:
            node = stack[-1]
            if node in settled:
                stack.pop()
            elif node in replacements:
                settled[node] = settled[replacements[node]]
            elif new_operands := [operand for operand in node.operands if operand not in settled]:
                stack.extend(build.inherit(operand, node) for operand in new_operands)
            elif replacement := self._try(node):
                replacements[node] = replacement
                stack.append(replacement)

    def _try(self, node: Instruction) -> Instruction | None:
        """What replaces a node whose operands are settled. If nothing does, it is settled too."""
        current = relink(node, self.settled) if self.is_changed else node
        if current is not node:
            self.uses[current] = self.uses[node]
        if node.op in self.table and (replacement := self._rewrite(current)):
            self._move_uses(current, replacement)
            self.is_changed = True
            return build.inherit(replacement, current)
        self.settled[node] = self.settled[current] = current
        return None

    def _rewrite(self, node: Instruction) -> Instruction | None:
        if 0 in node.shape.dims:
            return None
        is_new = node not in self.tried
        for candidate in self.table[node.op]:
            if candidate.in_context:
                replacement = candidate.apply(node, self.context)
            else:
                replacement = candidate.apply(node) if is_new else None
            if replacement:
                assert replacement.shape.compatible(node.shape), f"{candidate.name} made {replacement} of {node}"
                self.budget -= 1
                if self.budget < 0:
                    raise InternalError(f"rewriting '{node.name}' does not end; the last rule was {candidate.name}")
                note_fired(candidate.name)
                return replacement
        self.tried.add(node)
        return None

    def _move_uses(self, old: Instruction, new: Instruction) -> None:
        uses = self.uses
        for node in () if new in uses else post_order([new], lambda node: [x for x in node.operands if x not in uses]):
            uses[node] = 0
            for operand in node.operands:
                uses[operand] += 1
        uses[new] += uses[old]
        dead = [old]
        while dead:
            for operand in dead.pop().operands:
                uses[operand] = uses.get(operand, 0) - 1
                if uses[operand] == 0:
                    dead.append(operand)
