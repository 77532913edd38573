"""Runs a system, such as a training run, over a grid of hyper-parameters."""

from optax_ada.sweeps._axes import static
from optax_ada.sweeps._evaluation import in_batches
from optax_ada.sweeps._own_step import from_step
from optax_ada.sweeps._running import final_state, sweep
from optax_ada.sweeps._shuffling import batch_indices
from optax_ada.sweeps._system import System, iterated_map
from optax_ada.sweeps._training import TrainingState, training
from optax_ada.sweeps._tuning import Tuning, tune

__all__ = [
    "System",
    "TrainingState",
    "Tuning",
    "batch_indices",
    "final_state",
    "from_step",
    "in_batches",
    "iterated_map",
    "static",
    "sweep",
    "training",
    "tune",
]
