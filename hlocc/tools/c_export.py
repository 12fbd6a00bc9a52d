"""`--emit c`: an executable's tables and schedule, set into the runtime in `c_export.c`."""

import re
from collections.abc import Iterable, Iterator, Sequence
from importlib.resources import files

from hlocc.diagnostics import InputError
from hlocc.program import thunks
from hlocc.program.executable import Executable
from hlocc.program.obstacles import elided_constant
from hlocc.program.thunks import BufferSlice, DeviceArray, Launch, TensorView, Thunk

BYTES_PER_LINE = 32

# All but plain text becomes an octal escape: a question mark too, since it could start a trigraph.
_ESCAPES = [chr(n) if 32 <= n < 127 and chr(n) not in '"\\?' else f"\\{n:03o}" for n in range(256)]
_ESCAPES[ord("\n")], _ESCAPES[ord("\t")] = "\\n", "\\t"


def format_c(executable: Executable) -> str:
    if (ranks := executable.replica_count * executable.num_partitions) > 1:
        raise InputError(
            f"the module is for {ranks} devices, and a C program runs on one; export it for a single device"
        )
    if executable.elided:
        raise InputError(elided_constant(executable.elided[0]))
    launches = [thunk for thunk in thunks.walk(executable.thunks) if isinstance(thunk, Launch)]
    schedule = _indented(_statements(executable.thunks, iter(range(len(launches)))))
    parts = {"TABLES": "\n".join(_tables(executable, launches)), "SCHEDULE": "\n".join(schedule)}
    runtime = files("hlocc.tools").joinpath("c_export.c").read_text(encoding="ascii")
    return re.sub(r"/\* (TABLES|SCHEDULE) \*/", lambda marker: parts[marker[1]], runtime)


def _tables(executable: Executable, launches: Sequence[Launch]) -> Iterator[str]:
    yield f"#define HL_ARCH {_string(executable.arch)}"
    yield f"#define HL_DEPENDENT_LAUNCH {int(executable.dependent_launch)}\n"
    for role, arrays in (("parameter", executable.parameters), ("result", executable.results)):
        yield f"const int HLOCC({role}_count) = {len(arrays)};"
        yield _table(f"const hlocc_array HLOCC({role}s)", map(_array, arrays))

    shared_bytes: dict[str, int] = {}
    for launch in launches:
        shared_bytes[launch.kernel] = max(shared_bytes.get(launch.kernel, 0), launch.shared_bytes)
    kernel_numbers = {name: number for number, name in enumerate(shared_bytes)}
    rows: list[str] = []
    arguments: list[str] = []
    views: list[str] = []
    for launch in launches:
        shape = _row(*launch.grid), _row(*launch.block), launch.shared_bytes
        rows.append(_row(_string(launch.label), kernel_numbers[launch.kernel], *shape, len(arguments)))
        arguments += [_row(part.allocation, part.offset, -1) for part in launch.reads + launch.writes]
        for view in launch.views:
            part = (launch.reads + launch.writes)[view.read]
            arguments.append(_row(part.allocation, part.offset + view.start * view.element_bytes, len(views)))
            views.append(_view(view))

    counted = {
        "allocation": [_row(each.size, _data(each.data) if each.data else "NULL") for each in executable.allocations],
        "kernel": [_row(_string(name), most) for name, most in shared_bytes.items()],
        "view": views,
        "argument": arguments,
    }
    for kind, entries in counted.items():
        yield f"enum {{ HL_{kind.upper()}S = {len(entries)} }};"
        yield _table(f"static const hl_{kind} hl_{kind}s", entries)
    yield _table("static const hl_launch hl_launches", rows)
    yield "static const char hl_ptx[] ="
    yield "\n".join(f"  {_string(line)}" for line in executable.ptx.splitlines(keepends=True)) + ";"


