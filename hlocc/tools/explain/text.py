"""The report for a terminal. Whatever comes from the module is a `Text`, in which rich sees no markup."""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from itertools import islice
from typing import TextIO, TypeVar

from rich import box
from rich.console import Console, Group, RenderableType
from rich.padding import Padding
from rich.table import Column, Table
from rich.text import Text

from hlocc.hardware.occupancy import Occupancy
from hlocc.tools.explain.explanation import Explanation
from hlocc.tools.explain.launches import Launch
from hlocc.tools.explain.memory import Memory
from hlocc.tools.explain.units import format_bytes, format_flops, format_time
from hlocc.tools.ptxas import Resources

T = TypeVar("T")
Assembled = list[tuple[Resources, Occupancy]]  # For each kernel of a launch. Empty without ptxas.

WIDE = 120  # Columns. In fewer, a launch's figures go two to a cell.
LONGEST_TALLY = 5
FIGURES = ("time", "share", "bound by", "runs", "grid", "regs", "bytes", "flops")
BOUND_COLOURS = {"memory": "blue", "cache": "cyan", "arithmetic": "yellow", "tensor cores": "green", "latency": "red"}


def format_text(explanation: Explanation, limit: int | None, stream: TextIO) -> str:
    """With the width and the colours that suit the stream. Each list has at most `limit` rows."""
    console = Console(file=stream, width=None if stream.isatty() else WIDE, highlight=False)
    report = Group(
        *_summary(explanation),
        *_launches(explanation, limit, console.width),
        *_boundaries(explanation, limit),
        *_memory(explanation.memory, limit),
    )
    with console.capture() as capture:
        console.print(report)
    return "".join(f"{line.rstrip()}\n" for line in capture.get().splitlines())


def _summary(explanation: Explanation) -> Iterator[RenderableType]:
    summary = explanation.summary
    sent = f", {format_bytes(size)} communicated" if (size := summary["communicated_bytes"]) else ""
    yield Text.assemble(
        (f"{summary['module']} for {summary['arch']}: ", "bold"),
        f"{_counted(summary['launches'], 'launch', 'launches')}, {_counted(summary['distinct_kernels'], 'kernel')}, ",
        (format_time(summary["cost_model_us"]), "bold"),
        f", {format_bytes(summary['traffic_bytes'])} moved{sent}, {format_flops(summary['flops'])} flops",
    )
    times: dict[str, float] = {}
    for launch in explanation.launches:
        times[launch.bound] = times.get(launch.bound, 0) + launch.total_us
    if times:
        longest = sorted(times, key=times.__getitem__, reverse=True)
        yield Text("Time is bound by: " + ", ".join(f"{b} {times[b] / sum(times.values()):.0%}" for b in longest))
    overlap = " The total takes no overlap of collectives into account." if sent else ""
    yield Text(f"Times are estimates of the cost model, not measurements.{overlap}", "dim")
    if explanation.hint:
        yield Text(explanation.hint, "dim")


def _launches(explanation: Explanation, limit: int | None, width: int) -> Iterator[RenderableType]:
    alike = _grouped(explanation.launches, _work, lambda launch: launch.total_us)
    if not alike:
        return
    shown, total_us = alike[:limit], sum(launch.total_us for launch in explanation.launches)
    resources = explanation.resources({kernel.name for group in shown for kernel in group[0].kernels})
    depth = 1 if width >= WIDE else 2

    def stacked(cells: Sequence[Text]) -> list[Text]:
        return [Text("\n").join(cells[i : i + depth]) for i in range(0, len(cells), depth)]

    headings = (Column(heading, justify="right", no_wrap=True) for heading in stacked(list(map(Text, FIGURES))))
    table = _table(Column("launch", ratio=1, overflow="fold"), *headings, expand=True)
    for group in shown:
        known = [(kernel, resources[kernel.name]) for kernel in group[0].kernels if kernel.name in resources]
        assembled = [(used, explanation.occupancy(kernel, used)) for kernel, used in known]
        table.add_row(_description(group, assembled), *stacked(_figures(group, total_us, assembled)))
    yield _heading("Launches, longest in total first", "Time, bytes and flops are for one run")
    yield table
    rest = [launch for group in alike[len(shown) :] for launch in group]
    yield from _more(len(rest), f"taking {format_time(sum(launch.total_us for launch in rest))}")


def _work(launch: Launch) -> Hashable:
    """Equal for launches that do the same to other arrays, as those of repeated layers do."""
    return launch.kernels or (launch.kind, launch.operands, launch.results, launch.communicated_bytes)


def _description(group: list[Launch], assembled: Assembled) -> RenderableType:
    launch = group[0]
    name = Text.assemble((launch.name, "bold"), f" +{len(group) - 1} alike" * (len(group) > 1), f"  {launch.source}")
    what = f"{launch.kind}: {_tally(launch.ops)}" if launch.kernels else launch.kind
    if launch.communicated_bytes:
        what += f": {format_bytes(launch.communicated_bytes)} communicated"
    shapes = f"{_tally(Counter(launch.results))} <- {_tally(Counter(launch.operands)) or '()'}"
    notes = [_occupancy(resident) for _, resident in assembled]
    notes += [f"{format_bytes(used.spill_bytes)} spilled" for used, _ in assembled if used.spill_bytes]
    lines = filter(None, (launch.op_name, what, shapes, "; ".join(notes)))
    return Group(name, Padding(Text("\n".join(lines), "dim"), (0, 0, 0, 2)))


