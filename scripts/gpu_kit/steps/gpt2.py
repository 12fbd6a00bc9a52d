"""The GPT-2 sample. Its weights are too large to carry, so they are seeded, and the real ones used if they are here."""

import os
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from unittest import mock

import numpy as np

import hlocc
from hlocc.tools.measure import deviation
from scripts.gpu_kit.absence import need_packages
from scripts.gpu_kit.cases import ROOT, Case, Failed, Figures, NotRun, Setting
from scripts.gpu_kit.workers import last_line, run_python

PROMPT = "The quickest way to learn a language is"
PROMPT_TOKENS, NEW_TOKENS = 8, 4
REHEARSAL_SIZES = {"LAYERS": 1, "WIDTH": 64, "HEADS": 2, "VOCABULARY": 500, "POSITIONS": 32}
TOLERANCES = {False: 1e-4, True: 3.9e-3}  # Without and with TF32, as in `hlocc bench`.


def cases(setting: Setting) -> list[Case]:
    need_packages("jax")
    return [
        Case("seeded", partial(_with_seeded_weights, setting.rehearsal, tf32=False)),
        Case("seeded_tf32", partial(_with_seeded_weights, setting.rehearsal, tf32=True)),
        *([] if setting.rehearsal else [Case("distilgpt2", _with_real_weights)]),
    ]


def _with_seeded_weights(small: bool, tf32: bool) -> Iterator[Figures]:
    """Decodes greedily, and compares each token's logits with those of the JAX model on the CPU."""
    import jax

    from samples.gpt2 import export, model

    with mock.patch.multiple(model, **REHEARSAL_SIZES) if small else nullcontext():
        text = export.export() if small else (ROOT / "samples" / "gpt2" / "gpt2.hlo").read_text()
        generator = np.random.default_rng(0)
        weights = {}
        for name, shape in model.weight_shapes().items():
            mean = 1 if "ln_" in name and name.endswith("weight") else 0
            weights[name] = mean + 0.02 * generator.standard_normal(shape, np.float32)
        tokens = generator.integers(model.VOCABULARY, size=model.WINDOW, dtype=np.int32)
        on_cpu = jax.device_put(weights, jax.devices("cpu")[0])
        oracle = jax.jit(partial(model.next_token_logits))  # A new function, so that no trace of other sizes is reused.

        with hlocc.compile(text, tf32=tf32).open("cuda") as run:
            for last in np.arange(PROMPT_TOKENS - 1, PROMPT_TOKENS + NEW_TOKENS - 1, dtype=np.int32):
                (logits,) = run([tokens, np.array(last), *weights.values()])
                apart = deviation([logits], [np.asarray(oracle(tokens, last, on_cpu))])
                if apart > TOLERANCES[tf32]:
                    raise Failed(f"the logits after token {last} differ from JAX's by {apart:.2g}")
                yield {f"deviation_after_token_{last}": apart}
                tokens[last + 1] = logits.argmax()


def _with_real_weights() -> Iterator[Figures]:
    need_packages("huggingface_hub", "tokenizers")
    from huggingface_hub import try_to_load_from_cache

    from samples.gpt2.generate import MODEL

    if not all(
        isinstance(try_to_load_from_cache(MODEL, name), str) for name in ("tokenizer.json", "model.safetensors")
    ):
        raise NotRun(f"{MODEL} is not in this machine's Hugging Face cache")
    with mock.patch.dict(os.environ, HF_HUB_OFFLINE="1"):
        ours = last_line(run_python("-m", "samples.gpt2.generate", "--device", "cuda", PROMPT))
        theirs = last_line(run_python("-m", "samples.gpt2.generate", "--jax", PROMPT))
    yield {"continuation": ours}
    if ours != theirs:
        raise Failed(f"it wrote '{ours}', and JAX '{theirs}'")
