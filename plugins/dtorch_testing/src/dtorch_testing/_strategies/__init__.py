"""The hypothesis strategies. `dtorch_testing.strategies` has their public names."""
