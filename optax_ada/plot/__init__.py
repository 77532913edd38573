"""Pictures of results. Each function draws on `ax`, or on a new figure, and returns the Axes."""

from optax_ada.plot._basins import basins
from optax_ada.plot._bifurcation import bifurcation
from optax_ada.plot._curves import loss, lyapunov
from optax_ada.plot._explore import explore
from optax_ada.plot._regimes import regime_map
from optax_ada.plot._sharpness import sharpness
from optax_ada.plot._spectra import spectrogram, spectrum
from optax_ada.plot._tuning import tuning

__all__ = [
    "basins",
    "bifurcation",
    "explore",
    "loss",
    "lyapunov",
    "regime_map",
    "sharpness",
    "spectrogram",
    "spectrum",
    "tuning",
]
