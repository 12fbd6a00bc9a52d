"""Whole runs, over the stand-in driver and a small stand-in for the shared data."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

from scripts.gpu_kit import machine
from scripts.gpu_kit.cases import FAILED, PASSED, Outcome, Setting, Step
from scripts.gpu_kit.journal import RESULTS, Journal
from scripts.gpu_kit.report import UNFINISHED, standings
from scripts.gpu_kit.steps import STEPS
from tests.support import ROOT, SHARED, needs_shared

SCORE = """
import hlocc
from tests.kit import toys

def check(folder, name, args):
    with open(folder / "calls", "a") as calls:
        print(name, file=calls)
    if (folder / f"{name}.faults").exists():
        toys.fault_on_the_gpu()
    assert hlocc.compile(open("samples/collatz.hlo").read(), arch=args.arch).run([], args.device) == [111]

def suite(folder):
    return check, ["a", "b", "c"]
"""

TESTS = """
from hlocc.sim.simulator import Simulator
from tests.kit import toys

def test_faults():
    toys.fault(Simulator())

def test_after_it():
    Simulator().synchronize()

def test_for_another_gpu():
    Simulator().load(toys.TRAP.replace("sm_80", "sm_120a"))
"""


@pytest.fixture
def kit(tmp_path):
    def run(*words, status=0, variables=None):
        command = [
            sys.executable,
            "-m",
            "scripts.gpu_kit",
            "--jobs=1",
            f"--shared={tmp_path}",
            f"--report={tmp_path}/r",
        ]
        environment = os.environ | (variables or {})
        done = subprocess.run([*command, *words], cwd=ROOT, env=environment, capture_output=True, text=True)
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout + done.stderr

    return run


def test_a_fault_costs_one_case_and_later_runs_go_on(kit, tmp_path):
    (tmp_path / "score.py").write_text(SCORE)
    (folder := tmp_path / "forms").mkdir()
    (folder / "c.faults").touch()

    def calls():
        return "".join((folder / "calls").read_text().split())

    assert "| forms | unfinished | 0 | 0 | 0 | 3 |" in kit("--rehearse", "--only=forms", "--minutes=0", status=4)
    printed = kit("--rehearse", "--only=forms,pitfalls", "--sample=2", status=1)
    assert calls() == "cb" and "| forms | FAILED | 1 | 1 | 0 | 0 |" in printed
    assert "pitfalls, 1 not run: the shared test data lacks pitfalls" in printed
    assert (tmp_path / "r" / "report.md").read_text() in printed
    assert sorted(path.name for path in (tmp_path / "r").iterdir()) == ["log.txt", "report.md", "results.jsonl"]

    (folder / "c.faults").unlink()
    assert "| forms | passed | 3 | 0 | 0 | 0 |" in kit("--rehearse", "--only=forms", "--retry")
    assert calls() == "cbca"
    assert "cannot share" in kit(status=2)


def test_a_workload_is_timed_beside_xla_and_the_cost_model(kit, tmp_path):
    pytest.importorskip("jax")
    (folder := tmp_path / "workloads" / "small").mkdir(parents=True)
    generator = np.random.default_rng(0)
    for name in ("agrees", "too_strict"):
        (folder / f"{name}.hlo").write_text((ROOT / "samples" / "softmax.hlo").read_text())
        np.savez(folder / f"{name}.in.npz", generator.normal(size=(64, 512)).astype(np.float32))
    tolerances = {"agrees": [2e-5], "too_strict": [1e-12]}
    (folder.parent / "tolerances.json").write_text(json.dumps(tolerances))
    (folder.parent / "manifest.json").write_text(json.dumps({name: {"class": "model"} for name in tolerances}))

    assert "too_strict FAILED: result 0 differs from that of XLA" in kit("--rehearse", "--only=models", status=1)
    agrees, differs = Journal(tmp_path / "r").results.values()
    assert (agrees.status, differs.status) == (PASSED, FAILED)
    assert agrees.figures["rival_us"] > 0 and differs.figures["us"] == pytest.approx(agrees.figures["us"])
    (launch,) = agrees.figures["launches"]
    assert launch["us"] == pytest.approx(agrees.figures["us"])
    assert launch["estimate"]["us"] > launch["estimate"]["launch_us"] + launch["estimate"]["memory_us"]


def test_without_a_gpu_or_with_a_wrong_name_nothing_is_written(kit, tmp_path):
    assert "needs a GPU" in kit("--only=smoke", status=3, variables={"CUDA_VISIBLE_DEVICES": ""})
    assert "no step or case is named smoek" in kit("--only=smoke/axpy,smoek", status=2)
    assert not (tmp_path / "r").exists()


def test_a_fault_costs_one_test(tmp_path):
    (tmp_path / "test_some.py").write_text(TESTS)
    environment = os.environ | machine.environment(Setting(tmp_path, tmp_path, rehearsal=True))
    command = [sys.executable, "-m", "pytest", "-p", "tests.conftest", "--on-gpu", "-n1", "-rA", "test_some.py"]
    printed = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True).stdout
    expected = ["FAILED test_some.py::test_faults", "PASSED test_some.py::test_after_it", "cannot run code for sm_120a"]
    assert [text for text in expected if text not in printed] == [], printed


def test_half_a_line_in_the_journal_costs_that_case(tmp_path):
    for case in "ab":
        Journal(tmp_path).record("step", case, Outcome(PASSED), "GPU", False)
    (tmp_path / RESULTS).write_bytes((tmp_path / RESULTS).read_bytes()[:-20])
    Journal(tmp_path).record("step", "c", Outcome(PASSED), "GPU", False)
    assert list(Journal(tmp_path).results) == [("step", "a"), ("step", "c")]


@pytest.mark.parametrize(("failed", "left", "status"), [(1, 0, PASSED), (1, 1, UNFINISHED), (3, 1, FAILED)])
def test_a_step_may_need_only_most_of_its_cases(tmp_path, failed, left, status):
    journal, names = Journal(tmp_path), list("abcdefghij")
    for number, name in enumerate(names[left:]):
        journal.record("step", name, Outcome(FAILED if number < failed else PASSED), "GPU", False)
    (standing,) = standings([Step("step", list, need=0.8)], {"step": names}, journal)
    assert standing.status == status


@needs_shared
def test_every_step_has_cases_of_distinct_names_at_full_size(tmp_path):
    pytest.importorskip("jax")
    for step in STEPS:
        names = [case.name for case in step.cases(Setting(SHARED, tmp_path, rehearsal=False))]
        assert len(set(names)) == len(names) >= step.rehearsed > 0, step.name


def test_dependent_launches_are_compared_in_graphs_and_in_the_c_export(kit):
    printed = kit("--rehearse", "--only=dependent-launch/conditional_8x64,dependent-launch/c-export")
    assert "| dependent-launch | passed | 2 | 0 | 0 | 0 |" in printed or "needs cc and cuda.h" in printed
