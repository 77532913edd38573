"""Over which intervals does the regime stay the same?"""

import itertools

import numpy as np
import pandas as pd
import xarray as xr

from optax_ada.sweeps._shared import whole_number


def blocks(report: xr.Dataset, *, min_runs: int = 1) -> pd.DataFrame:
    """The block structure of a report over one axis: a row for each stretch of one regime.

    Args:
        report: From `diagnose` or `diagnose_chain`.
        min_runs: Shorter stretches that follow each other become one row of regime "mixed". What
            is then still shorter joins the row before it.

    Returns:
        Columns `start` and `stop` (the first and last value of the axis), `regime`, `period`,
        `runs`, and the medians of `lyapunov` and, if the report has it, `fit`.

    Example:
        >>> from optax_ada import dynamics, sweeps
        >>> logistic = sweeps.iterated_map(lambda x, r: r * x * (1 - x), 0.3)
        >>> grid = {"r": [2.6, 2.8, 3.2, 3.4, 3.5]}
        >>> report = dynamics.diagnose(logistic, grid, steps=2000, transient=1000, progress=False)
        >>> dynamics.blocks(report)[["start", "stop", "regime", "period"]]
           start  stop    regime  period
        0    2.6   2.8   settled       1
        1    3.2   3.4  periodic       2
        2    3.5   3.5  periodic       4
    """
    if "regime" not in report:
        raise ValueError("blocks needs a report from dynamics.diagnose: this has no regime.")
    report = report.squeeze() if report["regime"].size > 1 else report
    if report["regime"].ndim != 1:
        raise ValueError(
            f"blocks needs a report over one axis; got {report['regime'].dims}. Use report.sel."
        )
    (axis,) = report["regime"].dims
    report = report.sortby(axis)
    labels = zip(report["regime"].values, report["period"].values, strict=True)
    least = whole_number("min_runs", min_runs, 1)
    rows: list[tuple[tuple[str, int], int]] = []
    stretches = [(label, len(list(run))) for label, run in itertools.groupby(labels)]
    for short, group in itertools.groupby(stretches, lambda stretch: stretch[1] < least):
        members = list(group)
        if short and len(members) > 1:
            members = [(("mixed", 0), sum(count for _, count in members))]
        for label, count in members:
            if rows and (count < least or label == rows[-1][0]):
                rows[-1] = rows[-1][0], rows[-1][1] + count
            else:
                rows.append((label, count))
    counts = np.array([count for _, count in rows])
    stops, values = counts.cumsum(), report[axis].values
    table = pd.DataFrame([label for label, _ in rows], columns=["regime", "period"])
    table.insert(0, "start", values[stops - counts])
    table.insert(1, "stop", values[stops - 1])
    measures = report[[name for name in ("lyapunov", "fit") if name in report]]
    medians = pd.DataFrame({name: values.values for name, values in measures.items()})
    return table.assign(runs=counts).join(medians.groupby(np.repeat(table.index, counts)).median())
