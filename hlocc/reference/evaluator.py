"""Evaluates a module as written, an array at a time. It is the oracle for everything that the compiler does."""

import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import field, replace
from functools import partial
from typing import Any

import numpy as np

from hlocc.diagnostics import CompileError, InputError
from hlocc.ir.attrs import Array, CustomCall, Literal, RngState
from hlocc.ir.graph import Computation, Instruction, Module
from hlocc.ir.ops import Kind, Op
from hlocc.ir.ranks import with_rank_counts
from hlocc.reference import library, random
from hlocc.reference.collectives import Endpoint
from hlocc.reference.functions import Function
from hlocc.reference.network import Network, Waiting
from hlocc.reference.rules import ARRAY_RULES, STRUCTURE_RULES, apply_rule, as_result
from hlocc.reference.values import Value, accepted, flatten, handed_out, unflatten, zeros
from hlocc.support.frozen import frozen

Handler = Callable[..., Any]  # Gives an array, a sequence of them, or None for none.
Observer = Callable[[Instruction, Sequence[Value], Value, tuple[int, ...]], None]
Amender = Callable[[Instruction, Sequence[Value], Value], Value]

MAX_ELEMENTS = 2**30  # Of one array. Every intermediate result is held whole, often in 64 bits.


def evaluate(
    module: Module,
    arrays: Sequence[Array],
    *,
    infeed: Iterable[Array] = (),
    outfeed: Callable[[list[Array]], None] | None = None,
    seed: int = 0,
    custom_calls: Mapping[str, Handler] | None = None,
    observe: Observer | None = None,
    amend: Amender | None = None,
) -> list[Array]:
    """Run a module for one device. Arguments and results are flat: tuples depth first, tokens left out.

    `observe(node, operands, value, iterations)` is called after each instruction outside reducers, with the iteration
    numbers of the loops around it, outermost first. Before that, `amend(node, operands, value)` gives the value to go
    on with.
    """
    (results,) = evaluate_ranks(
        module,
        [arrays],
        infeed=[infeed],
        outfeed=outfeed and (lambda _, fed: outfeed(fed)),
        seed=seed,
        custom_calls=custom_calls,
        observe=observe and (lambda _, *seen: observe(*seen)),
        amend=amend,
    )
    return results


def evaluate_ranks(
    module: Module,
    arrays_per_rank: Sequence[Sequence[Array]],
    *,
    infeed: Sequence[Iterable[Array]] = (),
    outfeed: Callable[[int, list[Array]], None] | None = None,
    seed: int = 0,
    custom_calls: Mapping[str, Handler] | None = None,
    observe: Callable[..., None] | None = None,
    amend: Amender | None = None,
) -> list[list[Array]]:
    """Run all of a module's devices. Rank `replica * num_partitions + partition` has its own arrays and infeed.

    `outfeed` and `observe` are those of `evaluate`, with the rank as a first argument.
    """
    network = _network(module, len(arrays_per_rank))
    handlers = custom_calls or {}
    for computation in module.computations:
        for node in computation.instructions:
            _require_runnable(node, handlers)
    signature = [shape for parameter in module.entry.parameters for shape in parameter.shape.arrays()]
    ranks = []
    for rank, arrays in enumerate(arrays_per_rank):
        leaves = iter(accepted(signature, arrays, "input"))
        host = _Host(
            infeed=iter(infeed[rank] if infeed else ()),
            outfeed=outfeed and partial(outfeed, rank),
            custom_calls=handlers,
            random_state=random.State(seed),
        )
        evaluator = _Evaluator(Endpoint(network, rank), host, observe and partial(observe, rank), amend)
        ranks.append(evaluator.run(module.entry, [unflatten(p.shape, leaves) for p in module.entry.parameters]))
    with np.errstate(all="ignore"):
        return [handed_out([module.entry.root.shape], result) for result in network.run(ranks)]


def evaluate_instruction(node: Instruction, operands: Sequence[Value]) -> Value:
    """The value of one instruction that has no effect. Its arrays may be views, and must not be written to."""
    _require_runnable(node, {})
    endpoint = Endpoint(Network(), 0)
    with np.errstate(all="ignore"):
        (value,) = endpoint.network.run([_Evaluator(endpoint, _Host()).step(node, operands)])
    return value


def _network(module: Module, ranks: int) -> Network:
    module = with_rank_counts(module, ranks)
    network = Network(module.replica_count, module.num_partitions)
    if network.size == 1:
        return Network(ranks, 1)
    if ranks != network.size:
        raise InputError(
            f"the module needs {network.size} devices (replica_count={network.replicas}, "
            f"num_partitions={network.partitions}), but has arrays for {ranks}"
        )
    return network


def _require_runnable(node: Instruction, handlers: Mapping[str, Handler]) -> None:
    match node.attrs:
        case Literal(None):
            raise CompileError(
                node.span,
                f"'{node.name}' is an elided constant: the text has {{...}} for its values; print the module with "
                'as_text(dialect="hlo"), or dump it with --xla_dump_large_constants',
            )
        case CustomCall(target) if target not in handlers and target not in library.CALLS:
            raise CompileError(
                node.span,
                f"custom-call '{target}' needs code that is not in the module; register a handler for it "
                "(custom_calls= in the Python API), or export the program without it",
            )
    if node.op is not Op.PARAMETER and node.shape.size > MAX_ELEMENTS:
        raise CompileError(
            node.span,
            f"'{node.name}' has {node.shape.size:,} elements, and the reference evaluator, which holds every array "
            f"whole, stops at {MAX_ELEMENTS:,}; run the module compiled",
        )


