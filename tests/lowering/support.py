"""Lowering on its own: modules that are already in fusions, run on a device that interprets those fusions."""

from contextlib import nullcontext

import numpy as np

from hlocc.codegen.kernels import KernelLaunch
from hlocc.ir import attrs, build
from hlocc.ir.dtypes import DType
from hlocc.ir.graph import Computation, Module
from hlocc.ir.ops import Op
from hlocc.ir.shapes import Shape
from hlocc.ir.verifier import verify
from hlocc.lowering.buffers import assign_buffers
from hlocc.lowering.emit import emit_executable
from hlocc.lowering.launches import kernel_fusions, launching
from hlocc.lowering.schedule import schedule
from hlocc.options import Options
from hlocc.program.file import format_program, parse_program
from hlocc.reference.evaluator import evaluate, evaluate_instruction
from hlocc.runtime.device import Access
from hlocc.runtime.executor import Executor
from hlocc.runtime.host import Host

VECTOR = Shape(DType.S32, (128,))


def fused(body, *operands, aliases=()):
    inside = build.computation("fused", [operand.shape for operand in operands], body)
    return build.fusion(operands, inside, attrs.Fusion("kLoop", aliases))


def _mix(a, b):
    return build.elementwise(Op.ADD, build.elementwise(Op.MULTIPLY, a, build.full(31, a.shape)), b)


def mix(a, b):
    """Elementwise, so it may write over either operand."""
    return fused(_mix, a, b)


def mix_both_ways(a, b):
    return build.elements(fused(lambda a, b: build.tuple_([_mix(a, b), _mix(b, a)]), a, b))


def flip(a):
    """It must not write over its operand."""
    return fused(lambda a: build.reverse(a, [0]), a)


def resize(a, length):
    def body(a):
        total = build.reduce_sum(a, [0])
        return _mix(build.iota(VECTOR.with_dims([length]), 0), build.broadcast(total, [length]))

    return fused(body, a)


def update(target, source, at=3):
    """In place."""

    def body(target, source):
        return build.dynamic_update_slice(target, build.slice_along(source, 0, 1, 5), [build.constant(at, DType.S32)])

    return fused(body, target, source, aliases=(attrs.Alias((), 0),))


def filled(value, shape=VECTOR):
    return fused(lambda: build.full(value, shape))


def loop(trips, state, step, counted=True):
    def unfinished(state):
        return fused(lambda i: build.compare("LT", i, build.constant(trips, DType.S32)), build.element(state, 0))

    def advance(state):
        i, *values = build.elements(state)
        following = fused(lambda i: build.elementwise(Op.ADD, i, build.constant(1, DType.S32)), i)
        return build.tuple_([following, *step(*values)])

    start = build.tuple_([build.constant(0, DType.S32), *state])
    calls = build.computation("condition", [start.shape], unfinished), build.computation("body", [start.shape], advance)
    node = build.while_(start, *calls)
    if counted:
        node = node.with_extra("backend_config", f'{{"known_trip_count":{{"n":"{trips}"}}}}')
    return build.elements(node)[1:]


def choose(selector, *branches):
    """Each branch is its arguments and a function of them. The selector's sum picks one, or is out of range."""

    def index(x):
        total = build.reduce_sum(x, [0])
        if len(branches) == 2:
            return build.compare("LT", total, build.constant(0, DType.S32))
        return build.elementwise(Op.REMAINDER, total, build.constant(len(branches) + 1, DType.S32))

    arguments = [build.tuple_(values) for values, _ in branches]
    calls = [
        build.computation("branch", [argument.shape], lambda x, body=body: build.tuple_(body(*build.elements(x))))
        for argument, (_, body) in zip(arguments, branches)
    ]
    return build.elements(build.conditional(fused(index, selector), arguments, calls))


