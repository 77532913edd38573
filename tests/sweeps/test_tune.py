"""Searches whose best point is known."""

import signal

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from scipy import stats

import optax_ada
from optax_ada import _engine, sweeps
from optax_ada._engine.program import Placed
from optax_ada.sweeps._tuning import search
from tests import digits, processes
from tests.sweeps.support import counted_compiles, quiet_sweep, regression, stopped_after
from tests.sweeps.test_resume import wait_for_files


def bowl(x, t, a, b, kind="round", seed=0):
    """The loss falls to a floor, which is lowest at a = 0.01, b = 0.7 and the round kind."""
    floor = jnp.log10(a / 0.01) ** 2 / 4 + (b - 0.7) ** 2 + (kind != "round") + seed
    return x + 1, {"loss": floor + 9 / (1 + x), "accuracy": 1 / (1 + floor + 9 / (1 + x))}


BOWL = sweeps.System(lambda **point: 0.0, bowl)
SPACE = {"a": stats.loguniform(1e-5, 1), "b": stats.uniform(0, 1), "kind": ["flat", "round"]}


def tuned(system=BOWL, space=SPACE, **options):
    usual = {"steps": 90, "progress": False, "metric": None if system.training else "loss"}
    return sweeps.tune(system, space, **usual | options)


def test_it_finds_the_best_point_with_a_fraction_of_the_steps():
    found = tuned()
    assert found.best == {
        "a": pytest.approx(0.01, 0.4),
        "b": pytest.approx(0.7, abs=0.07),
        "kind": "round",
    }
    assert list(map(type, found.best.values())) == [float, float, str]
    trials = found.trials
    assert len(trials) == 256 and trials["steps"].sum() < 0.45 * 256 * 90
    assert found.score == trials["score"][trials["steps"] == 90].min()
    assert trials["score"][trials["round"] > 0].min() < trials["score"][trials["round"] == 0].min()
    floor = (
        np.log10(trials["a"] / 0.01) ** 2 / 4
        + (trials["b"] - 0.7) ** 2
        + (trials["kind"] == "flat")
    )
    np.testing.assert_allclose(trials["score"], floor + 9 / (1 + trials["steps"]), rtol=1e-4)


def test_it_repeats_for_a_seed_and_needs_no_new_compile():
    first = tuned(seed=1)
    with counted_compiles() as compiles:
        pd.testing.assert_frame_equal(tuned(seed=1).trials, first.trials)
        assert tuned(seed=2).best != first.best
    assert not compiles


def test_scores_are_averaged_over_seeds():
    space = SPACE | {"kind": "round"}
    assert tuned(space=space, seeds=3).score == pytest.approx(
        tuned(space=space).score + 1, abs=1e-4
    )


def test_the_direction_of_a_score_is_asked_for():
    with pytest.raises(ValueError, match="maximize=True"):
        tuned(metric="accuracy")
    assert tuned(metric="accuracy", maximize=True).best == tuned().best


@pytest.mark.parametrize("optimizer", [optax_ada.amsgrad, optax.sgd])
def test_an_accuracy_is_asked_about_though_it_is_decent_where_the_loss_is_huge(optimizer):
    train, (images, labels) = digits.split()
    system = sweeps.training(
        lambda w, batch: digits.cross_entropy(batch[0] @ w, batch[1]),
        np.zeros((64, 10)),
        optimizer,
        data=train,
        batch_size=32,
        observe={"hits": lambda w: ((images @ w).argmax(1) == labels).mean()},
    )
    with pytest.raises(ValueError, match="maximize=True"):
        tuned(system, {"learning_rate": stats.loguniform(1e-5, 100)}, metric="hits")


def test_minibatches_are_not_ranked_by_the_luck_of_the_last():
    targets = np.random.default_rng(0).standard_normal(100, np.float32)
    system = sweeps.training(
        lambda w, batch: jnp.mean((w - batch) ** 2), 3.0, optax.sgd, data=targets
    )
    found = tuned(system, {"learning_rate": stats.loguniform(1e-3, 1), "batch_size": [1, 50]})
    assert found.score == pytest.approx(
        np.mean((float(found.state.params) - targets) ** 2), rel=1e-5
    )
    assert found.score == pytest.approx(targets.var(), rel=1e-3)


def test_a_search_in_which_nothing_helps_says_why(capsys):
    space = {"learning_rate": [0.1, 0.2]}
    tuned(sweeps.training(lambda w: 1 + 0 * w, 1.0, optax.sgd), space)
    assert capsys.readouterr().out.startswith("No trial helped")
    with pytest.raises(ValueError, match="not finite before any update"):
        tuned(sweeps.training(lambda w: np.nan * w, 1.0, optax.sgd), space)


