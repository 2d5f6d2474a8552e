"""Estimating a model's memory, traffic and time on a mesh, from its config alone."""
