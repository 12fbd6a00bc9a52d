"""What only a real process shows: pipes, signals, terminals and start-up."""

import contextlib
import os
import pty
import shlex
import signal
import stat
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from hlocc.cli.main import COMMANDS
from hlocc.tools.files import atomic_output, write_text
from hlocc.tools.ptxas import find_tool
from tests.support import ROOT, needs_ptxas

HLOCC = [sys.executable, "-m", "hlocc"]
AXPY = ROOT / "samples" / "axpy.hlo"
ENDLESS = (ROOT / "samples" / "collatz.hlo").read_text().replace("direction=GT", "direction=GE")


def shell(line, folder, **variables):
    script = f'set -o pipefail; hlocc() {{ {shlex.join(HLOCC)} "$@"; }}; {line}'
    return subprocess.run(
        ["bash", "-c", script], cwd=folder, env=os.environ | variables, capture_output=True, text=True
    )


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "m.hlo").write_text(AXPY.read_text())
    np.savez(tmp_path / "in.npz", np.float32(2), np.full(4096, 3, np.float32), np.ones(4096, np.float32))
    return tmp_path


def test_a_program_runs_from_a_pipe(folder):
    done = shell("hlocc compile m.hlo | hlocc run - -i in.npz", folder)
    assert done.returncode == 0, done.stderr
    assert "min 7, max 7" in done.stdout


@needs_ptxas
def test_a_program_is_valid_ptx(folder):
    line = 'hlocc compile m.hlo --arch sm_90a -o m.ptx && "$PTXAS" -arch=sm_90a m.ptx'
    done = shell(line, folder, PTXAS=find_tool("ptxas"))
    assert (done.returncode, done.stderr) == (0, "")


def test_emitted_hlo_compiles_from_a_pipe(folder):
    done = shell("hlocc compile m.hlo --passes simplify --emit hlo | hlocc compile -", folder)
    assert done.returncode == 0, done.stderr
    assert ".entry" in done.stdout


def test_a_closed_pipe_is_quiet():
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([*HLOCC, "dump-passes", AXPY], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")


@pytest.mark.parametrize(
    ("line", "stream"),
    [("hlocc run - <&-", "input"), ("hlocc compile m.hlo >&-", "output"), ("hlocc explain m.hlo >&-", "output")],
)
def test_a_closed_stream_is_no_internal_error(folder, line, stream):
    done = shell(line, folder)
    assert (done.returncode, done.stderr) == (2, f"hlocc: error: standard {stream} is closed\n")


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="there is no /dev/full")
def test_a_full_disk_is_no_internal_error(folder):
    done = shell("hlocc compile m.hlo --emit hlo >/dev/full", folder)
    assert (done.returncode, done.stderr) == (2, "hlocc: error: [Errno 28] No space left on device\n")


def test_ctrl_c_stops_an_endless_loop_and_leaves_no_file(tmp_path):
    (tmp_path / "m.hlo").write_text(ENDLESS)
    with subprocess.Popen(
        [*HLOCC, "run", "m.hlo", "-o", "out.npz"],
        cwd=tmp_path,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A background job inherits it ignored.
    ) as process:
        try:
            assert "running on" in process.stderr.readline()
            process.send_signal(signal.SIGINT)
            assert (process.stderr.read(), process.wait()) == ("hlocc: interrupted\n", 130)
        finally:
            process.kill()
    assert os.listdir(tmp_path) == ["m.hlo"]


def test_ctrl_c_in_a_finaliser_is_not_dropped(tmp_path):
    (tmp_path / "m.hlo").write_text(ENDLESS)
    script = """if True:
        import signal, sys, weakref
        from hlocc.cli.main import main
        def press_as_the_module_is_read(event, arguments):
            if event == "open" and str(arguments[0]).endswith("m.hlo"):
                weakref.finalize(set(), signal.raise_signal, signal.SIGINT)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        sys.addaudithook(press_as_the_module_is_read)
        main()
    """
    command = [sys.executable, "-c", script, "run", "m.hlo"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr.splitlines()[-1]) == (130, "hlocc: interrupted")


@pytest.mark.parametrize("no_color", ["", "1"])
def test_a_diff_is_coloured_on_a_terminal(no_color):
    terminal, inside = pty.openpty()
    environment = os.environ | {"NO_COLOR": no_color, "TERM": "xterm"}
    with subprocess.Popen([*HLOCC, "dump-passes", AXPY, "--diff"], stdout=inside, env=environment):
        os.close(inside)
        shown = b""
        with contextlib.suppress(OSError):  # How Linux says that the other end has closed.
            while data := os.read(terminal, 65536):
                shown += data
    os.close(terminal)
    assert b"fusion(" in shown
    assert (b"\x1b[32m+" in shown, b"\x1b" in shown) == (not no_color, not no_color)


def test_help_loads_no_heavy_library():
    done = subprocess.run([sys.executable, "-X", "importtime", *HLOCC[1:], "--help"], capture_output=True, text=True)
    loaded = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "click" in loaded
    assert not loaded & {"numpy", "lark", "llvmlite", "rich", "cuda"}


@pytest.mark.parametrize(("words", "offered"), [("hlocc du", "dump-passes"), ("hlocc compile --arch sm_9", "sm_90a")])
def test_shell_completion(tmp_path, words, offered):
    variables = {"_HLOCC_COMPLETE": "bash_complete", "COMP_WORDS": words, "COMP_CWORD": str(words.count(" "))}
    assert shell("hlocc", tmp_path, **variables).stdout == f"plain,{offered}\n"


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help_and_is_documented(hlocc, command):
    assert hlocc(command, "--help").stdout.startswith("Usage:")
    assert f"hlocc {command}" in (ROOT / "docs" / "guide" / "cli.md").read_text()


def test_doctor_names_the_cache(hlocc, monkeypatch, tmp_path):
    monkeypatch.setenv("HLOCC_CACHE_DIR", str(tmp_path / "kept"))
    assert f"{tmp_path / 'kept'} (0.0 MiB)" in hlocc("doctor").stdout


def test_an_unexpected_exception_is_a_short_message(hlocc, monkeypatch):
    monkeypatch.setattr("hlocc.tools.sources.read_hlo", lambda path: {}["lost"])
    monkeypatch.delenv("HLOCC_TRACEBACK", raising=False)
    message = hlocc("compile", AXPY, status=3).stderr
    assert message.startswith("hlocc: internal error: KeyError: 'lost'")
    assert len(message.splitlines()) == 2


def test_an_interrupted_write_leaves_the_old_file(tmp_path):
    write_text(tmp_path / "out", "old")
    with pytest.raises(KeyboardInterrupt), atomic_output(tmp_path / "out") as file:
        file.write(b"half")
        raise KeyboardInterrupt
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("out", "old")]


def test_writing_keeps_links_and_permissions(tmp_path):
    Path(tmp_path, "file").touch(mode=0o600)
    Path(tmp_path, "link").symlink_to("file")
    write_text(tmp_path / "link", "new")
    assert (tmp_path / "file").read_text() == "new"
    assert stat.S_IMODE((tmp_path / "file").stat().st_mode) == 0o600


@pytest.mark.parametrize("output", ["- >> out.npz", "/dev/stdout | cat > out.npz"])
def test_arrays_are_whole_in_a_stream_that_cannot_go_back(tmp_path, output):
    done = shell(f"hlocc run {AXPY} -o {output} && hlocc run {AXPY} --expect out.npz -o - > /dev/null", tmp_path)
    assert done.returncode == 0, done.stderr
    assert "the results match" in done.stderr
