import subprocess

import hlocc
from tests.support import ROOT

MODULE = ROOT / "samples" / "gpt2" / "gpt2.hlo"


def test_the_exported_module_names_its_parameters_as_the_checkpoint_does():
    parameters = {
        p.name.partition(".")[0]: (p.dtype.name, p.shape) for p in hlocc.compile(MODULE.read_text()).parameters
    }
    assert list(parameters.items())[:2] == [("tokens", ("int32", (32,))), ("last", ("int32", ()))]
    assert parameters["transformer_h_5_attn_c_attn_weight"] == ("float32", (768, 2304))


def test_make_passes_any_prompt_on_as_it_is(tmp_path):
    prompt = """-it's $(shell touch made) `touch made` "$HOME" ; # \\ é"""
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin" / "python").write_text('#!/bin/sh\nfor word; do :; done; printf %s "$word"\n')
    (tmp_path / "bin" / "python").chmod(0o755)
    command = ["make", "-s", "-f", ROOT / "Makefile", "gpt2", "VENV=.", "-o", ".with-gpt2", f"PROMPT={prompt}"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert done.stdout == prompt
    assert not (tmp_path / "made").exists()
