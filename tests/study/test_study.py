"""The paper's experiment, against reference figures and NumPy loops."""

import functools
import itertools

import jax
import numpy as np
import pytest

import optax_ada
from optax_ada import dynamics, study
from tests.sweeps.support import quiet_sweep


@pytest.fixture(autouse=True)
def _float64():
    with jax.enable_x64():
        yield


def test_digit_zero_is_the_papers():
    rows = ["".join(str(int(pixel)) for pixel in row) for row in study.digits(0)[0]]
    assert rows == [
        "0000111111110000000000000000",
        "1111111111111111111111111111",
        "0000000000000000000000000000",
        "1111100110011001100110011111",
        "1101100110011001100110011111",
        "1111100100011001100110011111",
        "1111100110011001100100011111",
        "1111100110111001100110011111",
    ]


def test_no_two_digits_share_a_sample():
    samples = [tuple(row) for digit in range(10) for row in study.digits(digit)[0][3:]]
    assert len(set(samples)) == 50
    with pytest.raises(ValueError, match="digit must be a whole number from 0 to 9"):
        study.digits(10)


@pytest.mark.parametrize(("convention", "error"), [("paper", 0.050264057), ("optax", 0.303543834)])
def test_training(convention, error):
    system = study.training(functools.partial(optax_ada.amsgrad, convention=convention))
    errors = quiet_sweep(system, {"learning_rate": [1e-3]}, steps=100)["error"][0]
    np.testing.assert_allclose(errors[[0, 99]], [0.612726698823, error], atol=1e-9, rtol=0)


def test_as_printed_equals_a_numpy_loop():
    inputs, targets = study.digits(3)
    generator = np.random.RandomState(2)
    weights = [2 * generator.random_sample((28, width)) - 1 for width in (28, 28, 28, 1)]
    m, v, peak, expected = np.zeros((3, 8, 28)), np.zeros((3, 8, 28)), np.zeros(3), []
    for t in range(60):
        layers = [inputs]
        for matrix in weights:
            layers.append(1 / (1 + np.exp(-layers[-1] @ matrix)))
        delta = (layers[4] - targets) * layers[4] * (1 - layers[4])
        directions = {3: delta}
        for i in (2, 1, 0):
            delta = delta @ weights[i + 1].T * layers[i + 1] * (1 - layers[i + 1])
            m[i] = 0.9 ** (t + 1) * m[i] + (1 - 0.9 ** (t + 1)) * delta
            v[i] = 0.999 * v[i] + 0.001 * delta**2
            peak[i] = max(peak[i], v[i].max())
            directions[i] = m[i] / np.sqrt(peak[i] + 1e-8)
        weights = [w - 1e-3 * layers[i].T @ directions[i] for i, w in enumerate(weights)]
        expected.append((abs(layers[4] - targets).mean(), weights[3].mean()))
    run = quiet_sweep(study.as_printed(digit=3, seed=2), {"learning_rate": [1e-3]}, steps=60)
    np.testing.assert_allclose(np.c_[run["error"][0], run["output_weight"][0]], expected, rtol=1e-9)


def test_reconstructed_from_fresh_weights():
    system = study.reconstructed()
    errors = quiet_sweep(system, {"learning_rate": [1e-5, 1e-4]}, steps=100)["error"][:, 99]
    np.testing.assert_allclose(errors, [0.420971982147, 0.387393454318], atol=1e-11, rtol=0)
    rates = 1e-3 * np.array([0.64, 0.66, 1.6, 1.62, 1.685, 1.78, 3.16])
    report = dynamics.diagnose(
        system, {"learning_rate": rates}, steps=4000, transient=2000, progress=False
    )
    assert report["period"].values.tolist() == [0, 2, 2, 4, 8, 0, 0]
    assert report["regime"].values[[0, -2, -1]].tolist() == ["drifting", "chaotic", "chaotic"]
    np.testing.assert_allclose(report["lyapunov"][-2:], [0.253, 0.594], rtol=0.1)


def test_the_display_transform():
    runs = study.paper_sweep(10, 23_800, progress=False)
    x0 = runs["x0"].values
    np.testing.assert_allclose(x0[[99, 4999, 23799]], [0.097929690, 0.110275131, 0.122605898], 1e-7)
    assert runs["orbit"].shape == (23_800, 27)
    assert runs["orbit"][99, 0] == pytest.approx(1e-5 - x0[99] - x0[99] ** 2)


def test_the_six_major_edges():
    report = dynamics.diagnose_chain(
        study.reconstructed(),
        {"learning_rate": study.paper_rates(26_000)},
        steps=9,
        observable="output_weight",
        tolerance=1e-4,
        progress=False,
    )
    table = dynamics.blocks(report, min_runs=40)

    def row(rate):
        return table[table["start"] <= rate / 1e3].iloc[-1]

    inside = [row(rate) for rate in (1.5, 1.9, 2.085, 2.38, 2.415, 2.5)]
    assert [(block["regime"], block["period"]) for block in inside] == [
        ("periodic", 2),
        ("chaotic", 0),
        ("periodic", 2),
        ("settled", 1),
        ("periodic", 2),
        ("chaotic", 0),
    ]
    sides = ["stop", "stop", "stop", "start", "start", "start"]
    edges = [block[side] * 1e3 for block, side in zip(inside, sides, strict=True)]
    np.testing.assert_allclose(edges, [1.820, 1.918, 2.094, 2.340, 2.410, 2.418], rtol=0.003)


def test_fixed_points_and_multipliers():
    rates = np.array([-0.5, 0, 0.7])
    points, slopes = study.fixed_points(rates), study.multipliers(rates)
    for side, column in itertools.product(range(2), range(3)):
        value, slope = jax.value_and_grad(lambda x, a=rates[column]: a - x - x * x)(
            points[side, column]
        )
        np.testing.assert_allclose(
            [value, slope], [points[side, column], slopes[side, column]], atol=1e-14
        )
    assert (points[0] < points[1]).all()
