"""The package's shape, and its reference page."""

import ast
import doctest
import importlib.util
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

import optax_ada
from optax_ada import dynamics, plot, study, sweeps

PACKAGE = Path(optax_ada.__file__).parent
MODULES = [optax_ada, sweeps, dynamics, study, plot]
# Each room, and the rooms that it may use.
ROOMS = {
    "__init__": {"_optimizers"},
    "__main__": {"_cli"},
    "_cli": {"__init__", "_optimizers", "dynamics", "plot", "study", "sweeps"},
    "_constants": set(),
    "_engine": {"_constants", "_jaxpr"},
    "_jaxpr": {"_constants"},
    "_optimizers": set(),
    "_version": set(),
    "dynamics": {"_jaxpr", "_optimizers", "sweeps"},
    "plot": {"dynamics", "sweeps"},
    "study": {"_optimizers", "dynamics", "sweeps"},
    "sweeps": {"_constants", "_engine", "_jaxpr", "_version"},
}


def imported_by(source, package):
    """The dotted name of everything that the source imports, in any form and at any depth."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{base}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Call) and re.search(
            "import_module|__import__", ast.unparse(node.func)
        ):
            yield ast.literal_eval(node.args[0])


def is_exported(room, name, *deeper):
    """Whether the name is no module of the room, or one that its `__init__` or `_shared` offers."""
    if name == "_shared":
        return True
    module = importlib.import_module(f"optax_ada.{room}")
    is_offered = name in getattr(module, "__all__", ())
    return not deeper and (is_offered or not inspect.ismodule(getattr(module, name)))


def trespasses(source, room, package):
    for name in imported_by(source, package):
        top, other, *inside = [*name.split("."), "__init__"][: max(2, name.count(".") + 1)]
        if top == "optax_ada" and other != room:
            if other not in ROOMS[room] or (inside and not is_exported(other, *inside)):
                yield name
        elif room == "_engine" and top in ("optax", "pandas", "xarray"):
            yield name


def test_rooms_use_each_other_one_way_and_through_their_init():
    for file in PACKAGE.rglob("*.py"):
        parts = file.relative_to(PACKAGE).with_suffix("").parts
        package = ".".join(["optax_ada", *parts[:-1]])
        assert not list(trespasses(file.read_text(), parts[0], package)), file


@pytest.mark.parametrize(
    "line",
    [
        "import optax_ada",
        "import optax_ada.dynamics",
        "from optax_ada import dynamics as other",
        "def late():\n    from ..dynamics import diagnose",
        "from .. import plot",
        "importlib.import_module('optax_ada.study')",
        "from optax_ada._engine.plan import Plan",
        "from optax_ada._engine import plan",
    ],
)
def test_every_form_of_import_is_seen(line):
    assert list(trespasses(line, "sweeps", "optax_ada.sweeps"))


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


@pytest.mark.parametrize("module", MODULES, ids=lambda module: module.__name__)
def test_every_public_name_has_an_example_and_a_row_with_its_parameters(module):
    reference = (Path(__file__).parents[1] / "docs" / "api.md").read_text()
    section = reference.split(f"\n## {module.__name__.split('.')[-1]}\n")[1].split("\n## ")[0]
    rows = dict(re.findall(r"^\| `(\w+)(\(.*?\))?` \|", section, re.MULTILINE))
    assert rows.keys() == set(module.__all__)
    for name, listed in rows.items():
        value = getattr(module, name)
        assert doctest.DocTestParser().get_examples(value.__doc__), name
        if listed:
            parameters = ast.parse(f"def f{listed}: ...").body[0].args
            names = [
                each.arg
                for each in (*parameters.args, *parameters.kwonlyargs, parameters.kwarg)
                if each
            ]
            assert names == list(inspect.signature(value).parameters), name


def test_sweeps_shows_only_its_public_names():
    assert {name for name in vars(sweeps) if not name.startswith("_")} == set(sweeps.__all__)


def test_no_two_classes_share_a_name():
    trees = [ast.parse(file.read_text()) for file in PACKAGE.rglob("*.py")]
    names = [node.name for tree in trees for node in tree.body if isinstance(node, ast.ClassDef)]
    assert not {name for name in names if names.count(name) > 1 and not name.startswith("_")}
