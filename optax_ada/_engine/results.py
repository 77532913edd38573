"""The arrays that runs fill."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np

from optax_ada._engine import limits, settings
from optax_ada._engine.leaves import nbytes
from optax_ada._engine.request import NEVER, Arrays, Group, Recorder, Records, Request
from optax_ada._engine.tracing import Traced

SUMMARY_BYTES = 2**26
"""The most records that a worker should hold for a summary, unless a single run has more."""

# A summary makes a few temporary copies of the records, some in float64.
_SUMMARY_COPIES = 4
# Less than this is always there, and looking would take longer than a small sweep does.
_UNCHECKED_BYTES = 2**24


class Results(NamedTuple):
    """`records` and `diverged_at` have a row for each run. `kept` has lanes for each group."""

    records: Arrays
    diverged_at: np.ndarray
    kept: list[np.ndarray]


def reduced(
    recorder: Recorder, traced: Traced, leaves: Sequence[np.ndarray], diverged_at: np.ndarray
) -> Arrays:
    seen, observed = jax.tree.unflatten(jax.tree.structure(traced.record), leaves)
    return recorder.reduce(Records(seen, observed, diverged_at))


def blank_records(traced: Traced, runs: int, records: int) -> list[np.ndarray]:
    specs = jax.tree.leaves(traced.record)
    return [np.zeros((runs, records, *spec.shape), spec.dtype) for spec in specs]


def allocate(
    request: Request, recorder: Recorder, groups: Sequence[Group], traces: Sequence[Traced]
) -> Results:
    """Allocates the results, or says that they would not fit."""
    runs, schedule = request.points.size, request.schedule
    count = len(schedule.recorded)
    spare = recorder.spare_bytes
    if recorder.summarizes:
        one_run = count * max(nbytes(traced.record) for traced in traces)
        held = min(runs * one_run, len(settings.workers()) * max(one_run, SUMMARY_BYTES))
        spare += _SUMMARY_COPIES * held
        _require(
            spare,
            f"Summarizing runs of {count:,} records",
            "Use fewer steps, or a longer `transient`.",
        )
    specs = _common([_specs(recorder, traced, count) for traced in traces], groups)
    kept = [
        (
            0 if request.keep_at is None else len(group.rows) // max(schedule.chain, 1),
            traced.lane_bytes,
        )
        for group, traced in zip(groups, traces, strict=True)
    ]
    _require(
        runs * (nbytes(specs) + 4) + spare + sum(lanes * size for lanes, size in kept),
        f"The result of {runs:,} runs",
        "Record less, with a larger `every` or `transient` or fewer observables, or sweep the "
        "grid in parts.",
    )
    return Results(
        {name: _zeros(runs, spec, recorder.summarizes) for name, spec in specs.items()},
        np.zeros(runs, np.int32),
        [np.zeros(shape, np.uint8) for shape in kept],
    )


def _zeros(runs: int, spec: jax.ShapeDtypeStruct, summarizes: bool) -> np.ndarray:
    if summarizes:
        return np.zeros((runs, *spec.shape), spec.dtype)
    # In memory the records come first, as the program gives them, so that filing one is a plain
    # copy. For a simple map, a transposition would take longer than the steps.
    return np.zeros((spec.shape[0], runs, *spec.shape[1:]), spec.dtype).swapaxes(0, 1)


def _require(needed: int, what: str, remedy: str) -> None:
    if needed > _UNCHECKED_BYTES and needed > (available := limits.available_bytes()):
        raise MemoryError(
            f"{what} needs {needed / 2**30:,.1f} GiB, and {available / 2**30:.1f} GiB of memory "
            f"is free. {remedy}"
        )


def _specs(recorder: Recorder, traced: Traced, count: int) -> dict[str, jax.ShapeDtypeStruct]:
    """The shape and type of each result of one run."""
    example = blank_records(traced, 1, count if recorder.summarizes else 0)
    arrays = reduced(recorder, traced, example, np.full(1, NEVER, np.int32))
    return {
        name: jax.ShapeDtypeStruct(
            array.shape[1:] if recorder.summarizes else (count, *array.shape[2:]), array.dtype
        )
        for name, array in arrays.items()
    }


def _common(
    specs: Sequence[Mapping[str, jax.ShapeDtypeStruct]], groups: Sequence[Group]
) -> dict[str, jax.ShapeDtypeStruct]:
    """The results of all groups, which must fit into the same arrays."""
    shapes = [{name: spec.shape for name, spec in each.items()} for each in specs]
    for own, group in zip(shapes, groups, strict=True):
        if differing := sorted(name for name, _ in own.items() ^ shapes[0].items()):
            name = differing[0]
            raise ValueError(
                f"The result {name!r} is {_described(shapes[0].get(name))} at "
                f"{dict(groups[0].static)}, but {_described(own.get(name))} at "
                f"{dict(group.static)}. All runs of a sweep must observe the same names and shapes."
            )
    return {
        name: jax.ShapeDtypeStruct(shape, np.result_type(*(each[name].dtype for each in specs)))
        for name, shape in shapes[0].items()
    }


def _described(shape: tuple[int, ...] | None) -> str:
    return "missing" if shape is None else f"of shape {shape}"
