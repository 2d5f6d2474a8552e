"""Dispatch: from a torch call on a `dt.Tensor` to nodes of the graph."""
