"""Measures what runs do: periods, spectra, exponents, regimes, sharpness and the rate to use."""

from optax_ada.dynamics._attractors import attractors
from optax_ada.dynamics._curvature.eigenpairs import eigenpairs
from optax_ada.dynamics._curvature.sharpness import sharpness
from optax_ada.dynamics._curvature.stability import Stability, stability, with_sharpness
from optax_ada.dynamics._exponents.largest import lyapunov
from optax_ada.dynamics._exponents.several import lyapunov_spectrum
from optax_ada.dynamics._motion.chains import diagnose_chain
from optax_ada.dynamics._motion.diagnosis import diagnose
from optax_ada.dynamics._motion.edges import boundaries
from optax_ada.dynamics._motion.intervals import blocks
from optax_ada.dynamics._motion.monitor import Regime, monitor, regime
from optax_ada.dynamics._motion.periods import period
from optax_ada.dynamics._motion.spectra import spectrum
from optax_ada.dynamics._rate import Suggestion, suggest_learning_rate

__all__ = [
    "Regime",
    "Stability",
    "Suggestion",
    "attractors",
    "blocks",
    "boundaries",
    "diagnose",
    "diagnose_chain",
    "eigenpairs",
    "lyapunov",
    "lyapunov_spectrum",
    "monitor",
    "period",
    "regime",
    "sharpness",
    "spectrum",
    "stability",
    "suggest_learning_rate",
    "with_sharpness",
]
