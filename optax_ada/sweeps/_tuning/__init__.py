"""Searches for the best point, by quasi-random trials, successive halving and later rounds.

A *trial* is one point, run with each seed. A *round* is some trials that start together. They
climb *rungs*: at the end of each, the worse ones are stopped.
"""

from optax_ada.sweeps._tuning.api import tune
from optax_ada.sweeps._tuning.result import Tuning

__all__ = ["Tuning", "tune"]
