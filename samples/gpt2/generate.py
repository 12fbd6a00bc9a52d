"""Continue a prompt greedily with distilgpt2, compiled by hlocc: `python -m samples.gpt2.generate "Some text"`.

With --jax, the JAX model picks the tokens on the CPU instead, for comparison. Nothing else here needs JAX.
"""

import argparse
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

import hlocc

MODEL = "distilbert/distilgpt2"
MODULE = Path(__file__).with_name("gpt2.hlo")
WINDOW = 32  # The tokens that gpt2.hlo takes.

Weights = dict[str, np.ndarray]
Scorer = Callable[[np.ndarray, np.ndarray], np.ndarray]  # From the window and its last position to the logits.


def hlocc_scorer(weights: Weights, device: str) -> Scorer:
    program = hlocc.compile(MODULE.read_text(), tf32=False)  # TF32 could turn a close race between two tokens.
    by_parameter = {name.replace(".", "_"): array for name, array in weights.items()}
    arrays = [by_parameter[parameter.name.partition(".")[0]] for parameter in program.parameters[2:]]
    return lambda tokens, last: program.run([tokens, last, *arrays], device=device)[0]


def jax_scorer(weights: Weights) -> Scorer:
    import jax

    from samples.gpt2.model import next_token_logits

    jax.config.update("jax_platforms", "cpu")
    logits = jax.jit(next_token_logits)
    return lambda tokens, last: np.asarray(logits(tokens, last, weights))


def next_token(scorer: Scorer, tokens: list[int]) -> int:
    window = np.pad(np.array(tokens, np.int32), (0, WINDOW - len(tokens)))
    return int(scorer(window, np.array(len(tokens) - 1, np.int32)).argmax())


def download(filename: str) -> str:
    try:
        return hf_hub_download(MODEL, filename)
    except OSError as error:
        sys.exit(f"cannot get {filename} of {MODEL} from Hugging Face: {error}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("prompt")
    parser.add_argument("--tokens", type=int, default=8, choices=range(1, WINDOW + 1), metavar="N", help="default: 8")
    parser.add_argument("--device", default="auto", choices=["auto", "cuda", "sim", "reference"])
    parser.add_argument("--jax", action="store_true", help="use JAX on the CPU, not hlocc")
    args = parser.parse_args()

    tokenizer = Tokenizer.from_file(download("tokenizer.json")).compile()
    tokens = list(tokenizer.encode(args.prompt).ids)
    room = WINDOW + 1 - args.tokens  # The last new token is never fed back.
    if not 0 < len(tokens) <= room:
        parser.error(f"the prompt has {len(tokens)} tokens, but needs 1 to {room}: this sample's window is {WINDOW}")

    weights = load_file(download("model.safetensors"))
    scorer = jax_scorer(weights) if args.jax else hlocc_scorer(weights, args.device)
    for count in range(1, args.tokens + 1):
        tokens.append(next_token(scorer, tokens))
        print(f"{count}/{args.tokens}: token {tokens[-1]} {tokenizer.decode(tokens[-1:])!r}", file=sys.stderr)
    print(tokenizer.decode(tokens))


if __name__ == "__main__":
    try:
        main()
    except hlocc.Error as error:
        sys.exit(f"hlocc: error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
