"""The kernel language: its steps, the passes over them, their printer and their verifier."""
