"""Which cases a run is about."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from functools import partial

import click

from scripts.gpu_kit.cases import Case, NotRun, Setting, Step

WHOLE_STEP = "(all)"  # The one case of a step that cannot even list its cases.


def select(
    steps: Sequence[Step], setting: Setting, patterns: Sequence[str], sample: int | None
) -> list[tuple[Step, Case]]:
    """A pattern is a glob for a step, a case or `step/case`. `sample` bounds the cases of each step."""
    chosen: list[tuple[Step, Case]] = []
    unused = set(patterns)
    for step in steps:
        cases = []
        for case in _cases_of(step, setting):
            names = step.name, case.name, f"{step.name}/{case.name}"
            matching = {pattern for pattern in patterns if any(fnmatchcase(name, pattern) for name in names)}
            unused -= matching
            if matching or not patterns:
                cases.append((step, case))
        chosen += cases[: sample or (step.rehearsed if setting.rehearsal else None)]
    if unused:
        known = ", ".join(step.name for step in steps)
        raise click.UsageError(f"no step or case is named {', '.join(sorted(unused))} (steps: {known})")
    return chosen


def _cases_of(step: Step, setting: Setting) -> list[Case]:
    try:
        return step.cases(setting)
    except NotRun as absence:
        return [Case(WHOLE_STEP, partial(_refuse, absence))]


def _refuse(absence: NotRun) -> None:
    raise absence
