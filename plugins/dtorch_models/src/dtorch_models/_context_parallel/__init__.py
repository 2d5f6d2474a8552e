"""Context parallelism: sharding the sequence over the mesh dims `ulysses` and `ring`."""
