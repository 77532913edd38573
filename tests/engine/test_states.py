"""Keeping states, and continuing from them."""

import chex
import jax
import numpy as np
import optax
import pytest

import optax_ada
from optax_ada import sweeps
from optax_ada._engine import Schedule
from tests.engine.support import run
from tests.sweeps.support import regression


def scheduled(learning_rate, convention):
    decay = optax.cosine_decay_schedule(1.0, 300)
    return optax_ada.amsgrad(lambda t: learning_rate * decay(t), convention=convention)


@pytest.mark.parametrize("chunk", [2, 16])
def test_100_steps_and_200_more_are_300_bit_for_bit(chunk):
    loss, params, data = regression()
    system = sweeps.training(loss, params, scheduled, data=data, batch_size=5)
    grid = {"learning_rate": [0.01, 0.1, 0.7], "convention": ["torch"], "seed": [0, 1]}
    whole = run(system, grid, Schedule(300), keep_at=300, chunk=chunk)
    first = run(system, grid, Schedule(100), keep_at=100, chunk=chunk)
    chosen = [4, 5, 0, 1]
    rest = run(
        system,
        grid | {"learning_rate": [0.7, 0.01]},
        Schedule(300, 100, start=first.states.step),
        start=first.states.take(chosen),
        keep_at=300,
        chunk=chunk,
    )
    joined = np.hstack([first.records["loss"][chosen], rest.records["loss"]])
    np.testing.assert_array_equal(joined, whole.records["loss"][chosen])
    chex.assert_trees_all_equal(rest.states.state(1), whole.states.state(5))


def test_states_come_back_in_the_order_of_the_runs():
    system = sweeps.System(
        lambda k, n: (np.ones(n), jax.random.key(n)), lambda s, t, k, n: ((k * s[0], s[1]), {})
    )
    kept = run(system, {"k": [2.0, 3.0], "n": sweeps.static([1, 2])}, Schedule(5), keep_at=2).states
    assert [kept.state(run)[0].tolist() for run in range(4)] == [[4], [4, 4], [9], [9, 9]]
    assert kept.state(1)[1] == jax.random.key(2)


def test_a_divergence_keeps_its_step_when_the_run_continues():
    growth, grid = sweeps.iterated_map(lambda x, k: k * x, 1.0), {"k": [2.0**64, 2.0**16, 1]}
    first = run(growth, grid, Schedule(4), keep_at=4)
    rest = run(growth, grid, Schedule(12, 4, start=4), start=first.states)
    assert rest.diverged_at.tolist() == [2, 8, -1]
