"""Searches for the best point, by quasi-random trials, successive halving and later rounds."""

from optax_ada.sweeps._tuning.result import Tuning
from optax_ada.sweeps._tuning.search import tune

__all__ = ["Tuning", "tune"]
