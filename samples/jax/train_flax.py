"""An ordinary JAX script, which does not mention hlocc. It needs flax and optax.

JAX_PLATFORMS=hlocc HLOCC_SIM_DEVICES=4 python samples/jax/train_flax.py
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec

STEPS = 40


class Classifier(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.hidden = nnx.Linear(2, 32, rngs=rngs)
        self.norm = nnx.LayerNorm(32, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)
        self.out = nnx.Linear(32, 2, rngs=rngs)

    def __call__(self, points: jax.Array) -> jax.Array:
        return self.out(self.dropout(nnx.gelu(self.norm(self.hidden(points)))))


@nnx.jit(donate_argnums=(0, 1))
def train_step(model: Classifier, optimizer: nnx.Optimizer, points: jax.Array, labels: jax.Array) -> jax.Array:
    def loss_of(model: Classifier) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(model(points), labels).mean()

    loss, gradients = nnx.value_and_grad(loss_of)(model)
    optimizer.update(model, gradients)
    return loss


@jax.jit
def largest_singular_value(matrix: jax.Array) -> jax.Array:
    """By power iteration."""

    def refine(i: jax.Array, vector: jax.Array) -> jax.Array:
        vector = matrix @ (vector @ matrix)
        vector /= jnp.linalg.norm(vector)
        jax.debug.print("  iteration {}: {:.4f}", i, jnp.linalg.norm(vector @ matrix), ordered=True)
        return vector

    return jnp.linalg.norm(jax.lax.fori_loop(0, 4, refine, jnp.ones(len(matrix))) @ matrix)


def main() -> None:
    print(f"{jax.device_count()} of {jax.devices()[0].device_kind}")
    points = jax.random.normal(jax.random.key(0), (256, 2))
    labels = (points[:, 0] * points[:, 1] > 0).astype(jnp.int32)
    model = Classifier(nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.adam(0.02), wrt=nnx.Param)
    losses = [train_step(model, optimizer, points, labels) for _ in range(STEPS)]
    model.eval()
    accuracy = (model(points).argmax(-1) == labels).mean()
    print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f}, accuracy {accuracy:.0%}")
    assert accuracy > 0.9

    kernel = model.hidden.kernel[...]
    largest_singular_value(kernel).block_until_ready()
    values = jnp.linalg.svd(kernel, full_matrices=False).S
    print(f"singular values {values[0]:.4f} and {values[1]:.4f}")
    np.testing.assert_allclose(values, np.linalg.svd(np.asarray(kernel), compute_uv=False), rtol=1e-5)

    mesh = Mesh(jax.devices(), ("x",))
    a, b = np.random.default_rng(0).integers(-3, 4, (2, 16 * mesh.size, 16 * mesh.size)).astype(np.float32)
    by_columns, by_rows = NamedSharding(mesh, PartitionSpec(None, "x")), NamedSharding(mesh, PartitionSpec("x"))
    product = jax.device_put(a, by_columns) @ jax.device_put(b, by_rows)
    np.testing.assert_array_equal(product, a @ b)
    print(f"the product of sharded arrays is right on {len(product.devices())} devices")


if __name__ == "__main__":
    main()
