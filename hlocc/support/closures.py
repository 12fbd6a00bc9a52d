"""What to tell a user whose function closed over arrays. From 0.12 on, JAX makes those its first parameters."""

import re
from collections.abc import Sequence
from itertools import takewhile

EMBEDDING_CONSTANTS = 'call jax.config.update("jax_embedded_constants_max_bytes", 2**62) before lowering it'


def closed_over(parameters: Sequence[str]) -> str | None:
    """Nothing, unless the first parameters are such arrays. JAX names only the others."""
    nameless = list(takewhile(lambda name: re.fullmatch(r"Arg_\d+\.\d+", name), parameters))
    if len(nameless) in (0, len(parameters)):
        return None
    names = f"'{nameless[0]}'" + f" to '{nameless[-1]}'" * (len(nameless) > 1)
    return (
        f"JAX has made the arrays that the function closes over its first parameters ({names}), so the "
        f"module lacks their values. Pass them to the function as arguments, or {EMBEDDING_CONSTANTS}"
    )