@frozen(slots=False)
class _Host:
    """What one rank's effects reach."""

    infeed: Iterator[Array] = field(default_factory=lambda: iter(()))
    outfeed: Callable[[list[Array]], None] | None = None
    custom_calls: Mapping[str, Handler] = field(default_factory=dict)
    random_state: random.State = field(default_factory=random.State)


@frozen(slots=False)
class _Evaluator:
    endpoint: Endpoint
    host: _Host
    observe: Observer | None = None
    amend: Amender | None = None
    iterations: tuple[int, ...] = ()

    def run(self, computation: Computation, arguments: Sequence[Value]) -> Waiting[Value]:
        values = dict(zip(computation.parameters, arguments))
        for node in computation.instructions:
            operands = [values[operand] for operand in node.operands]
            if node.op is not Op.PARAMETER:
                try:
                    values[node] = yield from self.step(node, operands)
                except MemoryError:
                    raise CompileError(node.span, f"there is not enough memory to evaluate '{node.name}'") from None
            if self.amend:
                values[node] = self.amend(node, operands, values[node])
            if self.observe:
                self.observe(node, operands, values[node], self.iterations)
            for used in (*node.operands, node):
                if used is not computation.root and computation.users[used][-1:] in ([], [node]):
                    values.pop(used, None)
        return values[computation.root]

    def step(self, node: Instruction, operands: Sequence[Value]) -> Waiting[Value]:
        if node.op in ARRAY_RULES or node.op in STRUCTURE_RULES:
            return apply_rule(node, operands, self._apply)
        if node.op.kind is Kind.COLLECTIVE or node.op in (Op.SEND, Op.SEND_DONE, Op.RECV, Op.RECV_DONE):
            reducers = [Function(callee, self._apply) for callee in node.calls]
            return (yield from self.endpoint.evaluate(node, operands, reducers))
        match node.op, operands:
            case ((Op.CALL | Op.FUSION), _):
                return (yield from self.run(node.calls[0], operands))
            case Op.WHILE, [state]:
                return (yield from self._loop(node, state))
            case Op.CONDITIONAL, [np.ndarray() as selector, *arguments]:
                branch = int(not selector) if selector.dtype == np.bool_ else int(selector)
                branch = branch if 0 <= branch < len(arguments) else len(arguments) - 1
                return (yield from self.run(node.calls[branch], [arguments[branch]]))
            case Op.ASYNC_START, _:
                result = yield from self.run(node.calls[0], operands)
                return tuple(operands), result, *map(zeros, node.shape.elements[2:])
            case Op.ASYNC_UPDATE, [started, *_]:
                return started
            case Op.ASYNC_DONE, [tuple(started)]:
                return started[1]
        return self._effect(node, tuple(operands))

    def _apply(self, computation: Computation, arguments: Sequence[Value]) -> Value:
        """Run a reducer or the like, which is not observed and waits for nobody."""
        (value,) = Network().run([replace(self, observe=None, amend=None).run(computation, arguments)])
        return value

    def _loop(self, node: Instruction, state: Value) -> Waiting[Value]:
        condition, body = node.calls
        is_closed = not node.has_effect and self.endpoint.network.size == 1
        for iteration in itertools.count():
            inner = replace(self, iterations=(*self.iterations, iteration))
            if not (yield from inner.run(condition, [state])):
                break
            before, state = state, (yield from inner.run(body, [state]))
            if is_closed and all(map(operator.is_, flatten(before), flatten(state))):
                break  # It would pass the same arrays round for ever. XLA drops such a loop.
        return state

    def _effect(self, node: Instruction, operands: tuple[Value, ...]) -> Value:
        host, shapes = self.host, node.shape.arrays()
        arrays = handed_out((operand.shape for operand in node.operands), operands)
        match node.op:
            case Op.INFEED:
                fed = list(itertools.islice(host.infeed, len(shapes)))
                if len(fed) < len(shapes):
                    raise CompileError(node.span, f"infeed '{node.name}' has run out of data; give it with --infeed")
                return as_result(node, accepted(shapes, fed, "infeed"))
            case Op.OUTFEED:
                if host.outfeed:
                    host.outfeed(arrays)
                return zeros(node.shape)
            case Op.RNG_GET_AND_UPDATE_STATE:
                return host.random_state.advance(node.attrs_as(RngState).delta)
            case Op.RNG:
                return as_result(node, random.rng(node, host.random_state, *arrays))
        assert node.op is Op.CUSTOM_CALL, node
        target = node.attrs_as(CustomCall).custom_call_target
        if target not in host.custom_calls:
            return as_result(node, library.call(node, flatten(operands)))
        results = host.custom_calls[target](*arrays)
        results = [] if results is None else results if isinstance(results, list | tuple) else [results]
        return as_result(node, accepted(shapes, results, f"'{target}' result"))
