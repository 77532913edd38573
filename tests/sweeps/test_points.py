"""Tables, static axes, and where each name goes."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
import xarray as xr

import optax_ada
from optax_ada import sweeps
from tests.sweeps.support import by_hand, counted_compiles, logistic, quiet_sweep, regression

SUM = sweeps.System(
    lambda a, b, name="", c=0: a + 10.0 * b + 100 * len(name) + 1000 * c,
    lambda x, t, **point: (x, {"x": x}),
)
ROWS = [
    {"a": 1, "b": 0.5, "name": "x"},
    {"name": "yy", "b": 2, "a": 3},
    {"a": 5, "b": 1, "name": "x"},
]


@pytest.mark.parametrize("table", [ROWS, pd.DataFrame(ROWS)], ids=["dicts", "frame"])
def test_a_table_is_one_axis(table):
    alone = quiet_sweep(SUM, table, steps=1)
    assert alone["x"].dims == ("trial", "step")
    assert alone["x"][:, 0].values.tolist() == [106, 223, 115]
    assert alone.sel(trial=1)["name"] == "yy" and alone["b"].dims == ("trial",)
    beside = quiet_sweep(SUM, {"c": [0, 2], "rows": table}, steps=1)
    assert beside["x"].dims == ("c", "rows", "step")
    assert beside["x"][1, :, 0].values.tolist() == [2106, 2223, 2115]


def test_a_frame_keeps_its_labels():
    runs = quiet_sweep(SUM, pd.DataFrame(ROWS).iloc[[2, 0]], steps=1)
    assert runs["x"].sel(trial=2) == 115


def test_only_a_tables_own_rows_are_checked():
    def check(a, b):
        assert a < b

    system = sweeps.System(SUM.init, SUM.step, check=check)
    rows = [{"a": 1, "b": 9}, {"a": 2, "b": 3}, {"a": 7, "b": 8}]
    assert quiet_sweep(system, rows, steps=1)["x"].size == 3
    with pytest.raises(AssertionError):
        quiet_sweep(system, [*rows, {"a": 8, "b": 5}], steps=1)


def test_python_values_arrive_as_they_are_with_one_program_each():
    got = []

    def step(x, t, kind, k):
        got.append(kind)
        return x, {"x": k * x}

    kinds = [
        "a",
        None,
        (0.9, 0.99),
        [1, 2],
        1,
        1.0,
        optax.sgd,
        functools.partial(optax.sgd, momentum=0.9),
    ]
    system = sweeps.System(lambda kind, k: 1.0, step)
    with counted_compiles() as compiles:
        runs = quiet_sweep(system, {"k": [1, 2], "kind": [*kinds, "a"]}, steps=1)
    assert list(map(repr, got)) == list(map(repr, [*kinds[:3], (1, 2), *kinds[4:]]))
    assert len(compiles) == len(kinds)
    assert runs["kind"].values.tolist() == [
        *["a", "None", "(0.9, 0.99)", "(1, 2)", "1", "1.0", "sgd", "sgd(momentum=0.9)", "a"]
    ]
    assert runs["x"].sel(kind="None")[:, 0].values.tolist() == [1, 2]


def test_a_static_integer_has_pythons_arithmetic():
    system = sweeps.System(lambda k: 10**-k * 1.0, lambda x, t, k: (x, {"x": x}))
    runs = quiet_sweep(system, {"k": sweeps.static(np.arange(1, 3))}, steps=1)
    np.testing.assert_allclose(runs["x"].sel(k=2), 0.01)
    assert sweeps.final_state(system, {"k": sweeps.static(1)}, steps=1) == np.float32(0.1)


def test_a_flag_that_python_branches_on_needs_no_mark():
    system = sweeps.training(jnp.square, 1.0, functools.partial(optax.sgd, momentum=0.5))
    runs = quiet_sweep(system, {"nesterov": [False, True], "learning_rate": [0.25]}, steps=2)
    assert runs["loss"][:, 0, 1].values.tolist() == [0.25, 0.0625]


def test_each_name_reaches_the_functions_that_take_it():
    _, _, data = regression()

    def start(key, width):
        return jax.random.normal(key, (3, width)), jnp.ones((width, 2))

    def loss(params, batch, smoothing=0.0, b1=0.0):
        return (
            jnp.mean((jnp.tanh(batch[0] @ params[0]) @ params[1] - (1 - smoothing) * batch[1]) ** 2)
            + b1
        )

    def optimizer(learning_rate, betas, b1=0.0, **rest):
        return optax_ada.amsgrad(learning_rate, *betas, **rest)

    observe = {"seen": lambda params, learning_rate, smoothing=9: learning_rate + smoothing}
    system = sweeps.training(loss, start, optimizer, data=data, observe=observe)
    grid = {
        "width": sweeps.static([2, 5]),
        "batch_size": [4],
        "betas": [(0.5, 0.9)],
        "convention": ["torch"],
        "b1": [7.0],
        "seed": [3],
        "smoothing": [0.0, 0.25],
        "learning_rate": [0.1],
    }
    run = quiet_sweep(system, grid, steps=4).sel(width=5, smoothing=0.25).squeeze()
    batches = [
        jax.tree.map(lambda x, t=t: x[sweeps.batch_indices(12, 4, t, 3)], data) for t in range(4)
    ]
    expected, _ = by_hand(
        functools.partial(loss, smoothing=0.25),
        start(jax.random.key(3), 5),
        optax_ada.amsgrad(0.1, 0.5, 0.9, convention="torch"),
        batches,
    )
    np.testing.assert_allclose(run["loss"], expected, rtol=1e-4)
    np.testing.assert_allclose(run["seen"], 0.35)


def test_a_warm_start_runs_beside_a_static_axis():
    system = sweeps.iterated_map(lambda x, name, k: x + k * len(name), 0.0)
    runs = quiet_sweep(system, {"name": ["a", "bb"], "k": [1, 2, 3]}, steps=1, warm_start=True)
    assert runs["x"][..., 0].values.tolist() == [[0, 1, 3], [0, 2, 6]]
    with pytest.raises(ValueError, match="Put an axis of traced numbers last"):
        quiet_sweep(system, {"k": [1], "name": ["a", "bb"]}, steps=1, warm_start=True)


def test_values_that_float32_merges_by_chance_or_by_design_are_fine():
    rates = np.r_[np.linspace(0, 0.3, 4), 0.1 + 0.2, 0.3]
    assert quiet_sweep(logistic(), {"r": rates}, steps=1)["x"].size == 6
    random = np.random.default_rng(0).uniform(3, 4, 20_000)
    assert (
        len(np.unique(np.float32(random)))
        < quiet_sweep(logistic(), {"r": random}, steps=1)["x"].size
    )
    with jax.enable_x64():
        zoom = quiet_sweep(logistic(), {"r": np.linspace(3.9, 3.9 + 1e-6, 500)}, steps=2)
    assert len(np.unique(zoom["x"][:, 1])) == 500


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        ([{"a": 1, "b": 2}, {"a": 1}], "row 1 is {'a': 1}"),
        (pd.DataFrame([{"a": 1, "b": 2}, {"a": 1}]), "'b' must hold values that are finite"),
        (pd.DataFrame([{"a": 1, "b": 2, "name": "x"}, {"a": 1, "b": 2}]), "'name' has a missing"),
        ({"trial": ROWS, "a": [1]}, "has 'a' twice"),
        ({"a": [1], "b": [1], "name": "text"}, "Put a single value in a list"),
        ({"a": [1], "b": [1], "name": sweeps.static([{"x": 1}])}, "holds a dict"),
        ([{}], "no columns"),
    ],
)
def test_a_bad_grid_is_named(grid, message):
    with pytest.raises((TypeError, ValueError), match=message):
        quiet_sweep(SUM, grid, steps=1)


def test_static_values_must_observe_the_same_shapes():
    system = sweeps.System(lambda n: jnp.ones(n), lambda x, t, n: (x, {"x": x}))
    with pytest.raises(
        ValueError, match=r"'x' is of shape \(1, 2\) at {'n': 2}, but .* at {'n': 3}"
    ):
        quiet_sweep(system, {"n": sweeps.static([2, 3])}, steps=1)


def test_types_that_differ_between_programs_are_joined():
    system = sweeps.System(lambda v: 0.0, lambda x, t, v: (x, {"v2": v[0]}))
    runs = quiet_sweep(system, {"v": [(1,), (0.5,)]}, steps=1)
    xr.testing.assert_equal(runs["v2"][:, 0], runs["v2"][:, 0].copy(data=[1, 0.5]))


def test_an_optimizers_kwargs_get_the_names_that_no_other_function_has():
    def optimizer(learning_rate, batch_size=1, **rest):
        return optax.sgd(learning_rate * batch_size, **rest)

    observe = {"seen": lambda w, momentum=0.0: momentum}
    system = sweeps.training(
        lambda w, batch, offset=0.0: w + offset, 0.0, optimizer, data=np.ones(4), observe=observe
    )
    grid = {"learning_rate": [1], "batch_size": [2], "momentum": [0.5], "offset": [9]}
    run = quiet_sweep(system, grid, steps=3).squeeze()
    assert run["loss"].values.tolist() == [9, 7, 4] and run["seen"][0] == 0.5
    with pytest.raises(TypeError, match="unexpected keyword argument 'typo'"):
        quiet_sweep(system, grid | {"typo": [1]}, steps=3)


def test_a_function_is_not_called_again_after_its_own_error():
    calls = []

    def optimizer(learning_rate, **rest):
        calls.append(rest)
        raise TypeError("got an unexpected keyword argument 'b1' from a Tracer")

    system = sweeps.training(lambda w, b1=0.0: w, jax.random.normal, optimizer)
    with pytest.raises(TypeError, match="from a Tracer"):
        quiet_sweep(system, {"learning_rate": [0.1], "b1": [0.5], "seed": [0]}, steps=1)
    assert len(calls) == 1


@pytest.mark.parametrize(
    "system",
    [
        sweeps.training(jnp.square, 1.0, optax.sgd),
        sweeps.from_step(lambda learning_rate: 1.0, lambda x: (x, x)),
        sweeps.System(lambda learning_rate: 1.0, lambda x, t, **point: (x, {})),
        sweeps.iterated_map(lambda x, learning_rate: x, 1.0),
    ],
)
def test_a_typo_is_named_near_the_call(system):
    with pytest.raises(TypeError, match="Did you mean 'learning_rate'") as caught:
        sweeps.sweep(system, {"learnig_rate": [0.1]}, steps=1)
    assert len(caught.traceback.filter(caught)) <= 3
    assert "0x" not in repr(system) and system.description in repr(system)


def test_a_random_table_is_judged_by_whole_rows():
    narrow = np.linspace(3.9, 3.9 + 1e-6, 50)
    assert quiet_sweep(SUM, pd.DataFrame({"a": narrow, "b": np.arange(50) % 25}), steps=1)
    with pytest.raises(ValueError, match="enable_x64"):
        quiet_sweep(SUM, pd.DataFrame({"a": narrow, "b": 1.0}), steps=1)
    with pytest.raises(ValueError, match="enable_x64"):
        quiet_sweep(logistic(), {"r": np.linspace(3.9, 3.9 + 1e-4, 440)}, steps=1)


def test_a_single_point_needs_no_marks():
    system = sweeps.System(lambda n, k: jnp.ones(n), lambda x, t, n, k: (k * x, {}))
    assert sweeps.final_state(system, {"n": 2, "k": 3.0}, steps=2).tolist() == [9, 9]


def test_the_coordinates_of_a_result_can_be_swept_again():
    runs = quiet_sweep(SUM, {"a": [1, 2], "b": [0.5], "name": ["x", "yy"]}, steps=1)
    grid = {"a": runs["a"], "b": [runs["b"][0]], "name": runs["name"]}
    xr.testing.assert_identical(quiet_sweep(SUM, grid, steps=1), runs)
    assert sweeps.final_state(SUM, {name: runs[name][-1] for name in grid}, steps=1) == 207


@pytest.mark.parametrize(
    ("axis", "message"),
    [
        ([1.0, 1e-50], "1e-50, which is 0 in float32"),
        (np.float32([1e-40]), "which is 0 in float32"),
        (np.ma.masked_less([1.0, 2.0], 2), "masked values"),
        (list(np.ma.masked_less([1.0, 2.0], 2)), "masked values"),
        (sweeps.static(np.ma.masked_less([1, 2], 2)), "masked values"),
    ],
)
def test_a_value_that_would_change_on_its_way_is_refused(axis, message):
    with pytest.raises(ValueError, match=message):
        quiet_sweep(logistic(), {"r": axis}, steps=1)


def test_functions_of_one_name_are_labelled_by_their_packages():
    system = sweeps.System(lambda rule: 0.0, lambda x, t, rule: (x, {}))
    rules = [optax.amsgrad, optax_ada.amsgrad, optax.sgd, lambda: 1, lambda: 2]
    assert quiet_sweep(system, {"rule": rules}, steps=1)["rule"].values.tolist() == [
        *["optax.amsgrad", "optax_ada.amsgrad", "sgd", "<lambda>", "<lambda> #2"]
    ]


def test_a_folder_of_a_product_is_refused_for_a_table_of_the_same_columns(tmp_path):
    quiet_sweep(SUM, {"a": [1, 2], "b": [10, 20]}, steps=1, resume_dir=tmp_path)
    with pytest.raises(ValueError, match="differs in: tables"):
        quiet_sweep(SUM, [{"a": 1, "b": 10}, {"a": 2, "b": 20}], steps=1, resume_dir=tmp_path)


def test_a_result_says_which_names_reach_the_loss():
    def loss(w, penalty, power):
        return w**power + penalty * w

    system = sweeps.training(loss, 1.0, optax.sgd, observe={"w": lambda w: w})
    grid = {"learning_rate": [0.1], "penalty": [0, 1], "power": sweeps.static([2])}
    assert quiet_sweep(system, grid, steps=1).attrs["names_in_loss"] == "penalty power"
