"""The commands of the manual run, and print what the pages say.

A page's `console` blocks run in one shell, in a scratch folder that has `samples/`. A command starts with `$ `, and
goes on after a closing backslash. It must succeed, unless the next is `echo $?`. The lines under it must appear in
its output, in order. Spacing is free, `...` stands for any text, and estimated times may drift. The page's `python`
blocks then run as one script.

tests/docs/ has what stands in for the network and for a GPU, and keeps commands out of all other places in the guide.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from hlocc.tools.launcher import find_launcher
from tests.docs import stand_ins
from tests.docs.pages import GUIDE, PAGES, blocks_of, commands_of, read
from tests.support import ROOT

TIME = re.compile(r"\b\d[\d.,]* (?:us|ms)\b")
SEPARATOR = "\x1e"
NEEDING_A_GPU = {"api", "gpu", "ship", "tuning"}
PREAMBLES = {"input": "import jax\nf, args = jax.nn.relu, [1.0]\n"}  # What the reader is taken to have.
WORKED_PAGES = [
    page for page in PAGES if commands_of(read(page)) or (page in GUIDE and blocks_of(read(page), "python"))
]


def first_missing(shown, printed):
    def plain(text):
        return [TIME.sub("TIME", " ".join(line.split())) for line in text.splitlines() if line.strip()]

    lines = iter(plain(printed))
    for wanted in plain(shown):
        pattern = ".*".join(re.escape(part.strip()) for part in wanted.split("..."))
        if wanted != "..." and not any(re.fullmatch(pattern, line) for line in lines):
            return wanted
    return None


def check_page(text, folder, environment=os.environ, preamble=""):
    commands = commands_of(text)
    if blocks := blocks_of(text, "python"):
        (folder / "page.py").write_text(preamble + "".join(blocks), encoding="utf-8")
        commands.append(("python page.py", ""))
    # Each command's status is printed, and kept for an `echo $?`.
    script = "".join(
        f'{command}\nstatus=$?; echo "{SEPARATOR}$status{SEPARATOR}"; (exit $status)\n' for command, _ in commands
    )
    (folder / "samples").symlink_to(ROOT / "samples")
    done = subprocess.run(
        ["bash", "-o", "pipefail", "-c", f"exec 2>&1\n{stand_ins.FUNCTIONS}\n{script}"],
        cwd=folder,
        env={**environment, "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        encoding="utf-8",
        timeout=600,
    )
    parts = done.stdout.split(SEPARATOR)
    following = [command for command, _ in commands[1:]] + [""]
    for (command, shown), printed, status, then in zip(commands, parts[:-1:2], parts[1::2], following, strict=True):
        assert status == "0" or then == "echo $?", f"$ {command}\n{printed}"
        assert (missing := first_missing(shown, printed)) is None, f"$ {command}\nlacks: {missing}\n{printed}"


@pytest.mark.parametrize("page", WORKED_PAGES, ids=lambda page: page.stem)
def test_a_worked_page(page, tmp_path):
    if page.stem == "README" and not (ROOT / ".ci").is_dir():
        pytest.skip("this copy of the project, like the GPU kit's, lacks .ci/run")
    if page.stem == "distributed" and not find_launcher():
        pytest.skip("mpi4py and MPICH are absent (the extra 'distributed')")
    environment = stand_ins.with_a_gpu(tmp_path) if page.stem in NEEDING_A_GPU else os.environ
    check_page(read(page), tmp_path, environment, PREAMBLES.get(page.stem, ""))


@pytest.mark.parametrize(
    "lines",
    [
        "$ false",
        "$ echo a\nb",
        "$ echo a; echo b\nb\na",
        "$ false\n$ echo $?\n0",
        "$ make absent",
        "$ make clean",  # It exists, but CI does not run it.
        "$ pip install '.[absent]'",
        "$ pip install flax",
    ],
)
def test_a_wrong_page_fails(lines, tmp_path):
    with pytest.raises(AssertionError):
        check_page(f"```console\n{lines}\n```\n", tmp_path)


def test_wrong_python_fails(tmp_path):
    with pytest.raises(AssertionError, match="ZeroDivisionError"):
        check_page("```python\nx = 0\n```\n\n```python\n1 / x\n```\n", tmp_path)


def test_what_a_page_may_leave_out(tmp_path):
    lines = "$ echo a; echo b \\\n  took 3 us; echo c d e\n...\nb   took 1.5 ms\nc ...\n$ (exit 3)\n$ echo $?\n3"
    check_page(f"```console\n{lines}\n```\n", tmp_path)
