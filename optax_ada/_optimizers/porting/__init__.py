"""Continues runs that another library began."""

from optax_ada._optimizers.porting.optax_runs import from_optax
from optax_ada._optimizers.porting.torch_runs import from_torch

__all__ = ["from_optax", "from_torch"]
