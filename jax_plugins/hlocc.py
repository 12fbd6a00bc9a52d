"""What JAX imports whenever it starts. Unless the platform is asked for, that is all of hlocc that it imports."""

import jax


def initialize() -> None:
    platforms = (jax.config.jax_platforms or "").split(",")
    if "hlocc" not in platforms:
        return
    if "cpu" not in platforms:
        jax.config.update("jax_platforms", ",".join([*platforms, "cpu"]))  # JAX puts a callback's arguments there.
    from hlocc.plugin import register

    register()
