"""Inference: what an operator declares, and how a call on given placements becomes an InferredOp."""
