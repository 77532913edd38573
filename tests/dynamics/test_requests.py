"""Grids, names and resume folders, as the diagnostics take them."""

import zipfile
from pathlib import Path

import numpy as np
import pytest
import xarray as xr

from optax_ada import dynamics, sweeps
from optax_ada.dynamics._motion import rules
from tests.dynamics.support import diagnose, verdicts
from tests.sweeps.support import logistic

SPAN = {"steps": 2000, "transient": 1000, "progress": False}
CALLS = [dynamics.diagnose, dynamics.lyapunov, dynamics.lyapunov_spectrum]
LOGISTIC = logistic()
STORED = Path(__file__).parents[1] / "stored/dynamics-v2.zip"
EITHER = sweeps.iterated_map(
    lambda x, r, kind: {"logistic": r * x * (1 - x), "half": x / 2}[kind], 0.3
)


def observing(name):
    return sweeps.System(lambda **_: 1.0, lambda x, t, **_: (x / 2 + 1, {name: x}))


@pytest.mark.parametrize("call", CALLS)
def test_a_table_with_a_static_column(call):
    rows = [
        {"r": 2.8, "kind": "logistic"},
        {"r": 0, "kind": "half"},
        {"r": 3.2, "kind": "logistic"},
    ]
    found = call(EITHER, rows, **SPAN)
    exponent = found["lyapunov"] if "lyapunov" in found else found["exponents"].isel(index=0)
    np.testing.assert_allclose(exponent, np.log([0.8, 0.5, 0.4]), rtol=1e-3)
    assert exponent["kind"].values.tolist() == ["logistic", "half", "logistic"]


def test_blocks_and_boundaries_with_tables_and_static_axes():
    report = diagnose(LOGISTIC, [{"r": r} for r in (2.5, 2.8, 3.2)])
    assert dynamics.blocks(report)[["start", "stop"]].values.tolist() == [[0, 1], [2, 2]]
    found = dynamics.boundaries(EITHER, {"kind": ["logistic"], "r": [2.5, 3.3]}, **SPAN)
    assert found["value"].item() == pytest.approx(3, abs=0.01)
    for grid in ([{"r": 2.5}, {"r": 3.3}], {"r": sweeps.static([2.5, 3.3])}, {"r": ["a", "b"]}):
        with pytest.raises(ValueError, match="not a table or a static axis"):
            dynamics.boundaries(LOGISTIC, grid, **SPAN)


def test_a_chain_along_a_table_beside_a_static_axis():
    grid = {"kind": ["logistic"], "row": [{"r": r} for r in np.linspace(2.5, 3.4, 3000)]}
    report = dynamics.diagnose_chain(
        EITHER, grid, steps=1, observable="x", tolerance=1e-3, progress=False
    )
    assert verdicts(report.isel(row=[500, 2900])) == [("settled", 1), ("periodic", 2)]


@pytest.mark.parametrize("call", CALLS)
def test_a_resume_folder_serves_the_same_call_and_no_other(call, tmp_path):
    grid = {"r": [2.8, 3.9]}
    first = call(LOGISTIC, grid, resume_dir=tmp_path / "runs", **SPAN)
    xr.testing.assert_equal(call(LOGISTIC, grid, resume_dir="runs", **SPAN), first)
    for other in set(CALLS) - {call}:
        with pytest.raises(ValueError, match="runs"):
            other(LOGISTIC, grid, resume_dir="runs", **SPAN)


@pytest.mark.parametrize("call", [dynamics.diagnose, dynamics.lyapunov_spectrum])
def test_a_folder_of_version_0_2_is_kept_and_its_runs_are_done_again(call):
    zipfile.ZipFile(STORED).extractall()
    folder, grid = Path(call.__name__), {"r": [2.8, 3.2, 3.5]}
    before = {path: path.read_bytes() for path in folder.iterdir()}
    with pytest.warns(UserWarning, match="the runs are done again"):
        first = call(LOGISTIC, grid, resume_dir=folder, **SPAN)
    xr.testing.assert_equal(first, call(LOGISTIC, grid, **SPAN))
    xr.testing.assert_equal(first, call(LOGISTIC, grid, resume_dir=folder, **SPAN))
    assert before == {path: path.read_bytes() for path in folder.iterdir() if path.is_file()}
    with pytest.raises(ValueError, match="another sweep"):
        call(LOGISTIC, {"r": [2.8]}, resume_dir=folder, **SPAN)


@pytest.mark.filterwarnings("ignore:.*was written with")
def test_a_lyapunov_folder_of_version_0_2_opens_as_it_is():
    zipfile.ZipFile(STORED).extractall()
    found = dynamics.lyapunov(LOGISTIC, {"r": [2.8, 3.2, 3.5]}, resume_dir="lyapunov", **SPAN)
    np.testing.assert_allclose(found["lyapunov"][:2], np.log([0.8, 0.4]), rtol=1e-3)
    assert all(path.is_file() for path in Path("lyapunov").iterdir())


def test_a_folder_survives_new_wording(monkeypatch):
    diagnose(LOGISTIC, {"r": [3.2]}, resume_dir="runs")
    reworded = {name: each._replace(reason="new") for name, each in rules.CRITERIA.items()}
    monkeypatch.setattr(rules, "CRITERIA", reworded)
    monkeypatch.setattr(rules, "REASONS", np.full(len(reworded), "new", object))
    assert diagnose(LOGISTIC, {"r": [3.2]}, resume_dir="runs")["reason"].item() == "new"
    assert all(path.is_file() for path in Path("runs").iterdir())


def test_an_iterator_is_an_axis():
    assert verdicts(diagnose(LOGISTIC, {"r": iter([2.8, 3.2])})) == [
        ("settled", 1),
        ("periodic", 2),
    ]
    rates = iter(np.linspace(2.5, 2.6, 500))
    report = dynamics.diagnose_chain(
        LOGISTIC, {"r": rates}, steps=1, observable="x", tolerance=1e-2, progress=False
    )
    assert verdicts(report)[-1] == ("settled", 1)


@pytest.mark.parametrize("name", ["amplitude", "period", "regime", "reason", "diverged_at"])
def test_a_name_that_diagnose_needs_is_refused(name):
    endless = {"steps": 10**9, "transient": 10**9 - 64}
    with pytest.raises(ValueError, match=name):
        diagnose(observing(name), {"k": [1]}, **endless)
    with pytest.raises(ValueError, match=name):
        diagnose(observing("x"), {name: [1]}, **endless)


@pytest.mark.parametrize("name", ["_mine", "verdict", "growth", "fit"])
def test_any_other_name_is_kept(name):
    assert diagnose(observing(name), {"_seed_at": [1]})[name].item() == 2


def test_diagnose_records_what_a_sweep_would():
    system, grid = sweeps.iterated_map(lambda x, r: r * x * (1 - x), 0.3), {"r": [2.9, 3.01]}
    runs = sweeps.sweep(system, grid, steps=90, transient=40, progress=False)
    found = diagnose(system, grid, 90, 40, record=["x"])["x"]
    np.testing.assert_allclose(found, runs["x"], rtol=1e-5)
    np.testing.assert_array_equal(found["step"], runs["step"])
    with pytest.raises(ValueError, match="Cannot record 'y'"):
        diagnose(system, grid, record=["y"])
