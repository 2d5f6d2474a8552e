"""`fsdp`: weights, gradients and optimizer state are cut to save memory, and gathered for each use."""