def module_of(shapes, body, donated=None):
    """`donated` maps a result's position to a parameter's."""
    parameters = [build.parameter(number, shape) for number, shape in enumerate(shapes)]
    entry = Computation.of("main", parameters, build.tuple_(body(*parameters)))
    aliases = tuple(attrs.Alias((result,), number, (), "may-alias") for result, number in (donated or {}).items())
    return Module("test", entry, aliases)


class Lowered:
    def __init__(self, module):
        self.module = module
        self.schedule = schedule(module, Options())
        self.buffers = assign_buffers(self.schedule)
        self.fusions = kernel_fusions(self.schedule)
        launches = {node: KernelLaunch(str(i), (1, 1, 1), (1, 1, 1), 0, ()) for i, node in enumerate(self.fusions)}
        self.executable = emit_executable(module, self.schedule, self.buffers, launches, Options())

    @property
    def copies(self):
        """Of whole vectors, so not of loop counters."""
        launches = [node for node, _ in launching(self.schedule.module.entry)]
        gathered = [inner for node in launches if node.name == "copies" for inner in node.calls[0].instructions]
        return sum(node.op is Op.COPY and node.shape.rank > 0 for node in launches + gathered)

    def check(self, seed=0):
        """The thunks, and the scheduled HLO, give what the module does; and only donated inputs change."""
        rng = np.random.default_rng(seed)
        arrays = [rng.integers(-999, 999, node.shape.dims, np.int32) for node in self.module.entry.parameters]
        expected = evaluate(self.module, arrays)
        verify(self.schedule.module)
        np.testing.assert_equal(evaluate(self.schedule.module, arrays), expected)
        with Executor(parse_program(format_program(self.executable)), Interpreter(self.fusions)) as executor:
            np.testing.assert_equal(executor.run(arrays, Host()), expected)
            donated = {alias.operand for alias in self.module.aliases}
            again = [array if i in donated else None for i, array in enumerate(arrays)]
            np.testing.assert_equal(executor.run(again, Host()), expected)
        return self


class Interpreter:
    """A device whose kernels are fusions. Operands that share memory with a result are read as late as possible."""

    description = "the test device"

    def __init__(self, fusions=(), capacity=2**22):
        self.fusions, self.memory, self.used = fusions, np.full(capacity, 0xA5, np.uint8), 0
        self.calls, self.closed = [], False

    def free_bytes(self):
        return self.memory.size - self.used

    def allocate(self, size):
        address, self.used = self.used, self.used + (size // 256 + 1) * 256
        return address

    def upload(self, address, data):
        self.memory[address : address + data.size] = data

    def download(self, address, size):
        return self.memory[address : address + size].copy()

    def copy(self, destination, source, size):
        assert abs(destination - source) >= size
        self.upload(destination, self.download(source, size))

    def fill(self, address, byte, size):
        self.memory[address : address + size] = byte

    def load(self, ptx):
        return 0

    def launch(self, module, call):
        self.calls.append(call)
        if self.fusions:
            self._interpret(self.fusions[int(call.kernel)], call.arguments)

    def _interpret(self, node, pointers):
        reads, writes = pointers[: len(node.operands)], pointers[len(node.operands) :]
        assert all(pointer.address % 256 == 0 for pointer in pointers)
        for alias in node.attrs.output_to_operand_aliasing:
            assert reads[alias.operand] == writes[0] and reads.count(writes[0]) == 1
        elementwise = not any(part.op in (Op.REVERSE, Op.REDUCE) for part in node.calls[0].instructions)
        for pointer in reads:
            assert pointer.access is Access.READ or (elementwise and pointer in writes)
        operands = [
            self.download(pointer.address, pointer.size).view(operand.shape.dtype.numpy).reshape(operand.shape.dims)
            for pointer, operand in zip(reads, node.operands)
        ]
        value = evaluate_instruction(node, operands)
        for pointer, array in zip(writes, value if node.shape.is_tuple else [value], strict=True):
            self.upload(pointer.address, np.array(array).reshape(-1).view(np.uint8))

    def record(self, work):
        return nullcontext(work)

    def synchronize(self):
        pass

    def close(self):
        self.closed = True
