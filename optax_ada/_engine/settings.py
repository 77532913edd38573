"""JAX's settings and devices, as the engine uses them."""

import contextlib
import re
from collections.abc import Hashable, Iterator

import jax

from optax_ada._engine.limits import cores

# Settings that change no trace. Any other may, so it is part of each trace's key.
_HARMLESS = re.compile(r"(_|^)(log|logging|explain|cache|dump|traceback|guard|default_device)(_|$)")
_first_seen: dict[str, object] = {}


@contextlib.contextmanager
def engine_settings() -> Iterator[None]:
    """Sets aside the caller's settings that concern its own code, and not a sweep's runs."""
    with (
        # Divergence is a result, and moving it to the host is the engine's job.
        jax.debug_nans(False),
        jax.debug_infs(False),
        jax.transfer_guard("allow"),
        jax.disable_jit(False),
        # Each run lives on a single device.
        jax.set_mesh(None),
        jax.default_matmul_precision(matmul_precision()),
    ):
        yield


def matmul_precision() -> str:
    """The user's setting, or else full float32."""
    # By default a GPU rounds float32 products to 10 bits, and that noise would pass for motion.
    return jax.default_matmul_precision.value or "float32"


def trace_settings() -> Hashable:
    """The settings in force. Importing a library can add some, so only changed ones are listed."""
    return frozenset(
        (name, value)
        for name, value in jax.config.values.items()
        if _first_seen.setdefault(name, value) != value and not _HARMLESS.search(name)
    )


def local_devices() -> list[jax.Device]:
    """The device that the user chose with `jax.default_device`, or else all of this process's."""
    chosen = jax.default_device.value
    return [chosen] if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)


def workers() -> list[jax.Device]:
    """The device of each thread: one thread for each device, and on a CPU for each core."""
    devices = local_devices()
    count = max(len(devices), cores()) if devices[0].platform == "cpu" else len(devices)
    return [devices[index % len(devices)] for index in range(count)]


def hardware() -> dict[str, str]:
    """What, besides the versions, decides how results are rounded."""
    return {"device": local_devices()[0].device_kind, "matmul_precision": matmul_precision()}


def memory_of(device: jax.Device) -> int:
    return (device.memory_stats() or {}).get("bytes_limit", 2**33)
