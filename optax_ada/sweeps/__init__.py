"""Runs a system, such as a training run, over a grid of hyper-parameters."""

from optax_ada.sweeps._direction import higher_is_better as higher_is_better
from optax_ada.sweeps.grid import whole_number as whole_number
from optax_ada.sweeps.minibatches import batch_indices
from optax_ada.sweeps.model_training import TrainingState, training
from optax_ada.sweeps.model_training import TrainingSystem as TrainingSystem
from optax_ada.sweeps.running import final_state, sweep
from optax_ada.sweeps.system import System, iterated_map
from optax_ada.sweeps.system import as_jax as as_jax
from optax_ada.sweeps.system import name_of as name_of

__all__ = [
    "System",
    "TrainingState",
    "batch_indices",
    "final_state",
    "iterated_map",
    "sweep",
    "training",
]
