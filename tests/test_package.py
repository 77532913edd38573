"""The main job, and the package's shape."""

import ast
import doctest
import subprocess
import sys
from pathlib import Path

import matplotlib.image
import pytest

import optax_ada
from optax_ada import dynamics, plot, study, sweeps
from optax_ada.__main__ import main

PACKAGE = Path(optax_ada.__file__).parent
MODULES = [optax_ada, sweeps, dynamics, study, plot]


def test_the_main_job(capsys):
    main(["--count", "40", "--steps", "200", "--output", "out.png"])
    printed = capsys.readouterr().out
    assert printed.count("Learns best near") == 2
    assert "drifting" in printed and "settled" in printed
    assert 1e-3 < float(printed.split("Suggested learning rate: ")[1].split(". ")[0]) < 0.045
    assert matplotlib.image.imread("out.png").std() > 0.05


@pytest.mark.parametrize(
    "flags", [["--range", "0", "1"], ["--steps", "5"], ["--output", "no/a.png"], ["--output", "a"]]
)
def test_bad_flags_are_named_before_any_work(flags, capsys):
    with pytest.raises(SystemExit):
        main(flags)
    assert flags[0] in capsys.readouterr().err.splitlines()[-1]


def test_importing_is_light_and_changes_no_setting():
    code = """
import sys, jax, optax, chex
before = dict(jax.config.values)
import optax_ada
assert not {"xarray", "pandas", "matplotlib", "torch"} & set(sys.modules)
from optax_ada import dynamics, plot, study, sweeps
assert before.items() <= jax.config.values.items()
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("part", "allowed"),
    [
        ("_optimizers/**/*.py", {"_optimizers"}),
        ("sweeps/**/*.py", {"sweeps"}),
        ("dynamics/**/*.py", {"dynamics", "sweeps"}),
        ("study/**/*.py", {"study", "sweeps", "_optimizers"}),
        ("plot/**/*.py", {"plot"}),
    ],
)
def test_imports_run_one_way(part, allowed):
    imported = {
        f"{node.module}.{alias.name}".split(".")[1]
        for file in PACKAGE.glob(part)
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.ImportFrom) and node.module.startswith("optax_ada")
        for alias in node.names
    }
    assert imported == allowed


@pytest.mark.parametrize("module", MODULES, ids=lambda module: module.__name__)
def test_every_public_name_has_an_example_and_is_in_the_reference(module):
    reference = (Path(__file__).parents[1] / "docs" / "api.md").read_text()
    for name in module.__all__:
        assert doctest.DocTestParser().get_examples(getattr(module, name).__doc__), name
        assert f"`{name}" in reference, name
