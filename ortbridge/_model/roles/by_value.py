"""Values that come from a formula. Training leaves none of these regularities, and nor does a random start."""

from __future__ import annotations

import math
from collections.abc import Callable

import ml_dtypes
import numpy as np

# Those of Gelu's approximations, and Selu's.
_ACTIVATION_CONSTANTS = (
    0.044715,
    0.044715 * math.sqrt(2 / math.pi),
    1.702,
    1.05070098736,
    1.67326324235,
    1.75809934085,
)
_UNITS = (math.pi, 1 / math.pi, math.log(2), math.log(10), 1 / math.log(2), 1 / math.log(10))
_LARGEST_WHOLE = 2**14
_LUMA = ((0.299, 0.587, 0.114), (0.2126, 0.7152, 0.0722), (0.2125, 0.7154, 0.0721))

# Learned weights fail on their first filters, which spares a look at the rest.
_FIRST_FILTERS = (4, 16, 64)


def is_circle(cosines: np.ndarray, sines: np.ndarray) -> bool:
    radius = float(cosines.flat[0])  # not 1 in models with a stretched context
    if radius <= 0 or abs(float(sines.max())) > 1.01 * radius or (cosines == radius).all():
        return False
    return bool(np.allclose(np.hypot(cosines, sines, dtype=np.float32), radius, rtol=1e-2, atol=0))


def is_mask(array: np.ndarray) -> bool:
    """Attention masks: values that stand for minus infinity, or one value above a diagonal and one below."""
    lowest = array.min()
    if lowest <= -min(1e30, float(np.finfo(np.float16).max) if array.itemsize == 2 else 1e30):
        return True
    # Beside nothing but zeros, much less will do: Swin has -100, and older transformers -10,000.
    if lowest <= -100 and array.max() == 0 and ((array == 0) | (array == lowest)).all():
        return True
    square = array.squeeze()
    if square.ndim != 2 or len(square) != len(square.T) or len(square) < 3 or square[0, -1] == square[-1, 0]:
        return False
    return any(
        np.array_equal(square, np.where(np.tri(len(square), k=k, dtype=bool), square[-1, 0], square[0, -1]))
        for k in (0, -1)
    )


def is_filled(array: np.ndarray) -> bool:
    return bool(array.flat[0] == array.flat[-1] and (array == array.flat[0]).all())


def has_equal_rows(array: np.ndarray) -> bool:
    return array.ndim > 1 and len(array) > 1 and bool((array == array[0]).all())


def is_fresh(array: np.ndarray) -> bool:
    """As layers start: all ones, all zeros, or all one small number."""
    return array.size > 1 and 0 <= float(array.flat[0]) <= 1 and is_filled(array)


def is_formula(number: np.ndarray) -> bool:
    """Whether a programmer would write this: a whole number, its inverse or root, a power of ten, 2π, log 10..."""
    x, tolerance = abs(float(number.item())), 2 * max(float(ml_dtypes.finfo(number.dtype).eps), 1.2e-7)
    if not 1e-12 < x < 1e12:
        return True

    def is_whole(y: float, power: int = 1) -> bool:
        return 0.5 < y <= _LARGEST_WHOLE and abs(y - round(y)) <= min(abs(power) * tolerance * y, 0.02)

    leading = x / 10 ** math.floor(math.log10(x) + 1e-3)
    return (
        is_whole(4 * x)
        or x.is_integer()
        or (is_whole(leading) and (x < 0.01 or round(leading) == 1))
        or any(is_whole(x**power, power) for power in (-1, 2, -2, -4))
        or any(is_whole((x / unit) ** power, power) for unit in _UNITS for power in (1, -1) if 0.004 < x < 200)
        or any(math.isclose(x * x, square, rel_tol=1e-4) for square in (2 / math.pi, 0.5 / math.pi, 2 * math.pi))
        or any(math.isclose(x, known, rel_tol=max(tolerance, 1e-5)) for known in _ACTIVATION_CONSTANTS)
    )


def is_short(number: np.ndarray) -> bool:
    """Whether it has at most four significant digits, as typed numbers do."""
    return bool(np.asarray(float(f"{float(number.item()):.4g}")).astype(number.dtype) == number)


def is_ramp(array: np.ndarray) -> bool:
    if array.size < 3 or array.size != max(array.shape):
        return False
    steps = np.diff(array.ravel().astype(np.float64))
    return bool(steps[0] and np.allclose(steps, steps[0], rtol=1e-2, atol=0))


def is_round(array: np.ndarray) -> bool:
    """Whole numbers and halves, as counts of pixels are."""
    if array.size < 4 or not (2 * float(array.flat[-1])).is_integer():
        return False
    doubled = 2 * array.astype(np.float64)
    return bool((doubled == doubled.round()).all() and np.abs(doubled).max() >= 3)


def is_repetitive(array: np.ndarray) -> bool:
    """A few values many times over, as in a grid of boxes."""
    return array.size >= 16 and 1 < len(np.unique(array)) <= array.size // 4


