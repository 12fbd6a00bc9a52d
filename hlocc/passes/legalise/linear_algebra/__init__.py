"""Dense linear algebra in core HLO. docs/linear-algebra.md has the methods."""
