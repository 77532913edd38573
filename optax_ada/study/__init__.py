"""The experiment of the paper "The AMSGrad optimization method in multilayer neural networks"."""

from optax_ada.study._experiment import paper_rates, paper_sweep
from optax_ada.study._glyphs import digits
from optax_ada.study._neuron import cascade, neuron
from optax_ada.study._quadratic_map import error_map, fixed_points, multipliers
from optax_ada.study._systems import as_printed, reconstructed, training

__all__ = [
    "as_printed",
    "cascade",
    "digits",
    "error_map",
    "fixed_points",
    "multipliers",
    "neuron",
    "paper_rates",
    "paper_sweep",
    "reconstructed",
    "training",
]
