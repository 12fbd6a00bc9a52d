"""Kernels that run loops and conditionals. docs/internals/loops.md says how they are planned."""
