import time

from scripts.gpu_kit.cases import FAILED, NOT_RUN, PASSED, Case, Step, Task
from scripts.gpu_kit.schedule import run_tasks, tasks_for
from tests.kit import toys

NEVER = float("inf")


def test_what_goes_wrong_costs_one_case(tmp_path):
    works = [toys.note_process, toys.lack_a_library, toys.note_process, toys.lack_a_module, toys.note_process]
    works += [toys.die_half_way, toys.hang, toys.note_process]
    tasks = [Task("step", work.__name__, work, seconds=0.2 if work is toys.hang else 60) for work in works]
    outcomes = [outcome for _, outcome in run_tasks(tasks, 1, NEVER, tmp_path)]
    first, no_library, second, no_module, third, died, hung, last = outcomes

    assert [each.status for each in (first, second, third, last)] == [PASSED] * 4
    assert first.figures["pid"] == second.figures["pid"] != third.figures["pid"]
    assert (no_library.status, no_library.message) == (NOT_RUN, "no libcufft")
    assert no_module.status == FAILED and "Traceback" in no_module.output
    assert (died.status, died.figures, died.output) == (FAILED, {"us": 7}, "last words\n")
    assert (hung.status, hung.message) == (FAILED, "no answer in 0.2 s")


def test_the_deadline_drops_what_is_running_and_what_waits(tmp_path):
    tasks = [Task("step", "hang", toys.hang, 600), Task("step", "later", toys.note_process, 600, timed=True)]
    assert list(run_tasks(tasks, 2, time.monotonic() + 0.1, tmp_path)) == []


def test_compilations_run_among_the_first_checks_and_a_timed_case_runs_alone(tmp_path):
    check, timed = Step("check", list), Step("timed", list, timed=True)
    work = toys.note_process
    cases = [(check, Case("a", work)), (check, Case("b", work))]
    cases += [(timed, Case("c", work, (work, work))), (timed, Case("d", work, (work,))), (check, Case("e", work))]
    tasks = tasks_for(cases)
    assert [task.case + "'" * task.is_ahead for task in tasks] == ["a", "c'", "b", "c'", "d'", "c", "d", "e"]

    spans = {task: outcome.figures for task, outcome in run_tasks(tasks, 2, NEVER, tmp_path)}
    assert len({spans[task]["pid"] for task in tasks[:5]}) == 2
    for alone in (spans[task] for task in tasks if task.timed):
        others = [span for span in spans.values() if span is not alone]
        assert all(span["to"] < alone["from"] or alone["to"] < span["from"] for span in others)
