"""Ways to evaluate one run's traced function on a whole chunk of runs.

Each does the traced arithmetic, and differs only in how arrays lie in memory. The function was
traced with its real shapes, so masks and optimizers that read shapes are unaffected.
"""

from optax_ada._engine.layouts.functions import Functions
from optax_ada._engine.layouts.lanes_first import LanesFirst
from optax_ada._engine.layouts.lanes_last import LEAST_VECTOR, LanesLast, suits_lanes_last
from optax_ada._engine.layouts.vmap import Vmap

__all__ = [
    "LEAST_VECTOR",
    "Functions",
    "LanesFirst",
    "LanesLast",
    "Layout",
    "Vmap",
    "choose",
    "suits_lanes_last",
]

Layout = Vmap | LanesFirst | LanesLast


def choose(functions: Functions, platform: str, chunk: int, is_small: bool) -> Layout:
    if platform != "cpu" or not functions.are_plain:
        return Vmap(chunk)
    return LanesLast(chunk) if is_small and chunk >= LEAST_VECTOR else LanesFirst(chunk)
