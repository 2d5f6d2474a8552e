"""The fused operators, and the functions that call them."""
