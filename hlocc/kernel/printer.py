"""Steps as text, one to a line."""

from collections.abc import Iterable, Iterator

from hlocc.index.expr import Expr, Within
from hlocc.index.moves import Access
from hlocc.kernel import steps as s
from hlocc.kernel.allocate import SharedMemory
from hlocc.kernel.storage import Accumulator, Buffer, Fragments, SharedTile, Total

INDENT = "  "
DEEPEST_SHOWN = 9  # The text of an index can double with each level.


def format_memory(memory: SharedMemory) -> Iterator[str]:
    for ring, size in memory.stage_bytes.items():
        mbarriers = f", mbarriers at {memory.mbarriers[ring]}" if ring.has_mbarriers else ""
        yield f"ring {ring.name}: {ring.stages} x {size} bytes{mbarriers}"
    for buffer, address in memory.addresses.items():
        owner = f" in ring {buffer.ring.name}" if buffer.ring else ""
        yield f"buffer {buffer.name}: {buffer.dtype}[{buffer.size}] at {address}{owner}"


def format_steps(steps: Iterable[s.Step]) -> Iterator[str]:
    for step in steps:
        yield f"sync {_sync(step)}" if isinstance(step, s.Sync) else _heading(step)
        if isinstance(step, s.While):
            yield from (
                INDENT + line for line in (*format_steps(step.test), f"leave unless {step.condition.node.name}")
            )
        inner = step.steps if isinstance(step, s.When | s.If | s.While) else step.inner
        yield from (INDENT + line for line in format_steps(inner))
        if isinstance(step, s.When | s.If) and step.otherwise:
            yield "else:"
            yield from (INDENT + line for line in format_steps(step.otherwise))


def _heading(step: s.Step) -> str:
    match step:
        case s.Loop(digit):
            return f"for {digit} in {_index(step.first)}..{_index(step.stop)}:"
        case s.Persist(grid):
            return f"persist over {grid} blocks:"
        case s.Let(digit, pick, values):
            return f"let {digit} = {pick}({', '.join(map(_index, values))})"
        case s.When(margins, results=results):
            condition = " and ".join(f"{_index(margin)} >= 0" for margin in margins) or "true"
            return f"when {condition}{' giving ' * bool(results)}{', '.join(x.node.name for x in results)}:"
        case s.While():
            return "repeat:"
        case s.If(condition):
            return f"if {condition.node.name}:"
        case s.Keep(node, storage):
            return f"keep {node.name} in {'buffer' if isinstance(storage, Buffer) else 'registers'} {storage.name}"
        case s.Assign(value, local):
            return f"assign {local.name} = {_element(value)}"
        case s.Role(name, threads, _, registers, elects):
            share = f", {registers} registers" if registers else ""
            return f"role {name}, {'one of ' * elects}{threads} threads{share}:"
        case s.Compute(values):
            return f"compute {', '.join(dict.fromkeys(value.node.name for value in values))}"
        case s.Assume(guards, outcomes):
            known = [f"{'' if outcome else 'not '}{comparison.node.name}" for comparison, outcome in outcomes]
            return f"assume {', '.join([*map(_guard, guards), *known])}"
        case s.WriteBoxes(output, buffer=buffer, box=box):
            return f"write output{output}[{', '.join(map(_index, reversed(box.corner)))}] = {buffer.name} by tma"
        case s.Write(output, value, offset):
            return f"write output{output}[{_index(offset)}] = {_element(value)}"
        case s.Stage(value, buffer):
            how = f"{step.copy.name}{', to tf32' * step.rounds}"
            return f"stage {_buffer(buffer, step.lag)} = {_element(value)} by {how}"
        case s.Round(stage):
            return f"round {stage.buffer.name} to tf32"
        case s.Fetch(value, buffer):
            return f"fetch {_element(value)} = {buffer.name}"
        case s.PingPong():
            return "ping-pong"
        case s.Advance(ring):
            return f"advance {ring.name}"
        case s.Clear(registers):
            return f"clear {_name(registers)}"
        case s.Pack(value, fragments):
            return f"pack {fragments.name} = {'the rest of ' * step.piece}{_element(value)}"
        case s.Mma(accumulator, left, right, depth, adds):
            shape = f"{accumulator.layout.rows}x{accumulator.layout.columns}x{depth}"
            product = f"{_operand(left)} @ {_operand(right)}"
            return f"mma {accumulator.name} {'+=' if adds else '='} {product}, {shape} by {accumulator.atom.name}"
        case s.Accumulate(total, axis):
            return f"accumulate {_name(total)} along {_index(axis.position)}"
        case s.Share(total, buffers):
            return f"share {_name(total)} in {', '.join(buffer.name for buffer in buffers)}"
        case s.Reduce(total, digit, buffers):
            return f"reduce {_name(total)} over {digit}, {'across' if buffers else 'within'} warps"
        case s.Take(_, value):
            return f"take {_element(value)}"
        case s.PeekMaximum(maximum, scores, scale, _, flag):
            return f"peek {_name(maximum)} from {scale:g} * {scores.node.name}, setting {flag}"
        case s.Renew(maximum, _, exp):
            return f"renew {_name(maximum)}{f' from the peek, giving {exp.node.name}' if exp else ''}"
        case s.Rescale(registers, maximum):
            return f"rescale {_name(registers)} by {_name(maximum)}"
        case s.Custom():
            return f"custom {step.title}{':' * bool(step.inner)}"
    raise AssertionError(f"no text for {type(step).__name__}")


def _sync(step: s.Sync) -> str:
    match step:
        case s.Barrier(threads):
            return f"barrier of {threads} threads"
        case s.CommitCopies():
            return "commit copies"
        case s.WaitCopies(pending):
            return f"wait for copies, leaving {pending}"
        case s.WaitMma(pending):
            return f"wait for mma, leaving {pending}"
        case s.WaitWrites(pending):
            return f"wait for writes, leaving {pending}"
        case s.TakeTurn(ring):
            return f"take {ring.name}"
        case s.PassTurn(ring):
            return f"pass {ring.name}"
        case s.ProxyFence():
            return "proxy fence"
        case s.InitRing(ring, full, empty):
            return f"init {ring.name}, full after {full} and empty after {empty}"
        case s.Wait(ring, state):
            return f"wait until {ring.name} is {state}"
        case s.Signal(ring, state, _, size, lag, guards):
            extras = [f"after {size} bytes"] * bool(size) + [f"if {_guard(guard)}" for guard in guards]
            return " ".join([f"signal {ring.name}{'[-1]' * lag} {state}", *extras])
    raise AssertionError(f"no text for {type(step).__name__}")


def _index(value: Expr) -> str:
    return str(value) if value.depth <= DEEPEST_SHOWN else f"f({', '.join(sorted(map(str, value.digits)))})"


def _guard(guard: Within) -> str:
    return f"0 <= {_index(guard.value)} < {guard.size}"


def _element(access: Access) -> str:
    return f"{access.node.name}[{', '.join(map(_index, access.at))}]"


def _buffer(buffer: Buffer, lag: int) -> str:
    return f"{buffer.name}{'[-1]' * lag}"


def _operand(operand: SharedTile | Fragments) -> str:
    return operand.name if isinstance(operand, Fragments) else _buffer(operand.buffer, operand.lag)


def _name(registers: Accumulator | Total) -> str:
    return registers.name if isinstance(registers, Accumulator) else registers.fold.node.name
