"""Helpers that know nothing of HLO or of GPUs."""
