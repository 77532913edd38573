"""Searches for costly runs: the best step, given points, time limits, and going on."""

import shutil
import types

import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
import xarray as xr
from scipy import stats

import optax_ada
from optax_ada import _engine, sweeps
from optax_ada._engine import tracing
from optax_ada._engine.store import probes
from optax_ada.sweeps._tuning import api, search
from tests.sweeps import old_folders
from tests.sweeps.support import counted_compiles
from tests.sweeps.test_identity import STORED, as_if_from_other_versions
from tests.sweeps.test_tune import BOWL, SPACE, tuned

pytestmark = pytest.mark.filterwarnings("ignore:.*may differ in rounding")

# The weight after t steps is (1 - 2 * rate) ** t, and the held-out loss is lowest where it is 0.5.
OVERFITS = sweeps.training(
    jnp.square,
    1.0,
    optax.sgd,
    observe={"held_out": lambda w: (w - 0.5) ** 2 + 1, "pair": lambda w: jnp.stack([w, -w])},
)
RATES = {"learning_rate": stats.loguniform(0.01, 0.04)}
ROUND = SPACE | {"kind": "round"}


@pytest.fixture
def updates(monkeypatch):
    """The updates that each run of the engine really did, and a clock that counts them."""
    real, done = _engine.run, []

    def counted(form, request, recorder, store, report):
        shares = []

        def counting(share):
            gained = share - (shares or [share])[-1]
            done.append(gained * request.points.size * (request.schedule.length - 1))
            shares.append(share)
            if report:
                report(share)

        return real(form, request, recorder, store, counting)

    monkeypatch.setattr(_engine, "run", counted)
    for module in api, search:
        monkeypatch.setattr(module, "time", types.SimpleNamespace(monotonic=lambda: sum(done)))
    return done


@pytest.mark.parametrize(("every", "steps"), [(1, 90), (7, 90), (4, 400), (500, 30), (None, 90)])
def test_the_best_step_is_returned_with_its_state(every, steps, tmp_path):
    options = {"keep": "best", "every": every, "steps": steps, "trials": 8}
    found = tuned(OVERFITS, RATES, resume_dir=tmp_path if every == 7 else None, **options)
    curves, trials = found.curves, found.trials
    assert curves["step"].values.tolist() == [*range(0, steps, every or 4), steps]
    weights = (1 - 2 * trials["learning_rate"].values[:, None]) ** curves["step"].values
    weights[curves["step"].values > trials["steps"].values[:, None]] = np.nan
    np.testing.assert_allclose(curves["pair"][..., 0], weights, rtol=1e-4)
    scores = (weights[:, 1:] - 0.5) ** 2 + 1
    np.testing.assert_allclose(trials["score"], np.nanmin(scores, 1), rtol=1e-5)
    assert found.score == trials["score"].min()
    weight = (1 - 2 * found.best["learning_rate"]) ** found.step
    assert found.state.params == pytest.approx(weight, rel=1e-4)
    assert (weight - 0.5) ** 2 + 1 == pytest.approx(found.score, rel=1e-5)


def test_the_best_step_may_be_in_a_trial_that_diverged_later():
    def step(x, t, k, seed):
        return x + 1, {"loss": jnp.where((k == 3) & (t > 5), jnp.nan, abs(t - k - seed) + 9 - k)}

    system = sweeps.System(lambda **_: 0, step)
    found = tuned(system, {"k": range(4)}, keep="best", every=1, seeds=3)
    assert (found.best, found.step, found.state) == ({"k": 3}, 4, 4)
    assert found.trials.query("k == 3")[["steps", "diverged"]].values.tolist() == [[10, True]]


def test_the_summary_tells_of_a_better_earlier_score_and_of_missing_ones():
    assert "An earlier held_out was better: 1.00" in repr(tuned(OVERFITS, RATES, trials=8))
    assert "was better" not in repr(tuned(space=ROUND, trials=8))
    system = sweeps.System(
        lambda k: 0.0, lambda x, t, k: (x, {}), observe=lambda x, k: {"loss": jnp.sqrt(k - 14.0)}
    )
    assert "loss is NaN for 14 of the 20 trials" in repr(tuned(system, {"k": range(20)}))


