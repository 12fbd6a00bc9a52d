"""A PyTorch transformer layer, forward and backward, through torchax. It is compared with PyTorch's own results.

JAX_PLATFORMS=hlocc python samples/jax/torch_module.py
"""

import jax
import numpy as np
import torch
import torchax


def main() -> None:
    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(64, 4, 128, dropout=0.0, batch_first=True, norm_first=True)
    tokens = torch.randn(2, 16, 64)
    wanted = layer(tokens).square().mean()
    wanted.backward()

    weights, forward = torchax.extract_jax(layer)

    @jax.jit
    @jax.value_and_grad
    def loss(weights: dict[str, jax.Array], tokens: jax.Array) -> jax.Array:
        return (forward(weights, (tokens,)) ** 2).mean()

    with jax.default_matmul_precision("highest"):
        value, gradients = loss(jax.device_put(weights, jax.devices()[0]), jax.numpy.asarray(tokens.numpy()))
    apart = max(np.abs(gradients[name] - weight.grad.numpy()).max() for name, weight in layer.named_parameters())
    print(f"on {value.device.device_kind}: loss {value:.6f} (PyTorch: {wanted:.6f}), gradients within {apart:.0e}")
    assert abs(value - wanted.item()) < 1e-5 and apart < 1e-5


if __name__ == "__main__":
    main()
