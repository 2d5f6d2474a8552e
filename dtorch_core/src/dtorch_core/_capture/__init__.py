"""`dt.capture`. A call is recorded while it really runs, so one that cannot be replayed is still right."""
