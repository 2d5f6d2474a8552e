"""The process's one runtime, with its cache of inference and the redistributions that it records."""
