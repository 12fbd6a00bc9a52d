"""Scheduling: an order for each computation that runs launches, and a `copy` wherever a buffer cannot be shared."""

from collections import Counter
from dataclasses import replace
from functools import cached_property
from itertools import accumulate

from hlocc.ir.graph import Computation, Instruction, Module
from hlocc.ir.ops import Op
from hlocc.ir.printer import namings
from hlocc.ir.queries import trip_count
from hlocc.ir.rewrite import cloned
from hlocc.lowering.chains import Chains
from hlocc.lowering.copies import with_changes, with_copied_results
from hlocc.lowering.counters import with_counter_delivered
from hlocc.lowering.dataflow import Convention, Dataflow, Value, leaf_numbers
from hlocc.lowering.order import order
from hlocc.lowering.overlap import overlapped
from hlocc.options import Options
from hlocc.support.frozen import frozen


@frozen(eq=False, slots=False)
class Schedule:
    module: Module  # Each loop and conditional has computations of its own.
    chains: dict[Computation, Chains]

    @cached_property
    def names(self) -> dict[Instruction, str]:
        """As the printed module has them."""
        return {
            node: name_of(node)
            for computation, name_of in namings(self.module)
            if computation in self.chains
            for node in computation.instructions
        }


def counted_trips(loop: Instruction) -> int | None:
    """The trip count of a loop whose condition need never run."""
    return None if loop.calls[0].effects else trip_count(loop)


def callees_run(node: Instruction) -> tuple[Computation, ...]:
    """The computations whose launches an instruction runs."""
    if node.op is Op.WHILE and (trips := counted_trips(node)) is not None:
        return node.calls[1:] if trips else ()
    return node.calls if node.op in (Op.WHILE, Op.CONDITIONAL) else ()


def schedule(module: Module, options: Options) -> Schedule:
    scheduler = _Scheduler(options)
    entry = scheduler.run(module.entry, _donations(module))
    extras = (("is_scheduled", "true"), *(pair for pair in module.extras if pair[0] != "is_scheduled"))
    return Schedule(module.replace(entry=entry, extras=extras), scheduler.chains)


def _donations(module: Module) -> Convention:
    """An alias that cannot be honoured, because sizes differ or its parameter is spoken for, is left unused."""
    result, parameters = module.entry.root.shape, [node.shape for node in module.entry.parameters]
    result_numbers, numbers = leaf_numbers(result), [leaf_numbers(shape) for shape in parameters]
    firsts = [0, *accumulate(map(len, numbers))]
    takers: dict[int, int] = {}
    for alias in module.aliases:
        for index, leaf in result.at(alias.output).leaves():
            parameter = numbers[alias.operand].get(alias.index + index)
            if parameter is not None and parameters[alias.operand].at(alias.index + index).bytes == leaf.bytes:
                takers[firsts[alias.operand] + parameter] = result_numbers[alias.output + index]
    return Convention({taker: parameter for parameter, taker in takers.items()})


class _Scheduler:
    def __init__(self, options: Options) -> None:
        self.options = options
        self.conventions: dict[Computation, Convention] = {}
        self.chains: dict[Computation, Chains] = {}

    def run(self, computation: Computation, convention: Convention) -> Computation:
        def analyse(computation: Computation) -> Dataflow:
            return Dataflow(computation, convention, self.conventions)

        flow = analyse(computation)
        if borrowed := _borrowed_results(flow):
            flow = analyse(with_copied_results(computation, borrowed))
        flow.computation = replace(flow.computation, instructions=order(flow))
        flow.computation = replace(flow.computation, instructions=overlapped(flow, self.options))
        chains = Chains(analyse(self._protect_overwritten(flow)), self.options)
        if len(chains.misplaced) == 1 and (
            stepped := with_counter_delivered(chains.flow, chains.misplaced[0], self.options)
        ):
            chains = Chains(analyse(stepped), self.options)
        # A copy at the end can itself find its destination still to be read, but a second copy cannot.
        while chains.misplaced:
            copied = with_copied_results(chains.flow.computation, chains.misplaced, gather=True)
            chains = Chains(analyse(copied), self.options)
        chains.reuse_dying_operands()
        scheduled = chains.flow.computation
        self.conventions[scheduled], self.chains[scheduled] = convention, chains
        return scheduled

    def _protect_overwritten(self, flow: Dataflow) -> Computation:
        """Copy each operand that is about to be overwritten and must survive, and schedule the callees."""
        last_read = flow.last_reads()
        copied: dict[Instruction, dict[int, set[int]]] = {}
        callees: dict[Instruction, tuple[Computation, ...]] = {}
        for position, node in enumerate(flow.computation.instructions):
            if not flow.overwrites[node] and node.op not in (Op.WHILE, Op.CONDITIONAL):
                continue
            expendable = {
                value for value in flow.reads[node] if flow.is_writable(value) and last_read[value] == position
            }
            uses = Counter(leaf for operand in node.operands for leaf in flow.leaves(operand))
            for write in flow.overwrites[node]:
                if write.old not in expendable or uses[write.old] > 1:
                    copied.setdefault(node, {}).setdefault(write.operand, set()).add(write.leaf)
                    uses[write.old] -= 1
            if node.op in (Op.WHILE, Op.CONDITIONAL):
                is_loop = node.op is Op.WHILE
                conventions = _loop_conventions(node) if is_loop else _branch_conventions(node, flow, expendable)
                callees[node] = tuple(map(self.run, map(cloned, node.calls), conventions))
        return with_changes(flow.computation, copied, callees)


def _borrowed_results(flow: Dataflow) -> list[int]:
    """The results that need a copy in any order: constants, parameters that change places, and repeats."""
    homes = flow.convention.homes
    staying = {result for result, home in homes.items() if flow.results[result] is flow.parameters[home]}
    borrowed, seen = [], set()
    for number, value in enumerate(flow.results if flow.convention.delivers else ()):
        if value and number not in staying and (value in seen or value.node.op in (Op.PARAMETER, Op.CONSTANT)):
            borrowed.append(number)
        seen.add(value)
    return borrowed


def _loop_conventions(loop: Instruction) -> list[Convention]:
    """The condition only reads the state, and the body leaves each part of it where it found it."""
    return [Convention(delivers=False), Convention({leaf: leaf for leaf in leaf_numbers(loop.shape).values()})]


def _branch_conventions(conditional: Instruction, flow: Dataflow, expendable: set[Value]) -> list[Convention]:
    """A result takes the buffer of an operand that some branch hands on or updates, if nothing else needs that."""
    arguments = [flow.leaves(operand) for operand in conditional.operands[1:]]
    repeated = {value for leaves in arguments for value, count in Counter(leaves).items() if count > 1}
    available = expendable - repeated
    taken: dict[int, Value] = {}
    for branch, leaves in zip(conditional.calls, arguments):
        inside = Dataflow(branch, Convention(), {})
        outside = dict(zip(inside.parameters, leaves))
        for result, value in enumerate(inside.results):
            if value and result not in taken and (source := outside.get(inside.origin(value))) and source in available:
                available.remove(source)
                taken[result] = source
    numbers = [{value: number for number, value in enumerate(leaves)} for leaves in arguments]
    return [Convention({result: at[value] for result, value in taken.items() if value in at}) for at in numbers]
