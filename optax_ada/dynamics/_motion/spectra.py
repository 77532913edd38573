"""At which frequencies does a series move?"""

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike
from scipy import fft

from optax_ada.dynamics import _series
from optax_ada.sweeps._shared import whole_number

_LISTED_LINES = 8
# Noise exceeds 30 times its median power in one bin of a billion.
_LINE_OVER_FLOOR = 30
_LINE_UNDER_PEAK = 1e-6


def spectrum(values: ArrayLike, dim: str = "step", *, window: int | None = None) -> xr.Dataset:
    """The power spectrum along `dim`, under a Hann window, with its lines.

    It fails on a transient or a drift, which put power at low frequencies, and with `every > 1`
    it folds faster motion onto slower. Chaos in narrow bands has strong lines and a low floor.

    Args:
        values: A variable of a sweep, or an array with the samples along its last axis.
        dim: "step", or the last axis of a warm-started sweep.
        window: Gives a spectrum for each stretch of so many samples, for a spectrogram. `dim`
            then labels the middle of each stretch.

    Returns:
        `power` over `frequency` (cycles per step, or per grid point), which sums to the variance.
        `broadband` is the share of it in the spectrum's floor: near 0 for lines and 1 for white
        noise. `harmonics` counts the lines; `harmonic_frequency` and `harmonic_power` list the
        strongest eight.

    Example:
        >>> from optax_ada import dynamics
        >>> found = dynamics.spectrum([0.0, 1.0, 0.0, -1.0] * 16)
        >>> int(found["harmonics"]), float(found["harmonic_frequency"][0])
        (1, 0.25)
    """
    values = _series.checked(values, dim)
    spacing = _series.stride(values, dim)
    if window is None:
        like = values.isel({dim: 0}, drop=True)
    else:
        window = whole_number("window", window, 4, values.sizes[dim])
        stretches = values.coarsen({dim: window}, boundary="trim")
        like = stretches.reduce(np.any)
        values = stretches.construct({dim: (dim, "sample")})
    frequency = fft.rfftfreq(values.shape[-1], spacing)

    def method(rows: np.ndarray) -> dict[str, np.ndarray]:
        rounding = _series.relative_tolerance(rows.dtype) * abs(rows.astype(float)).max(1)
        density = power(rows.astype(float))
        density[np.ptp(rows.astype(float), axis=1) < rounding] = 0
        return {"power": density, "broadband": broadband(density), **_lines(density, frequency)}

    extra = {"power": "frequency", "harmonic_frequency": "harmonic", "harmonic_power": "harmonic"}
    variables = {
        name: ((*like.dims, extra[name]) if name in extra else like.dims, array)
        for name, array in _series.by_rows(method, values).items()
    }
    return xr.Dataset(variables, {**like.coords, "frequency": frequency}, {"along": dim})


def power(rows: np.ndarray) -> np.ndarray:
    """One-sided spectra along the last axis."""
    count = rows.shape[-1]
    tapered = rows - rows.mean(-1, keepdims=True)
    # This is `signal.periodogram`, with fewer passes and copies. The taper's mean square is 3/8.
    taper = np.sin(np.pi * np.arange(count) / count) ** 2 * np.sqrt(2 / (3 / 8)) / count
    tapered *= taper.astype(rows.dtype)
    density = abs(fft.rfft(tapered))
    density *= density
    density[..., [0] if count % 2 else [0, -1]] /= 2
    return density


def broadband(density: np.ndarray) -> np.ndarray:
    # In noise, a bin's power is exponentially distributed: its median is ln 2 times its mean.
    mean, median = density.mean(-1), np.sort(density)[..., density.shape[-1] // 2]
    return np.minimum(median / np.log(2) / np.where(mean == 0, 1, mean), 1)


def _lines(density: np.ndarray, frequency: np.ndarray) -> dict[str, np.ndarray]:
    padded = np.pad(density, [(0, 0), (1, 1)], constant_values=((0, 0), (np.inf, 0)))
    least = np.maximum(_LINE_OVER_FLOOR * np.median(density, 1), _LINE_UNDER_PEAK * density.max(1))
    is_line = (density > padded[:, :-2]) & (density >= padded[:, 2:]) & (density > least[:, None])
    strongest = np.argsort(np.where(is_line, -density, 0), axis=1)[:, :_LISTED_LINES]
    listed = np.take_along_axis(is_line, strongest, 1)
    return {
        "harmonics": is_line.sum(1, dtype=np.int32),
        "harmonic_frequency": np.where(listed, frequency[strongest], np.nan),
        "harmonic_power": np.where(listed, np.take_along_axis(density, strongest, 1), np.nan),
    }