def is_luma(array: np.ndarray) -> bool:
    """Whether it holds the shares of red, green and blue in brightness, as a colour conversion does."""
    if array.size not in (3, 9, 12):
        return False
    return any(all(np.isclose(array.astype(np.float32), share, atol=1e-3).any() for share in luma) for luma in _LUMA)


def is_diagonal(array: np.ndarray) -> bool:
    square = array.squeeze()
    if square.ndim != 2 or len(square) != len(square.T) or square[0, -1]:
        return False
    return bool(np.count_nonzero(square) == np.count_nonzero(square.diagonal()) == len(square))


def is_window(array: np.ndarray) -> bool:
    """A symmetric hump, such as Hann's."""
    if array.size < 8 or array.size != max(array.shape) or is_filled(array):
        return False
    row = array.reshape(1, -1)
    return _all(row, _are_symmetric) and bool(_are_humps(row.astype(np.float32)).all())


def is_designed_filter(kernel: np.ndarray) -> bool:
    """Whether a convolution applies one symmetric filter to each channel: a blur, a low pass, an edge detector."""
    if kernel.ndim < 3 or (taps := math.prod(kernel.shape[2:])) < 2:
        return False
    filters = kernel.reshape(-1, taps)
    if kernel.shape[1] > 1:
        if kernel.shape[0] != kernel.shape[1] or kernel[0, 1].any():
            return False
        filters = filters[filters.any(axis=1)]
    if is_filled(kernel):  # a box blur, or else a fresh layer
        return kernel.shape[1] == 1 and math.isclose(float(kernel.flat[0]) * taps, 1, rel_tol=1e-2)
    # A single tap is the identity, which is also a way to start a layer.
    return _all(filters, _are_symmetric) and bool((np.count_nonzero(filters, axis=1) > 1).all())


def is_basis(array: np.ndarray) -> bool:
    """Whether the rows or columns are waves in order of frequency (Fourier, cosine, constant-Q), or mel bands."""
    squeezed = array.squeeze()
    if squeezed.ndim != 2 or min(squeezed.shape) < 4 or max(squeezed.shape) < 8:
        return False
    return any(
        _are_waves(filters) or _are_bands(filters) for filters in (squeezed, squeezed.T) if filters.shape[1] >= 8
    )


def _all(filters: np.ndarray, test: Callable[[np.ndarray], np.ndarray]) -> bool:
    if not len(filters):
        return False
    with np.errstate(all="ignore"):
        return all(test(filters[:count].astype(np.float32)).all() for count in (*_FIRST_FILTERS, None))


def _are_symmetric(filters: np.ndarray) -> np.ndarray:
    """Even or odd about the middle; a periodic window has one more sample at its start."""
    tolerance = 1e-4 * np.abs(filters).max()
    parts = (filters, filters[:, 1:]) if filters.shape[1] >= 8 else (filters,)
    matches = [np.abs(part - sign * part[:, ::-1]).max(axis=1) <= tolerance for part in parts for sign in (1, -1)]
    return np.logical_or.reduce(matches)


def _are_humps(filters: np.ndarray) -> np.ndarray:
    steps, tolerance = np.diff(filters, axis=1), 1e-6 * filters.max()
    has_fallen = np.logical_or.accumulate(steps < -tolerance, axis=1)
    return (filters.min(axis=1) >= -tolerance) & ~(has_fallen & (steps > tolerance)).any(axis=1)


def _spectra(filters: np.ndarray) -> np.ndarray:
    return np.abs(np.fft.rfft(filters.astype(np.float32), axis=1))


def _have_one_frequency(filters: np.ndarray) -> np.ndarray:
    spectra = _spectra(filters)
    peaks = spectra.max(axis=1)
    is_silent = peaks <= 1e-5 * peaks.max()  # the sine of frequency zero
    return is_silent | (np.sort(spectra, axis=1)[:, spectra.shape[1] // 2] < 0.1 * peaks)


def _are_waves(filters: np.ndarray) -> bool:
    # With few samples or no window, a wave leaks all over its spectrum; then its symmetry tells.
    if not _all(filters, lambda rows: _have_one_frequency(rows) | _are_symmetric(rows)):
        return False
    spectra = _spectra(filters)
    return _are_ordered(spectra[spectra.max(axis=1) > 1e-5 * spectra.max()].argmax(axis=1))


def _are_bands(filters: np.ndarray) -> bool:
    if len(filters) >= filters.shape[1] or filters[0, -1] or not _all(filters, _are_humps):
        return False
    widths = np.count_nonzero(filters, axis=1)
    return bool(widths.max() > 1 and _are_ordered(filters[widths > 0].argmax(axis=1)))


def _are_ordered(peaks: np.ndarray) -> bool:
    """Rising or falling, in one run or in two: the cosines, then the sines. A full Fourier matrix rises and falls."""
    steps = np.sign(np.diff(peaks))
    steps = steps[steps != 0]
    turns = np.count_nonzero(np.diff(steps))
    return bool(len(steps) >= 3 + 2 * turns and turns <= 3)
