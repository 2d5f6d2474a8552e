"""Reads and writes by tensors of indices or by masks, and embeddings."""
