"""The native runner and vector kernels for CPU devices."""
