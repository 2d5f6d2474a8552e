"""Running recorded calls on devices."""
