"""Data parallelism: sharding the batch over the mesh dim `dp`."""
