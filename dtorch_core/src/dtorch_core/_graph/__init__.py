"""Recording: the graph of calls that have not run yet, and the Programs that are made from it."""
