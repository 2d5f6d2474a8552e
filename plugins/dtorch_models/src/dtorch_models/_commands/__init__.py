"""The commands `dtorch generate` and `dtorch plan`."""
