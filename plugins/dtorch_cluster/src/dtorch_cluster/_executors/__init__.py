"""The controller's side: the executors `processes` and `cluster`."""
