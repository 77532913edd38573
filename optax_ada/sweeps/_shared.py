"""What `dynamics`, `plot` and `study` use of `sweeps`, beside its public names."""

from optax_ada._engine import matmul_precision
from optax_ada.sweeps._arrays import as_jax
from optax_ada.sweeps._counts import checked_span, whole_number
from optax_ada.sweeps._grid import Grid, GridLike
from optax_ada.sweeps._measuring import Measured, Probe, Run, measure
from optax_ada.sweeps._metric import default_metric, higher_is_better, refuse_an_accuracy
from optax_ada.sweeps._results import Folder
from optax_ada.sweeps._system import name_of

__all__ = [
    "Folder",
    "Grid",
    "GridLike",
    "Measured",
    "Probe",
    "Run",
    "as_jax",
    "checked_span",
    "default_metric",
    "higher_is_better",
    "matmul_precision",
    "measure",
    "name_of",
    "refuse_an_accuracy",
    "whole_number",
]
