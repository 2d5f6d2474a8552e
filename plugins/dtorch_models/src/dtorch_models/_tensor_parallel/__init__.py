"""Tensor parallelism: how each weight is split over the mesh dim `tp`."""
