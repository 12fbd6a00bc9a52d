"""The text of `--emit thunks`."""

from collections.abc import Iterable, Iterator
from typing import assert_never

from hlocc.ir.text.groups import write_groups
from hlocc.program import thunks
from hlocc.program.executable import Executable
from hlocc.program.thunks import BufferSlice, DeviceArray, Thunk


def format_slice(part: BufferSlice) -> str:
    """The allocation's number, and the range of bytes."""
    return f"@{part.allocation}[{part.offset}:{part.offset + part.size}]"


def format_thunks(executable: Executable) -> str:
    lines = [f"parameter {array.spec.name}: {_list([array])}" for array in executable.parameters]
    lines += _lines(executable.thunks, "")
    lines += [f"{array.spec.name}: {_list([array])}" for array in executable.results]
    return "\n".join(lines) + "\n"


def _list(places: Iterable[BufferSlice | DeviceArray]) -> str:
    return ", ".join(
        f"{place.spec} {format_slice(place.buffer)}" if isinstance(place, DeviceArray) else format_slice(place)
        for place in places
    )


def _lines(block: Iterable[Thunk], indent: str) -> Iterator[str]:
    for thunk in block:
        yield f"{indent}{thunk.label}: {_summary(thunk)}"
        if isinstance(thunk, thunks.Repeat):
            yield from _lines(thunk.body, indent + "  ")
            continue
        for i, inner in enumerate(thunks.blocks(thunk)):
            heading = ("condition", "body")[i] if isinstance(thunk, thunks.While) else f"branch {i}"
            yield f"{indent}  {heading}"
            yield from _lines(inner, indent + "    ")


def _summary(thunk: Thunk) -> str:
    match thunk:
        case thunks.Launch():
            grid, block = ("x".join(map(str, sizes)) for sizes in (thunk.grid, thunk.block))
            shared = f" shared {thunk.shared_bytes}" if thunk.shared_bytes else ""
            buffers = f"({_list(thunk.reads)}) -> {_list(thunk.writes)}"
            return f"launch {thunk.kernel} grid {grid} block {block}{shared} {buffers}"
        case thunks.Copy():
            return f"copy {format_slice(thunk.source)} -> {format_slice(thunk.destination)}"
        case thunks.Upload():
            return f"upload -> {format_slice(thunk.destination)}"
        case thunks.Memset():
            return f"memset {thunk.byte:#04x} -> {format_slice(thunk.destination)}"
        case thunks.While():
            return f"while {format_slice(thunk.flag)}"
        case thunks.Repeat():
            return f"repeat {thunk.trips} times"
        case thunks.Conditional():
            return f"conditional on {format_slice(thunk.selector)}"
        case thunks.Infeed():
            return f"infeed -> {_list(thunk.results)}"
        case thunks.Outfeed():
            return f"outfeed ({_list(thunk.operands)})"
        case thunks.RngState():
            return f"rng state, advanced by {thunk.delta} -> {format_slice(thunk.destination)}"
        case thunks.Fft():
            return f"cufft {thunk.kind} of rank {thunk.rank} ({_list([thunk.operand])}) -> {_list([thunk.result])}"
        case thunks.Gemm():
            (m, k), (_, n) = thunk.a_layout.taken, thunk.b_layout.taken
            operations = "".join("NT"[layout.transposed] for layout in (thunk.a_layout, thunk.b_layout))
            how = f"{operations} batch {thunk.batch} m {m} n {n} k {k} alpha {thunk.alpha}{' tf32' * thunk.tf32}"
            return f"cublaslt {how} ({_list([thunk.a, thunk.b])}) -> {_list([thunk.result])}"
        case thunks.LibraryCall():
            return f"{thunk.library} {thunk.routine} ({_list(thunk.operands)}) -> {_list(thunk.results)}"
        case thunks.HostCall():
            return f"custom call {thunk.target!r} ({_list(thunk.operands)}) -> {_list(thunk.results)}"
        case thunks.Collective():
            what = " ".join(filter(None, ["start" * thunk.overlapped, thunk.opcode, thunk.reducer]))
            return f"{what} {write_groups(thunk.groups)} ({_list(thunk.operands)}) -> {_list(thunk.results)}"
        case thunks.Wait():
            return f"wait for {thunk.collective}"
        case thunks.Transfer():
            ends = "host" if thunk.pairs is None else write_groups(thunk.pairs)
            return f"{thunk.end} on channel {thunk.channel} {ends} ({_list(thunk.arrays)})"
        case thunks.RankId():
            return f"{thunk.axis} id -> {format_slice(thunk.destination)}"
        case _:
            assert_never(thunk)
