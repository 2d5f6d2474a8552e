"""Operands and the graph of calls that have been recorded but not yet run."""