def test_a_notebook_shows_the_summary_once(capsys):
    shells = pytest.importorskip("IPython.core.interactiveshell").InteractiveShell
    shell = shells.instance(user_ns={"tune": lambda: tuned(space=ROUND, trials=4, progress=True)})
    try:
        for cell in "found = tune()\nfound", "found":
            shell.run_cell(cell)
            assert capsys.readouterr().out.count("Lowest loss") == 1
    finally:
        shells.clear_instance()


def test_trials_hold_labels_and_best_holds_values():
    system = sweeps.training(jnp.square, 1.0, lambda rule: rule(0.1))
    found = tuned(system, {"rule": [optax.amsgrad, optax.sgd, optax_ada.amsgrad]}, steps=200)
    assert sorted(found.trials["rule"]) == ["optax.amsgrad", "optax_ada.amsgrad", "sgd"]
    assert "rule=sgd" in repr(found) and found.trials["rule"][found.trial] == "sgd"
    assert found.best == {"rule": optax.sgd}
    assert found.trials.groupby("rule")["score"].min().idxmin() == "sgd"


def test_given_points_run_first_and_to_the_end():
    first = [{"a": 1, "b": 0, "kind": "flat"}, {"a": np.float32(8), "kind": "round"}]
    seen = []
    trials = tuned(first=first, trials=20, callback=seen.append).trials
    expected = [[1, 0, "flat", 90], [8, 0.5, "round", 90]]
    for table in trials[:2], seen[2]:
        assert table[["a", "b", "kind", "steps"]].values.tolist() == expected
    assert len(trials) == 20 and len(tuned(first=first, trials=1).trials) == 2
    for bad, message in ({"c": 1}, "some of the names"), ({"kind": "oval"}, "'oval'"):
        with pytest.raises(ValueError, match=message):
            tuned(first=[bad])


def test_no_trial_is_stopped_if_that_is_asked(updates):
    found = tuned(space=ROUND, trials=20, stop_early=False)
    assert (found.trials["steps"] == 90).all() and sum(updates) == pytest.approx(20 * 90)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("b", [range(5), stats.randint(0, 5)], ids=["list", "distribution"])
def test_a_finite_space_repeats_no_point(seed, b, updates):
    space = {"a": np.geomspace(1e-4, 1, 5), "b": b, "kind": "round"}
    for count in 20, 25:
        updates.clear()
        trials = tuned(space=space, trials=count, seed=seed).trials
        assert len(trials) == len(trials.drop_duplicates(["a", "b"])) == count
        assert sum(updates) == pytest.approx(trials["steps"].sum())


def test_a_discrete_distribution_keeps_its_fractions():
    b = stats.rv_discrete(values=([0, 0.5, 1], [0.5, 0.2, 0.3]))
    found = tuned(space={"a": 0.01, "b": b})
    assert found.best["b"] == 0.5 and sorted(found.trials["b"]) == [0, 0.5, 1]


def test_many_compiles_are_announced_before_the_first(monkeypatch):
    monkeypatch.delattr(_engine, "trace")
    with pytest.raises(UserWarning, match=r"compile 30 programs.*of a, kind"):
        tuned(space=SPACE | {"a": sweeps.static(range(1, 16))})


def test_a_search_traces_and_compiles_each_static_group_once(monkeypatch):
    real, traces = tracing.Traced, []
    monkeypatch.setattr(tracing, "Traced", lambda *args: traces.append(args) or real(*args))
    with counted_compiles() as compiles:
        old_folders.search_in_batches(None, keep="best", first=[{"learning_rate": 1}])
    assert (len(traces), len(compiles)) == (1, 1)


def test_a_loader_is_not_asked_for_more_batches_than_steps():
    batches = np.linspace(1, 2, 20, dtype=np.float32)
    system = sweeps.training(
        lambda w, x: (w - x) ** 2,
        0.0,
        optax.sgd,
        data=batches.__getitem__,
        observe={"held_out": lambda w: (w - 2) ** 2},
    )
    found = tuned(system, {"learning_rate": [0.1, 0.5]}, steps=20)
    assert found.state.params == pytest.approx(2)


