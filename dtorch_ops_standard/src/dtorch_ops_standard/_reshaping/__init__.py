"""Views, slices, concatenation, padding and other operators that only rearrange elements."""
