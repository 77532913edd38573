"""Measures what runs do: periods, spectra, exponents, regimes, sharpness and the rate to use."""

from optax_ada.dynamics.chains import diagnose_chain
from optax_ada.dynamics.curvature import sharpness, with_sharpness
from optax_ada.dynamics.diagnosis import diagnose
from optax_ada.dynamics.edges import boundaries
from optax_ada.dynamics.exponents import lyapunov
from optax_ada.dynamics.intervals import blocks
from optax_ada.dynamics.periods import period
from optax_ada.dynamics.spectra import spectrum
from optax_ada.dynamics.suggestion import Suggestion, suggest_learning_rate

__all__ = [
    "Suggestion",
    "blocks",
    "boundaries",
    "diagnose",
    "diagnose_chain",
    "lyapunov",
    "period",
    "sharpness",
    "spectrum",
    "suggest_learning_rate",
    "with_sharpness",
]
