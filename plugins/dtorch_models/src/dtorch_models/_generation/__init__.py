"""Fast `generate()` for a distributed transformers model."""
