"""Execution: batching the graph, the executors, and running Programs on devices."""
