"""The contract of executors."""
