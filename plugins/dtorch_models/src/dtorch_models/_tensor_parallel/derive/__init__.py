"""Deriving a tensor-parallel plan from a model's own dataflow, on a dry run that computes nothing."""
