"""The process's one runtime: its life cycle, its cache of inference, and its data movement."""