def _statements(block: Iterable[Thunk], launches: Iterator[int]) -> Iterator[str]:
    """`launches` numbers them in the order of `thunks.walk`."""

    def inner(steps: Iterable[Thunk]) -> Iterator[str]:
        return _indented(_statements(steps, launches))

    for thunk in block:
        label = _string(thunk.label)
        match thunk:
            case Launch():
                yield f"HL_LAUNCH({next(launches)});"
            case thunks.Copy(_, to, _) | thunks.Upload(_, to, _) | thunks.Memset(_, to, _) if not to.size:
                pass
            case thunks.Copy(_, to, source):
                yield f"HL_MOVE({label}, cuMemcpyDtoDAsync({_at(to)}, {_at(source)}, {source.size}, NULL));"
            case thunks.Upload(_, to, data):
                yield f"HL_MOVE({label}, cuMemcpyHtoD({_at(to)}, {_data(data)}, {len(data)}));"
            case thunks.Memset(_, to, byte):
                yield f"HL_MOVE({label}, cuMemsetD8Async({_at(to)}, {byte}, {to.size}, NULL));"
            case thunks.RngState(_, to, delta):
                yield f"HL_MOVE({label}, cuMemcpyHtoD({_at(to)}, p->random_state, sizeof p->random_state));"
                yield f"p->random_state[0] += UINT64_C({delta});"
            case thunks.Repeat(_, trips, body):
                yield from [f"for (uint64_t left = UINT64_C({trips}); left; left--) {{", *inner(body), "}"]
            case thunks.While(_, condition, flag, body):
                test = [f"HL_READ({label}, {_at(flag)}, {flag.size});", "if (!value) break;"]
                yield from ["for (;;) {", *inner(condition), *_indented(test), *inner(body), "}"]
            case thunks.Conditional(_, selector, branches):
                yield f"HL_READ({label}, {_at(selector)}, {selector.size});"
                yield f"switch ({'value ? 0 : 1' if selector.size == 1 else 'value'}) {{"
                for number, branch in enumerate(branches):
                    yield f"case {number}:" if number < len(branches) - 1 else "default:"
                    yield from [*inner(branch), "  break;"]
                yield "}"
            case _:
                raise InputError(f"'{thunk.label}' cannot be exported to C: {_obstacle(thunk)}")


def _obstacle(thunk: Thunk) -> str:
    match thunk:
        case thunks.HostCall(target=target):
            return f"the custom call '{target}' needs a handler in Python; export the module without that call"
        case thunks.Infeed() | thunks.Outfeed():
            return "feeds need Python; pass those arrays as parameters and results"
        case thunks.Fft() | thunks.Gemm() | thunks.LibraryCall():
            return "it calls a vendor library; compile with --no-libraries"
    return "it exchanges data with another device or a host program; export the module for a single device"


def _array(array: DeviceArray) -> str:
    part = array.buffer
    return _row(_string(array.spec.name), _string(str(array.spec)), part.size, part.allocation, part.offset)


def _view(view: TensorView) -> str:
    width = view.element_bytes
    kinds = f"CU_TENSOR_MAP_DATA_TYPE_{view.data_type}", f"CU_TENSOR_MAP_SWIZZLE_{view.box[0] * width}B"
    byte_strides = [stride * width for stride in view.strides[1:]] or [0]
    return _row(*kinds, len(view.dims), _row(*view.dims), _row(*byte_strides), _row(*view.box))


def _at(part: BufferSlice) -> str:
    return f"HL_AT({part.allocation}, {part.offset})"


def _table(declaration: str, rows: Iterable[str]) -> str:
    return "\n".join([f"{declaration}[] = {{", *(f"  {row}," for row in rows), "  {0}};\n"])


def _row(*cells: object) -> str:
    return "{" + ", ".join(map(str, cells)) + "}"


def _string(text: str) -> str:
    return _literal(text.encode(errors="replace"))


def _data(data: bytes) -> str:
    """A C compiler reads strings many times as fast as lists of numbers."""
    return "\n    ".join(_literal(data[at : at + BYTES_PER_LINE]) for at in range(0, len(data), BYTES_PER_LINE))


def _literal(data: bytes) -> str:
    return '"' + data.decode("latin-1").translate(_ESCAPES) + '"'


def _indented(lines: Iterable[str]) -> Iterator[str]:
    return (f"  {line}" for line in lines)
