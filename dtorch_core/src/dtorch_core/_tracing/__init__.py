"""What a program costs: `dt.trace`, `dt.strict`, and the timed spans of kernels and collectives."""
