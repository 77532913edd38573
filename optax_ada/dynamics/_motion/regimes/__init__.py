"""Names a run's regime: recorded steps give evidence, and the first rule that holds decides."""

from optax_ada.dynamics._motion.regimes.evidence import LEAST_STEPS, Evidence, Steps, gather
from optax_ada.dynamics._motion.regimes.rules import (
    DIVERGED,
    HELD,
    NEAR_CYCLE,
    RULES,
    Verdicts,
    judge,
)

__all__ = [
    "DIVERGED",
    "HELD",
    "LEAST_STEPS",
    "NEAR_CYCLE",
    "RULES",
    "Evidence",
    "Steps",
    "Verdicts",
    "gather",
    "judge",
]