def test_a_timeout_shrinks_the_rounds_to_fit(updates, tmp_path):
    options = {"space": ROUND, "trials": 10**6, "resume_dir": tmp_path}
    found = tuned(timeout=3000, **options)
    assert 2700 < sum(updates) <= 3000 + 90 and found.step == 90
    assert found.trials["round"].max() > 1 and "timeout ended" in repr(found)
    longer = tuned(timeout=500, **options).trials
    finished = found.trials.query("steps == 90")
    pd.testing.assert_frame_equal(longer.loc[finished.index], finished)
    with pytest.raises(TimeoutError, match="Allow more time"):
        tuned(space=ROUND, timeout=5)


def test_a_timeout_that_is_not_reached_changes_nothing():
    xr.testing.assert_equal(tuned(trials=64, timeout=1e6).curves, tuned(trials=64).curves)


def test_more_trials_add_rounds_and_repeat_none(updates, tmp_path):
    seen = []
    options = {"space": ROUND, "resume_dir": tmp_path, "callback": seen.append}
    short = tuned(trials=16, **options).trials
    assert len(seen) == 6
    longer = tuned(trials=40, **options).trials
    assert len(longer) == 40 and sum(updates) == pytest.approx(longer["steps"].sum())
    pd.testing.assert_frame_equal(longer[:16], short)
    pd.testing.assert_frame_equal(seen[-1], longer)
    assert (np.diff([table["steps"].sum() for table in seen]) > 0).all()


def test_any_other_change_is_refused_by_its_name(tmp_path):
    usual = {"system": BOWL, "space": ROUND, "trials": 4, "resume_dir": tmp_path}
    tuned(**usual)
    before = (tmp_path / "search.json").read_bytes()
    changes = {"seed": 1, "steps": 91, "space": ROUND | {"b": stats.uniform(0, 2)}, "trials": 3}
    changes |= {"keep": "best", "every": 5, "first": [{"b": 0}], "stop_early": False, "seeds": 2}
    changes |= {"maximize": True, "system": sweeps.System(lambda **_: 1.0, BOWL.step)}
    for name, value in changes.items():
        with pytest.raises(ValueError, match=f"another search, which differs in: {name}[. ]"):
            tuned(**usual | {"trials": 8, name: value})
    assert (tmp_path / "search.json").read_bytes() == before


def test_a_folder_is_probed_once_for_the_whole_search(tmp_path, monkeypatch):
    real, taken = probes.take, []
    monkeypatch.setattr(probes, "take", lambda *args: taken.append(args) or real(*args))
    options = {"space": ROUND, "trials": 16, "resume_dir": tmp_path}
    first = tuned(**options)
    for rung in tmp_path.glob("round-*"):
        as_if_from_other_versions(rung)
    assert tuned(**options).best == first.best and len(taken) == 2
    with pytest.raises(ValueError, match="differs in: system"):
        tuned(sweeps.System(lambda **_: 1.0, BOWL.step), **options)


@pytest.mark.parametrize("more", [0, 20])
@pytest.mark.parametrize(
    ("name", "tune", "trials"),
    [
        ("batches", old_folders.search_in_batches, 35),
        ("choices", old_folders.search_of_choices, 25),
    ],
)
def test_a_folder_from_0_2_continues(tmp_path, name, tune, trials, more):
    shutil.unpack_archive(STORED / "tune-0.2.0.zip", tmp_path)
    expected = pd.read_csv(tmp_path / f"{name}.csv", index_col=0)
    with pytest.raises(ValueError, match="differs in: steps"):
        tune(tmp_path / name, steps=99)
    found = tune(tmp_path / name, trials=trials + more).trials
    assert len(found) == {"batches": 35 + more, "choices": 25 if more else 16}[name]
    pd.testing.assert_frame_equal(found[: len(expected)], expected, rtol=1e-4)


def test_a_stored_search_continues(tmp_path, monkeypatch):
    shutil.unpack_archive(STORED / "tune-0.3.0.zip", tmp_path)
    options = {"keep": "best", "every": 3, "first": [{"momentum": 0}]}
    found = old_folders.search_in_batches(tmp_path, **options)
    # The folder's own rounds count, and these gave them.
    monkeypatch.setattr("optax_ada.sweeps._tuning.ladder._DIVISION", (0.5, 4, 8))
    xr.testing.assert_allclose(
        found.curves, old_folders.search_in_batches(None, **options).curves, rtol=1e-3
    )
