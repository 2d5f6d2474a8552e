"""Base classes, and the arithmetic of shapes and shards, that several families of operators share."""
