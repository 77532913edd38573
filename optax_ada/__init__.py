"""AdaDelta and AMSGrad as Optax transformations.

The tools for studying them are imported on request, since they load xarray and matplotlib:
``from optax_ada import dynamics, plot, study, sweeps``.
"""

from optax_ada._optimizers import (
    CompensatedState,
    ScaleByAdaDeltaState,
    ScaleByAmsgradState,
    adadelta,
    amsgrad,
    compensated,
    from_optax,
    from_torch,
    scale_by_adadelta,
    scale_by_amsgrad,
    unpacked,
)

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
    "unpacked",
]
