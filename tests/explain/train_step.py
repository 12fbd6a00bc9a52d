"""A training step with its source lines: the workload `train_step`, or one like it where that cannot load."""

import subprocess
import sys

import pytest

from tests.support import SHARED

jax = pytest.importorskip("jax")
jnp = jax.numpy

LOWERING_THE_WORKLOAD = """
import jax, models
work = models.train_step
shapes = jax.tree.map(lambda given: jax.ShapeDtypeStruct(given.shape, given.dtype), work.full)
traced = jax.jit(work.function, donate_argnums=work.donate, keep_unused=True).trace(*shapes)
print(traced.lower(lowering_platforms=("cuda",)).as_text(dialect="hlo", debug_info=True))
"""
BATCH, LENGTH, HEADS, WIDTH, WORDS, LAYERS = 16, 256, 8, 512, 8000, 3


def train_step_text():
    if SHARED.is_dir() and sys.version_info >= (3, 12):  # The workloads are written in that.
        command = [sys.executable, "-B", "-c", LOWERING_THE_WORKLOAD]
        return subprocess.check_output(command, cwd=SHARED / "workloads", text=True)

    def matrix(*dims):
        return jax.ShapeDtypeStruct(dims, jnp.float32)

    layer = {"qkv": matrix(WIDTH, 3 * WIDTH), "up": matrix(WIDTH, 4 * WIDTH), "down": matrix(4 * WIDTH, WIDTH)}
    params = {"words": matrix(WORDS, WIDTH), "layers": [layer] * LAYERS}
    lowered = jax.jit(train_step).lower(params, params, jax.ShapeDtypeStruct((BATCH, LENGTH + 1), jnp.int32))
    return lowered.as_text(dialect="hlo", debug_info=True)


def normalised(x):
    return (x - x.mean(-1, keepdims=True)) * jax.lax.rsqrt(jnp.var(x, -1, keepdims=True) + 1e-5)


def block(x, layer):
    q, k, v = jnp.split((normalised(x) @ layer["qkv"]).reshape(BATCH, LENGTH, HEADS, -1), 3, axis=-1)
    weights = jax.nn.softmax(jnp.einsum("bqhd,bkhd->bhqk", q, k))
    x += jnp.einsum("bhqk,bkhd->bqhd", weights, v).reshape(x.shape)
    return x + jax.nn.gelu(normalised(x) @ layer["up"]) @ layer["down"]


def loss(params, ids):
    params = jax.tree.map(lambda weights: weights.astype(jnp.bfloat16), params)
    x = params["words"][ids[:, :-1]]
    for layer in params["layers"]:
        x = block(x, layer)
    scores = jax.nn.log_softmax((x @ params["words"].T).astype(jnp.float32))
    return -jnp.take_along_axis(scores, ids[:, 1:, None], -1).mean()


def train_step(params, momentum, ids):
    momentum = jax.tree.map(lambda old, gradient: 0.9 * old + gradient, momentum, jax.grad(loss)(params, ids))
    return jax.tree.map(lambda weights, step: weights - 0.01 * step, params, momentum), momentum
