"""Kernels that run loops and conditionals. docs/loops.md says how they are planned."""
