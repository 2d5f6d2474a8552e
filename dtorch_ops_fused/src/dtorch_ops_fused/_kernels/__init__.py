"""The kernels of the fused operators: the native pack's on a CPU, and Triton's on CUDA."""
