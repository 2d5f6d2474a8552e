"""Running a model on fake tensors, which have shapes and no values."""
