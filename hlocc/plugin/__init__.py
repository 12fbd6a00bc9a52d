"""The JAX back end: a PJRT plug-in over the runtime's client."""

from hlocc import private_jax


def register() -> None:
    """JAX only logs an exception from here, so whatever can fail waits until it starts the back end."""

    def start() -> int:
        from hlocc.plugin.functions import Plugin
        from hlocc.plugin.settings import read_settings

        return Plugin(read_settings()).table

    private_jax.register_backend(start)
