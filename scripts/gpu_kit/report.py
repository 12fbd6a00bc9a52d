"""report.md, from the journal."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from statistics import geometric_mean

from hlocc.support.frozen import frozen
from scripts.gpu_kit.cases import FAILED, NOT_RUN, PASSED, Step
from scripts.gpu_kit.journal import LOG, RESULTS, Journal, Result

REPORT = "report.md"
PROBLEMS_SHOWN = 8  # For each step.
UNFINISHED = "unfinished"


@frozen
class Standing:
    """How far a step has come, in this run and those before it."""

    step: Step
    results: list[Result]
    left: int

    def count(self, status: str) -> int:
        return sum(result.status == status for result in self.results)

    @property
    def status(self) -> str:
        if self.count(FAILED) > (1 - self.step.need) * (len(self.results) + self.left):
            return FAILED
        if self.left:
            return UNFINISHED
        return PASSED if self.count(PASSED) else NOT_RUN


def standings(steps: Sequence[Step], wanted: Mapping[str, Sequence[str]], journal: Journal) -> list[Standing]:
    """`wanted` has the names of each step's cases."""
    found = []
    for step in steps:
        results = [result for result in journal.results.values() if result.step == step.name]
        left = sum((step.name, case) not in journal.results for case in wanted.get(step.name, ()))
        if results or left:
            found.append(Standing(step, results, left))
    return found


def write_report(standings: Sequence[Standing], journal: Journal) -> str:
    text = _format(standings)
    draft = journal.folder / f"{REPORT}.new"
    draft.write_text(text, encoding="utf-8")
    draft.replace(journal.folder / REPORT)
    return text


def _format(standings: Sequence[Standing]) -> str:
    results = [result for standing in standings for result in standing.results]
    lines = [f"# hlocc on {' and '.join(dict.fromkeys(result.gpu for result in results)) or 'a GPU'}", ""]
    if any(result.rehearsal for result in results):
        lines += ["A rehearsal: the simulator stood in for the GPU and the CPU ran XLA. No time here is a GPU's.", ""]
    rows = [
        (each.step.name, each.status.replace(FAILED, "FAILED"), *map(each.count, (PASSED, FAILED, NOT_RUN)), each.left)
        for each in standings
    ]
    lines += _table(("Step", "Result", "Passed", "Failed", "Not run", "Left"), rows)
    if problems := [line for standing in standings for line in _problems(standing)]:
        lines += ["## Problems", "", *problems, ""]
    for standing in standings:
        lines += _times(standing)
    return "\n".join([*lines, f"{RESULTS} has every case and figure, and {LOG} what the cases printed.", ""])


def _problems(standing: Standing) -> list[str]:
    name = standing.step.name
    lines = [f"- {name}/{each.case} FAILED: {each.message}" for each in standing.results if each.status == FAILED]
    absences = Counter(result.message for result in standing.results if result.status == NOT_RUN)
    lines += [f"- {name}, {count} not run: {message}" for message, count in absences.items()]
    if len(lines) > PROBLEMS_SHOWN:
        lines[PROBLEMS_SHOWN:] = [f"- {name}: {len(lines) - PROBLEMS_SHOWN} more"]
    return lines


def _times(standing: Standing) -> list[str]:
    rows, speedups = [], []
    for result in standing.results:
        figures = result.figures
        if "us" in figures:
            beside = ["", ""]
            if "rival_us" in figures:
                speedup = figures["rival_us"] / figures["us"]
                beside = [f"{figures['rival_us']:,.1f}", f"{speedup:.2f}"]
                speedups += [speedup] if result.status == PASSED else []
            note = "FAILED" if result.status == FAILED else figures.get("note", "")
            rows.append([result.case, f"{figures['us']:,.1f}", figures.get("rival", ""), *beside, note])
    if len(speedups) > 1:
        rows.append(
            [f"Geometric mean of {len(speedups)} that passed", "", "", "", f"{geometric_mean(speedups):.2f}", ""]
        )
    heading = ("Case", "hlocc (us)", "Beside", "Its time (us)", "Speedup", "Note")
    return [f"## Times: {standing.step.name}", "", *_table(heading, rows)] if rows else []


def _table(heading: Sequence[str], rows: Iterable[Sequence[object]]) -> list[str]:
    def line(cells: Sequence[object]) -> str:
        return "| " + " | ".join(str(cell).replace("|", r"\|") for cell in cells) + " |"

    return [*map(line, [heading, ["---"] * len(heading), *rows]), ""]
