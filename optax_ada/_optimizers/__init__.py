"""The update rules and what they share. Imports nothing else of this package."""

from optax_ada._optimizers import hyperparameters
from optax_ada._optimizers.adadelta import ScaleByAdaDeltaState, adadelta, scale_by_adadelta
from optax_ada._optimizers.amsgrad import ScaleByAmsgradState, amsgrad, scale_by_amsgrad
from optax_ada._optimizers.compensation import CompensatedState, compensated
from optax_ada._optimizers.porting import from_optax, from_torch
from optax_ada._optimizers.storage import unpacked

__all__ = [
    "CompensatedState",
    "ScaleByAdaDeltaState",
    "ScaleByAmsgradState",
    "adadelta",
    "amsgrad",
    "compensated",
    "from_optax",
    "from_torch",
    "hyperparameters",
    "scale_by_adadelta",
    "scale_by_amsgrad",
    "unpacked",
]