def test_a_metric_may_be_undefined_early_on():
    system = sweeps.System(
        lambda b: 0.0,
        lambda x, t, b: (x + 1, {}),
        observe=lambda x, b: {"gap": jnp.where(x < 50, jnp.nan, abs(b - 0.5))},
    )
    found = tuned(system, {"b": stats.uniform()}, metric="gap", maximize=False)
    assert found.score < 0.01 and not found.trials["diverged"].any()


def test_a_choice_that_was_stopped_gets_another_chance():
    system = sweeps.System(
        lambda k: 0.0, lambda x, t, k: (x, {"loss": jnp.where(t < 50, 99, abs(k - 37))})
    )
    assert all(tuned(system, {"k": range(50)}, seed=seed).best == {"k": 37} for seed in range(3))


def test_the_state_is_that_of_the_best_run():
    loss, params, data = regression()
    held_out = jax.tree.map(lambda array: array + 0.1, data)

    def optimizer(learning_rate, rule, warm_up):
        return rule(lambda t: learning_rate * jnp.minimum(1, (t + 1) / warm_up))

    observe = {"held_out": lambda params: loss(params, held_out)}
    system = sweeps.training(loss, params, optimizer, data=data, batch_size=4, observe=observe)
    space = {
        "learning_rate": stats.loguniform(1e-4, 0.1),
        "rule": optax.sgd,
        "warm_up": stats.randint(1, 9),
    }
    found = tuned(system, space, steps=20, trials=16, seeds=2)
    assert found.metric == "held_out" and isinstance(found.best["warm_up"], int)
    again = sweeps.final_state(system, found.best, steps=20)
    chex.assert_trees_all_close(found.state, again, atol=1e-5)
    runs = quiet_sweep(system, {"trial": [found.best], "seed": [0, 1]}, steps=21)
    assert found.score == pytest.approx(runs["held_out"][..., 20].mean().item(), rel=1e-5)


@pytest.mark.parametrize("seed", range(3))
def test_a_long_warm_up_can_win(seed):
    def step(x, t, warm_up, b):
        # The longer it waits, up to 80 of the 90 steps, the lower it ends.
        return x, {"loss": jnp.where(t < warm_up, 9.0, 2 - warm_up / 80 + (b - 0.5) ** 2)}

    space = {"warm_up": stats.uniform(0, 80), "b": stats.uniform(0, 1)}
    assert tuned(sweeps.System(lambda **_: 0.0, step), space, seed=seed).best["warm_up"] > 70


def test_adadelta_can_win_although_it_starts_slowly():
    def optimizer(learning_rate, rule):
        # Signs of the gradient get near the minimum at once, and then never settle.
        return (
            optax.sign_sgd(learning_rate) if rule == "signs" else optax_ada.adadelta(learning_rate)
        )

    system = sweeps.training(lambda w: jnp.sum(w**2), np.linspace(1, 3, 20), optimizer)
    space = {"learning_rate": stats.uniform(0.1, 0.9), "rule": ["signs", "adadelta"]}
    found = tuned(system, space, steps=1800, trials=64)
    early = found.trials[found.trials["steps"] == 200].groupby("rule")["score"]
    assert early.max()["signs"] < early.min()["adadelta"]
    assert found.best["rule"] == "adadelta"


def test_a_few_choices_all_run_to_the_end():
    found = tuned(space={"a": np.array([1.0, 0.01, 1e-4]), "b": [0.7, 0], "kind": [None, "round"]})
    assert found.best == {"a": 0.01, "b": 0.7, "kind": "round"}
    assert len(found.trials) == 12 and (found.trials["steps"] == 90).all()
    assert set(found.trials["kind"]) == {"None", "round"}


def test_a_type_or_a_tuple_is_a_fixed_value():
    def step(x, t, b, dtype, pair):
        return x, {"loss": jnp.asarray((b - pair[1]) ** 2, dtype)}

    space = {"b": [0, 1, 2], "dtype": np.float32, "pair": (0, 1)}
    assert tuned(sweeps.System(lambda **_: 0.0, step), space).best == space | {"b": 1}


def test_diverged_runs_rank_last_and_are_reported():
    system = sweeps.training(jnp.square, 1.0, optax.sgd, observe={"size": lambda w: w**2})
    found = tuned(
        system, {"learning_rate": stats.loguniform(1e-3, 1e9)}, metric="size", maximize=True
    )
    assert np.isfinite(found.score) and found.trials["diverged"].any()
    assert found.trials["score"].isna().equals(found.trials["diverged"])
    with pytest.raises(ValueError, match="All trials diverged"):
        tuned(system, {"learning_rate": stats.loguniform(1e3, 1e9)}, metric="loss")


