"""The entry points that combine the other folders: `parallelize`, `from_pretrained` and `find_divergence`."""
