"""Scaled dot-product attention: as one call in inference, and with a backward operator in training."""