def test_the_summary_and_one_bar(capsys):
    tuned(progress=True)
    summary, bar = capsys.readouterr()
    assert summary.startswith("Lowest loss after 90 steps: 0.") and "edge" not in summary
    assert bar.count("\n") == 1 and "256/256 trials" in bar
    assert tuned(space=SPACE | {"a": stats.loguniform(1e-7, 1e-3)}).edges == {"a": "upper"}
    assert capsys.readouterr().out.startswith("The best a lies at the upper edge")


def test_big_states_are_kept_a_few_at_a_time(monkeypatch):
    real, kept = _engine.run, []
    monkeypatch.setattr(search, "_KEPT_BYTES", 20 * 8)
    monkeypatch.setattr(_engine, "run", lambda *a: kept.append(a[1].points.size) or real(*a))
    assert tuned().best["b"] == pytest.approx(0.7, abs=0.1)
    assert max(kept) == 20


def test_it_resumes_where_it_stopped(tmp_path, monkeypatch):
    expected = tuned(trials=32)
    for saves in (3, 11):
        with stopped_after(saves, steps_at_a_time=25):
            tuned(trials=32, resume_dir=tmp_path)
    pd.testing.assert_frame_equal(tuned(trials=32, resume_dir=tmp_path).trials, expected.trials)
    with pytest.raises(ValueError, match="another search"):
        tuned(trials=32, resume_dir=tmp_path, seed=1)
    monkeypatch.delattr(Placed, "advance")
    assert tuned(trials=32, resume_dir=tmp_path).state == expected.state == 90


def long_search(folder):
    loss, params, data = regression()
    system = sweeps.training(loss, params, optax.adam, data=data, batch_size=4)
    return tuned(
        system,
        {"learning_rate": stats.loguniform(1e-6, 1)},
        steps=50_000,
        trials=64,
        resume_dir=folder,
    )


@pytest.mark.slow
def test_it_survives_sigkill(tmp_path):
    with processes.start(long_search, str(tmp_path)) as process:
        wait_for_files(process, tmp_path, 4)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    resumed, whole = long_search(tmp_path), long_search(None)
    pd.testing.assert_frame_equal(resumed.trials, whole.trials)
    chex.assert_trees_all_equal(resumed.state, whole.state)


@pytest.mark.parametrize(
    ("space", "options", "message"),
    [
        ([1, 2], {}, "space must map names"),
        ({"learning_rate": (1e-3, 1)}, {}, "nothing to search"),
        ({"learning_rate": stats.loguniform(0, 1)}, {}, "no finite quantiles"),
        ({"learning_rate": stats.loguniform}, {}, "no finite quantiles"),
        ({"learning_rate": []}, {}, "'learning_rate' is empty"),
        ({"learning_rate": [stats.uniform(), 0.1]}, {}, "distribution inside a list"),
        ({"learning_rate": [0.1], "b1": (stats.uniform(), 1)}, {}, "distribution inside a tuple"),
        ({"learning_rate": [0.1]}, {"keep": "all"}, "keep must be"),
        ({"learning_rate": [0.1]}, {"timeout": 0}, "timeout must be"),
        ({"learning_rate": {0.1, 0.2}}, {}, "Give a list"),
        ({"learning_rate": sweeps.static(stats.uniform())}, {}, "static and continuous"),
        ({"learning_rate": [0.1], "b2": stats.uniform(0.9, 0.1002)}, {"trials": 2}, "b2 must be"),
        ({"learning_rate": [0.1], "convention": ["torch", "troch"]}, {}, "troch"),
        ({"lr": [0.1]}, {}, "'lr', which no function takes"),
        ({"learning_rate": [0.1], "steps": [1]}, {}, "cannot have the name 'steps'"),
        ({"learning_rate": [0.1]}, {"metric": "error"}, r"\['loss'\]; got 'error'"),
        ({"learning_rate": [0.1]}, {"seeds": 2}, "nothing to seed"),
    ],
)
def test_a_bad_search_is_refused_before_any_run(space, options, message, monkeypatch):
    monkeypatch.delattr(_engine, "run")
    with pytest.raises((TypeError, ValueError), match=message):
        tuned(sweeps.training(jnp.square, 1.0, optax_ada.amsgrad), space, **options)


def test_a_search_that_overfits_is_not_said_to_have_helped_nothing():
    observe = {"held_out": lambda w: (w - 0.7) ** 2}
    system = sweeps.training(lambda w: w**2, 1.0, optax.sgd, observe=observe)
    found = sweeps.tune(system, {"learning_rate": [0.02, 0.03]}, steps=90, progress=False)
    assert found.score > found.first_score
    assert "An earlier held_out was better" in repr(found)
    assert "No trial helped" not in repr(found)


def test_the_bar_counts_only_the_points_that_the_space_has(capsys):
    system = sweeps.training(lambda w: w**2, 1.0, optax.sgd)
    sweeps.tune(system, {"learning_rate": [0.1, 0.2, 0.3]}, steps=9)
    assert "3/3 trials" in capsys.readouterr().err