def _occupancy(resident: Occupancy) -> str:
    return f"occupancy {resident.share:.0%}" + f", limited by {resident.limit}" * (resident.share < 1)


def _figures(group: list[Launch], total_us: float, assembled: Assembled) -> list[Text]:
    launch = group[0]
    registers = Text(str(max((used.registers for used, _ in assembled), default="-")))
    if any(used.spill_bytes for used, _ in assembled):
        registers.append("+spill", "red")
    return [
        Text(format_time(launch.us), "bold"),
        Text(f"{sum(other.total_us for other in group) / total_us:.0%}"),
        Text(launch.bound, BOUND_COLOURS.get(launch.bound, "magenta")),
        Text(f"{sum(other.runs for other in group):,}"),
        Text("+".join(f"{kernel.blocks}x{kernel.threads}" for kernel in launch.kernels) or "-"),
        registers,
        Text(format_bytes(launch.traffic_bytes)),
        Text(format_flops(launch.flops) if launch.flops else "-"),
    ]


def _boundaries(explanation: Explanation, limit: int | None) -> Iterator[RenderableType]:
    work = {launch.name: _work(launch) for launch in explanation.launches}
    alike = _grouped(
        explanation.boundaries,
        lambda b: (work.get(b.producer, b.producer), work.get(b.consumer, b.consumer), b.bytes, b.cause),
        lambda b: b.gain_us,
    )
    if alike:
        yield _heading("Not fused, most to gain first")
    for group in alike[:limit]:
        first, others, gain_us = group[0], len(group) - 1, sum(boundary.gain_us for boundary in group)
        pair = f"{first.producer} -> {first.consumer}"
        passing = f"  {format_bytes(first.bytes)}  {first.producer_source} -> {first.consumer_source}"
        yield Text.assemble((pair, "bold"), f" +{others} alike" * bool(others), passing)
        share = gain_us / (explanation.summary["cost_model_us"] or math.inf)
        gain = f"At most {format_time(gain_us)} ({share:.1%}) to gain. " if gain_us else ""
        reason = Text.assemble((f"{first.cause}: ", "yellow"), first.reason, "\n", gain, first.advice)
        yield Padding(reason, (0, 2), expand=False)
    yield from _more(sum(map(len, alike[limit:])) if limit else 0)


def _memory(memory: Memory, limit: int | None) -> Iterator[RenderableType]:
    peak, live, lines = max(memory.live_bytes), memory.at_peak, memory.by_source()
    if not peak:
        return
    allocated = ", ".join(f"{role} {format_bytes(size)}" for role, size in memory.allocated_bytes.items() if size)
    yield _heading(f"Peak memory: {format_bytes(peak)} live at {memory.steps[memory.peak_step]}")
    yield Text(f"Allocated: {format_bytes(sum(memory.allocated_bytes.values()))} ({allocated})")
    sizes = ("size", "share")
    buffers = _table(*_right(sizes), *(Column(name, overflow="fold") for name in ("buffer", "role", "source", "until")))
    for buffer in live[:limit]:
        until = (
            "the end"
            if buffer.role != "temporary" and buffer.last == len(memory.steps) - 1
            else memory.steps[buffer.last]
        )
        what = Text.assemble((buffer.name, "bold"), f" {buffer.shape}")
        buffers.add_row(
            format_bytes(buffer.bytes),
            f"{buffer.bytes / peak:.0%}",
            what,
            buffer.role,
            Text(buffer.source),
            Text(until),
        )
    yield buffers
    yield from _more(
        len(live) - buffers.row_count, f"holding {format_bytes(sum(b.bytes for b in live[buffers.row_count :]))}"
    )

    sources = _table(*_right((*sizes, "buffers")), Column("source", overflow="fold"))
    for source, size, count in islice(lines, limit):
        sources.add_row(format_bytes(size), f"{size / peak:.0%}", f"{count:,}", Text(source))
    yield _heading("Peak memory by source line")
    yield sources
    yield from _more(len(lines) - sources.row_count)


def _grouped(items: Iterable[T], key: Callable[[T], Hashable], weight: Callable[[T], float]) -> list[list[T]]:
    """The heaviest group first."""
    groups: dict[Hashable, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return sorted(groups.values(), key=lambda group: -sum(map(weight, group)))


def _table(*columns: Column, expand: bool = False) -> Table:
    return Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True, expand=expand)


def _right(headings: Iterable[str]) -> list[Column]:
    return [Column(heading, justify="right", no_wrap=True) for heading in headings]


def _heading(title: str, note: str = "") -> Text:
    return Text.assemble("\n", (title, "bold underline"), (f". {note}." if note else "", "dim"))


def _more(count: int, detail: str = "") -> Iterator[Text]:
    if count:
        yield Text(f"... and {count:,} more{f', {detail}' if detail else ''} (--limit 0 lists all)", "dim")


def _tally(counts: dict[str, int]) -> str:
    items = [f"{name} x{count}" if count > 1 else name for name, count in counts.items()]
    return ", ".join(items[:LONGEST_TALLY] + ["..."] * (len(items) > LONGEST_TALLY))


def _counted(count: int, one: str, many: str = "") -> str:
    return f"{count:,} {one if count == 1 else many or f'{one}s'}"
