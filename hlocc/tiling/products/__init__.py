"""Kernels on tensor cores: products, and all that fuses with them."""
