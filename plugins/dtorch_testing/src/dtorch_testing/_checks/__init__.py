"""The checks of one call, a module for each kind. They draw nothing."""
