"""Keeps one copy of each large array that traced functions read, however many traces hold it."""

import hashlib
import math
import weakref
from collections.abc import Hashable

import jax
import numpy as np

LARGE_BYTES = 2**16
"""Smaller arrays are simply copied."""

# XLA's CPU back end reads an array in place if it starts at a multiple of this many bytes.
_ALIGNMENT = 64

_frozen: "weakref.WeakValueDictionary[Hashable, np.ndarray]" = weakref.WeakValueDictionary()
_placed: "weakref.WeakValueDictionary[Hashable, jax.Array]" = weakref.WeakValueDictionary()


def frozen(array: np.ndarray) -> np.ndarray:
    """A copy that later changes to `array` do not reach. Equal large arrays share their copy."""
    if array.nbytes < LARGE_BYTES:
        return np.array(array)
    array = np.ascontiguousarray(array)
    if (same := _frozen.get(_address(array))) is not None:
        return same
    content = array.dtype, array.shape, hashlib.sha256(array.view(np.uint8).data).digest()
    if (copy := _frozen.get(content)) is None:
        copy = aligned_empty(array.shape, array.dtype)
        copy[...] = array
        copy.flags.writeable = False
        _frozen[content] = _frozen[_address(copy)] = copy
    return copy


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    memory = np.empty(math.prod(shape) * dtype.itemsize + _ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % _ALIGNMENT)


def on_device(array: np.ndarray | jax.Array, device: jax.Device) -> jax.Array:
    """`array` on `device`, sent only once. It is known by its id, so keep it as long as this."""
    if (placed := _placed.get((id(array), device))) is None:
        placed = _placed[id(array), device] = jax.device_put(array, device)
    return placed


def _address(array: np.ndarray) -> Hashable:
    return array.dtype, array.shape, array.ctypes.data
