"""The README and the guide have no command but those that tests/test_docs.py runs."""

import re

import pytest

from tests.docs.pages import GUIDE, commands_of, read, tokens_of

PROGRAM = re.compile(r"(\w+=\S+ )*(hlocc|make|pip|python3?|pytest|mpiexec|ptxas|cc|git|cd|export|eval|\./\S+) ")
RUN = [command.split() for page in GUIDE for command, _ in commands_of(read(page))]


def is_short_for_one_that_runs(words):
    """As `hlocc check` is, in a sentence."""
    return any(all(word in rest for word in words) for rest in map(iter, RUN))


def commands_not_run(text):
    found = []
    for token in tokens_of(text, "fence", "code_block", "code_inline"):
        lines = [line.removeprefix("$ ") for line in token.content.splitlines()]
        if token.type == "code_inline":
            found += [line for line in lines if PROGRAM.match(line) and not is_short_for_one_that_runs(line.split())]
        elif token.info == "console":
            # Later in the block, a command without its prompt is taken for output, and fails as such.
            found += [] if token.content.startswith("$ ") else lines[:1]
        elif token.info == "text":
            found += filter(PROGRAM.match, lines)
        elif token.info != "python":
            found += lines
    return found


@pytest.mark.parametrize("page", GUIDE, ids=lambda page: page.stem)
def test_every_command_is_run(page):
    assert commands_not_run(read(page)) == [], "put these in a `console` block, after `$ `"


@pytest.mark.parametrize(
    "text",
    [
        "    hlocc run m.hlo",
        "```\nhlocc run m.hlo\n```",
        "```sh\nanything\n```",
        "```text\n$ hlocc run m.hlo\n```",
        "```console\nhlocc run m.hlo\n```",
        "Try `hlocc run --absent`.",
        "| Command |\n| - |\n| `A=1 python absent.py` |",
    ],
)
def test_a_command_that_is_not_run_is_found(text):
    assert len(commands_not_run(text)) == 1
