"""Starting jobs, refusing them, and how they end when a rank fails."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import hlocc
from hlocc.cli.main import hlocc as command
from tests.distributed.cases import reducer
from tests.distributed.support import hlocc_run, needs_mpi

ADD = reducer("add", "f32")
SUM = ADD + "ENTRY main { x = f32[3] parameter(0)  r = f32[3] all-reduce(x), replica_groups={}, to_apply=add_f32 }"
TWO = "HloModule m, replica_count=2\n"
FED = """ENTRY main { t = token[] after-all()  fed = (f32[3], token[]) infeed(t)
  x = f32[3] get-tuple-element(fed), index=0  r = f32[3] all-reduce(x), replica_groups={}, to_apply=add_f32 }"""
ENDLESS = """
always { x = f32[3] parameter(0)  r = pred[] constant(true) }
step { x = f32[3] parameter(0)  r = f32[3] all-reduce(x), replica_groups={}, to_apply=add_f32 }
ENTRY main { x = f32[3] parameter(0)  r = f32[3] while(x), condition=always, body=step }"""
ANNOTATED = """HloModule m, num_partitions=2
ENTRY main { x = f32[4] parameter(0), sharding={devices=[2]<=[2]}
  y = f32[4] custom-call(x), custom_call_target="Sharding", sharding={replicated}
  r = f32[4] reverse(y), dimensions={0} }"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "m.hlo").write_text(TWO + SUM)
    for rank in range(2):
        np.save(f"x{rank}.npy", np.float32([1, 2, 3]) * 10**rank)
    return tmp_path


def here(*arguments):
    return CliRunner().invoke(command, ["run", *map(str, arguments)])


def outputs(folder):
    return sorted(path.name for path in folder.iterdir() if path.name.startswith(("out", ".")))


@needs_mpi
def test_under_mpiexec_each_rank_has_its_own_files_and_its_own_verdict(folder):
    np.savez("want0.npz", np.float32([11, 22, 33]))
    np.savez("want1.npz", np.float32([11, 22, 34]))
    files = ["-i", "x{rank}.npy", "-o", "out{rank}.npy", "--expect", "want{rank}.npz"]
    done = hlocc_run("m.hlo", "--device", "sim", *files, folder=folder, under_mpiexec=2)
    assert (done.returncode, "rank 1: " in done.stderr, "rank 0: " in done.stderr) == (1, True, False), done.stderr
    assert [np.load(name).tolist() for name in outputs(folder)] == [[11, 22, 33]] * 2


def test_the_reference_runs_all_ranks_in_one_process_and_takes_a_count_that_the_header_lacks(folder):
    (folder / "m.hlo").write_text(SUM)
    done = here("m.hlo", "--device", "reference", "--ranks", 2, "-i", "x{rank}.npy", "-o", "out{rank}.npy")
    assert done.exit_code == 0, done.output
    assert [np.load(name).tolist() for name in outputs(folder)] == [[11, 22, 33]] * 2


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        (TWO + SUM, [], "for 2 devices (replica_count=2), so the program cannot run on 1"),
        (TWO + SUM, ["--ranks", 3], "for 2 devices (replica_count=2), so the program cannot run on 3"),
        (TWO + SUM, ["--ranks", 3, "--device", "reference"], "replica_count=2"),
        (SUM.replace("groups={}", "groups={{0,1},{2,3}}"), ["--ranks", 2], "replica_count=4"),
        (SUM.replace("groups={}", "groups={{0,1}}, channel_id=1, use_global_device_ids=true"), [], "num_partitions=2"),
        (ANNOTATED, ["--ranks", 3], "shardings are for 2 devices"),
        ("HloModule m\nENTRY main { x = f32[4] parameter(0) }", ["--ranks", 2], "for 1 device (replica_count=1,"),
        (ANNOTATED.replace("main", "main_spmd"), [], "num_partitions=2"),
        (TWO + SUM, ["--ranks", 2, "-o", "out.npz"], "put {rank} in the name"),
        (TWO + SUM, ["--ranks", 2, "-i", "-"], "name files"),
    ],
)
def test_refused_before_any_process_starts(folder, text, flags, message):
    (folder / "m.hlo").write_text(text)
    done = here("m.hlo", *flags)
    assert (done.exit_code, message in done.output) == (2, True), done.output


@needs_mpi
def test_a_launcher_that_starts_too_many_is_told_so_once(folder):
    done = hlocc_run("m.hlo", folder=folder, under_mpiexec=3)
    assert (done.returncode, done.stderr.count("(replica_count=2), so the program cannot run on 3")) == (2, 1)


def test_without_the_extra_the_message_says_what_to_install(folder, monkeypatch):
    monkeypatch.setattr("hlocc.tools.launcher.LAUNCHER", "absent-mpiexec")
    done = here("m.hlo", "--ranks", 2)
    assert (done.exit_code, "hlocc[distributed]" in done.output) == (3, True)


@pytest.mark.parametrize("device", ["sim", "reference"])
def test_a_module_that_is_only_annotated_runs_whole(device):
    assert hlocc.compile(ANNOTATED).run([np.float32([1, 2, 3, 4])], device)[0].tolist() == [4, 3, 2, 1]


@needs_mpi
def test_a_rank_that_fails_midway_ends_those_that_wait_for_it(folder):
    (folder / "m.hlo").write_text(TWO + ADD + FED)
    np.savez("fed0.npz", np.float32([1, 2, 3]))
    np.savez("fed1.npz", np.float32([1, 2]))
    flags = ["--device", "sim", "--infeed", "fed{rank}.npz", "-o", "out{rank}.npz"]
    done = hlocc_run("m.hlo", *flags, folder=folder, under_mpiexec=2)
    assert (done.returncode, outputs(folder)) == (2, [])
    assert "the infeed's next array" in done.stderr and "rank 1 failed" in done.stderr


@needs_mpi
@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_if_one_rank_cannot_write_none_leaves_a_file(folder):
    (folder / "full1.npz").symlink_to("/dev/full")
    done = hlocc_run("m.hlo", "--device", "sim", "-o", "full{rank}.npz", folder=folder, under_mpiexec=2)
    assert (done.returncode, "cannot write full1.npz" in done.stderr) == (2, True), done.stderr
    assert outputs(folder) == [] and not (folder / "full0.npz").exists()


def children(pid):
    """Those that its main thread started. Other threads come and go."""
    return [int(child) for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]


def ranks_of(job):
    """The command starts the launcher, which starts a proxy, which starts the ranks."""
    return [rank for launcher in children(job.pid) for proxy in children(launcher) for rank in children(proxy)]


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


@needs_mpi
@pytest.mark.skipif(sys.platform != "linux", reason="finds the ranks in /proc")
def test_killing_one_rank_ends_the_rest(folder):
    (folder / "m.hlo").write_text("HloModule m, replica_count=3\n" + ADD + ENDLESS)
    words = [sys.executable, "-m", "hlocc", "run", "m.hlo", "--ranks", "3", "--sanitize", "-o", "out{rank}.npz"]
    with subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as job:
        try:
            assert any("running 3 ranks" in line for line in job.stderr)
            ranks = ranks_of(job)
            assert len(ranks) == 3
            os.kill(ranks[1], signal.SIGKILL)
            status = job.wait(30)
        finally:
            job.terminate()
        messages = job.stderr.read()
        assert (status, "a rank died" in messages) == (3, True), messages
    deadline = time.monotonic() + 10
    while any(map(is_running, ranks)) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not any(map(is_running, ranks)) and outputs(folder) == []
