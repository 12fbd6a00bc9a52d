"""Rewrites of convolutions into those that the kernels do well."""
