"""Saving and resuming a distributed model with other libraries. Calls for a plain model are passed on."""
