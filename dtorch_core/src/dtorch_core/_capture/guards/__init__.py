"""Finding the Python state that some code can reach, and telling when it has changed."""
