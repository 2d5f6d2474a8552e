"""The data plane: how the pieces of a collective pass from worker to worker."""
