"""Matrix products, `einsum`, `torch.linalg` and `torch.fft`."""
