"""AdaDelta and AMSGrad as Optax transformations.

The tools for studying them are imported on request, since they load xarray and matplotlib:
``from optax_ada import dynamics, plot, study, sweeps``.
"""

from optax_ada._optimizers.adadelta import ScaleByAdaDeltaState, adadelta, scale_by_adadelta
from optax_ada._optimizers.amsgrad import ScaleByAmsgradState, amsgrad, scale_by_amsgrad
from optax_ada._optimizers.compensation import CompensatedState, compensated
from optax_ada._optimizers.from_optax import from_optax
from optax_ada._optimizers.from_torch import from_torch

__all__ = [
    "CompensatedState",
    "ScaleByAdaDeltaState",
    "ScaleByAmsgradState",
    "adadelta",
    "amsgrad",
    "compensated",
    "from_optax",
    "from_torch",
    "scale_by_adadelta",
    "scale_by_amsgrad",
]
