"""Dense linear algebra in core HLO. docs/guide/linear-algebra.md has the methods."""
