"""Runs a system, such as a training run, over a grid of hyper-parameters."""

from optax_ada.sweeps.minibatches import batch_indices
from optax_ada.sweeps.model_training import TrainingState, training
from optax_ada.sweeps.running import final_state, sweep
from optax_ada.sweeps.system import System, iterated_map

__all__ = [
    "System",
    "TrainingState",
    "batch_indices",
    "final_state",
    "iterated_map",
    "sweep",
    "training",
]
