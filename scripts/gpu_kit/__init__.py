"""Checks and times hlocc on a real GPU, on a machine that may have no network. See docs/gpu-kit.md."""
