"""Distributing parameters and buffers in place: at `parallelize`, and when they enter the model later."""
