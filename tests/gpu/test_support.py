"""The reader of compiled programs sees what the other tests rule out."""

import jax
import jax.numpy as jnp
import pytest

from tests.gpu.support import compile_for_h100

X = jax.ShapeDtypeStruct((64, 1024), jnp.float32)
SIZE = 64 * 1024


def test_kernels_bytes_and_temporaries():
    def twice(x):
        return jnp.cos(jax.lax.optimization_barrier(jnp.sin(x))).astype(jnp.bfloat16)

    report = compile_for_h100(twice, X)
    assert [(each.size, each.bytes_moved / SIZE) for each in report.entry.kernels] == [
        (SIZE, 8),
        (SIZE, 6),
    ]
    assert report.temporary_bytes == pytest.approx(4 * SIZE, abs=1024)
    assert report.total_bytes == pytest.approx(10 * SIZE, abs=1024)


@pytest.mark.parametrize(
    ("step", "trips", "waits"),
    [
        (jnp.sin, [7], False),
        (lambda x: jax.lax.cond(x[0, 0] > 0, jnp.sort, jnp.sin, x), [7], True),
        (lambda x: jax.lax.while_loop(lambda x: x[0, 0] > 0, jnp.sin, x), [7, None], True),
    ],
)
def test_loops_and_branches(step, trips, waits):
    report = compile_for_h100(lambda x: jax.lax.fori_loop(0, 7, lambda _, x: step(x), x), X)
    assert [loop.trips for loop in report.entry.all_loops()] == trips
    assert report.waits_for_host == waits
