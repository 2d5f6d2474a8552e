"""The side that users touch: tensors, torch dispatch, tracing and the runtime."""
