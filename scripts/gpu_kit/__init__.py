"""Checks and times hlocc on a real GPU, on a machine that may have no network. See docs/internals/gpu-kit.md."""
