"""Layers, losses and optimiser steps of `torch.nn` and `torch.optim`."""
