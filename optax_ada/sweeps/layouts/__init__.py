"""Ways to evaluate one run's traced function on a whole chunk of runs.

Each does the traced arithmetic, and differs only in how arrays lie in memory. The function was
traced with its real shapes, so masks and shape-reading optimizers are unaffected.

A layout's `enter` takes an array of shape (chunk, size), or (chunk,) for a scalar, and `leave`
gives one back. In between, `evaluate` calls a function and `spread` broadcasts one flag per run.
"""

from optax_ada.sweeps.layouts.lanes_first import LanesFirst
from optax_ada.sweeps.layouts.lanes_last import LanesLast, suits_lanes_last

__all__ = ["LanesFirst", "LanesLast", "suits_lanes_last"]
