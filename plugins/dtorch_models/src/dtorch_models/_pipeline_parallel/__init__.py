"""Pipeline parallelism: stages along the mesh dim `pp`, and micro-batches that keep them all busy."""
