"""Reductions, statistics, cumulative operators and sorting."""
