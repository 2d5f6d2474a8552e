"""Fast `generate()` for a distributed transformers model, and the command `dtorch generate`."""
