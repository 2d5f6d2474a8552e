"""Operators that make each element by itself: arithmetic, copies, casts and random fills."""
