"""Measures what runs do: periods, spectra, exponents, regimes, sharpness and the rate to use."""

from optax_ada.dynamics._chains import diagnose_chain
from optax_ada.dynamics._curvature import sharpness
from optax_ada.dynamics._diagnosis import diagnose
from optax_ada.dynamics._edges import boundaries
from optax_ada.dynamics._eigenpairs import eigenpairs
from optax_ada.dynamics._exponent_spectra import lyapunov_spectrum
from optax_ada.dynamics._exponents import lyapunov
from optax_ada.dynamics._intervals import blocks
from optax_ada.dynamics._monitor import Regime, monitor, regime
from optax_ada.dynamics._periods import period
from optax_ada.dynamics._spectra import spectrum
from optax_ada.dynamics._stability import Stability, stability, with_sharpness
from optax_ada.dynamics._suggestion import Suggestion, suggest_learning_rate

__all__ = [
    "Regime",
    "Stability",
    "Suggestion",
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
