"""The instructions that multiply and move tiles, as tables."""
