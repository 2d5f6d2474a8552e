"""The hypothesis strategies that the kit draws from, for use in any `@given` test."""

from dtorch_testing._strategies.calls import calls
from dtorch_testing._strategies.params import params
from dtorch_testing._strategies.placements import distributed_tensors, meshes, placements
from dtorch_testing._strategies.shapes import shapes
from dtorch_testing._strategies.tensors import tensors

__all__ = ["calls", "distributed_tensors", "meshes", "params", "placements", "shapes", "tensors"]
