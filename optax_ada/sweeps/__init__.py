"""Runs a system, such as a training run, over a grid of hyper-parameters."""

from optax_ada._engine import matmul_precision as matmul_precision
from optax_ada.sweeps._arrays import as_jax as as_jax
from optax_ada.sweeps._axes import static
from optax_ada.sweeps._counts import checked_span as checked_span
from optax_ada.sweeps._counts import whole_number as whole_number
from optax_ada.sweeps._evaluation import in_batches
from optax_ada.sweeps._grid import Grid as Grid
from optax_ada.sweeps._grid import GridLike as GridLike
from optax_ada.sweeps._measuring import Measured as Measured
from optax_ada.sweeps._measuring import Probe as Probe
from optax_ada.sweeps._measuring import Run as Run
from optax_ada.sweeps._measuring import measure as measure
from optax_ada.sweeps._metric import default_metric as default_metric
from optax_ada.sweeps._metric import higher_is_better as higher_is_better
from optax_ada.sweeps._metric import refuse_an_accuracy as refuse_an_accuracy
from optax_ada.sweeps._own_step import from_step
from optax_ada.sweeps._results import Folder as Folder
from optax_ada.sweeps._running import final_state, sweep
from optax_ada.sweeps._shuffling import batch_indices
from optax_ada.sweeps._system import System, iterated_map
from optax_ada.sweeps._system import name_of as name_of
from optax_ada.sweeps._training import TrainingState, training
from optax_ada.sweeps._tuning import Tuning, tune

# The names that are imported but not listed here serve the rest of the package.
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
